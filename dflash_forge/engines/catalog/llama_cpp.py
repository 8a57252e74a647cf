"""llama.cpp: what its converter writes, what the server makes of that, and its launch line."""

from __future__ import annotations

from collections.abc import Iterator
from math import sqrt

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import FULL, SLIDING, ResolvedConfig
from dflash_forge.core.findings import Finding, warning
from dflash_forge.engines import hf_config
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.launch.syntax import Speculation, Switch, refused, whole_number
from dflash_forge.engines.serving import cannot_express
from dflash_forge.engines.setup import Flags, Setup
from dflash_forge.targets.facts import TargetFacts

_CONVERTER = "conversion/qwen.py"
_TITLE = "llama.cpp"
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "swigluoai")
_SCALINGS = (None, "linear", "yarn")
_SCALING_READ = ("rope_type", "factor", "original_max_position_embeddings")
# A GGUF file may hold these, but a drafter's are never read, and it runs with the values here.
_SCALING_FIXED = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_TYPE = "--spec-type"
_DRAFTER = "--spec-draft-model"
_HUB_DRAFTER = "--spec-draft-hf"
_COUNT = "--spec-draft-n-max"
_REMOVED = {"--draft-max": _COUNT, "--draft-min": "--spec-draft-n-min"}
_BLOCK_TYPES = {"draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"}


def read(effective: EffectiveConfig) -> None:
    effective.source = _CONVERTER
    known = effective.variant_of_class
    if known == "muse_glimmer" or (known == "dspark" and effective.is_speculators_layout):
        effective.caution(
            "engine-not-verified",
            "converts this layout with code whose rules are not recorded here",
            "Convert it, then run `dflash-forge validate` on the GGUF file.",
        )
        return
    if effective.refuses_speculators_layout():
        return
    effective.require_architecture()
    _load(effective)
    effective.take_fields("converter")
    if effective.has("dflash_config.conv_kernel_size"):
        effective.require_dflash2_keys("dflash_config.")
    if known == "dspark":
        effective.take_fields("dspark")
    if effective.take_nested_first("input_embedding_scale") is None:
        scale = embedding_scale(effective.target)
        note = "for Gemma targets" if scale else ""
        effective.set("input_embedding_scale", scale or 1.0, note=note)
    _read_mask(effective)
    _read_attention(effective)
    if not effective.value("target_layer_ids"):
        effective.source = "src/models/dflash.cpp"
        message = "cannot load a GGUF file without target layers"
        effective.stop("taps-missing", message, "Set dflash_config.target_layer_ids.")
    effective.source = "src/llama-context.cpp"
    effective.require_taps_in_target(lowest=-1)


def _load(effective: EffectiveConfig) -> None:
    """The converter tries AutoConfig, and takes the file as it stands if that fails."""
    attempt = EffectiveConfig(effective.config)
    hf_config.load_by_model_type(attempt)
    effective.source = "conversion/base.py"
    if attempt.stops:
        defaults = dict.fromkeys(hf_config.QWEN3_DEFAULTS)
        optional = {"attention_bias": False, "hidden_act": "silu", "vocab_size": NoValue.UNUSED}
        hf_config.load_as_written(effective, "", defaults | optional)
    else:
        effective.values |= attempt.values
        effective.cautions += attempt.cautions
    if (effective.value("rope_scaling") or {}).get("rope_type") not in _SCALINGS:
        effective.revise("rope_scaling", None, "only linear and yarn scaling are written")
    if effective.value("hidden_act") != "silu":
        effective.set("hidden_act", "silu", note="the activation is not written")


def embedding_scale(target: TargetFacts | None) -> float | None:
    """It borrows the bare embedding table, which a Gemma model scales after the look-up."""
    if target and any(name.startswith("Gemma") for name in target.architectures):
        return sqrt(target.hidden_size)
    return None


def _read_mask(effective: EffectiveConfig) -> None:
    if effective.take("mask_token_id", "dflash_config.mask_token_id") is not None:
        return
    target = effective.target
    own = target.tokens.roles.get("mask") if target and target.tokens else None
    note = "only dflash_config is read; failing that, the tokenizer's mask token"
    effective.set("mask_token_id", NoValue.ELSEWHERE if own is None else own, note=note)
    if own is None:
        effective.source = "common/speculative.cpp"
        effective.stop(
            "config-key-misplaced" if effective.has("mask_token_id") else "mask-missing",
            "gets no mask id, and aborts at the first draft unless the tokenizer has one",
            "Set dflash_config.mask_token_id.",
        )


def _read_attention(effective: EffectiveConfig) -> None:
    effective.source = _CONVERTER
    layers = effective.value("num_hidden_layers") or 0
    use_swa = effective.get("dflash_config.use_swa")
    if effective.get("dflash_config.swa_window_size"):
        effective.take("sliding_window", "dflash_config.swa_window_size")
    listed = effective.plain_layer_types
    if not (effective.value("sliding_window") and (use_swa or effective.get("use_sliding_window"))):
        note = "no window is written" if SLIDING in listed else ""
        effective.revise("layer_types", [FULL] * layers, note)
    elif use_swa:
        effective.set("layer_types", [SLIDING] * layers, key="dflash_config.use_swa")
    else:  # the loader leaves layers past the end of a short pattern at full attention
        effective.revise("layer_types", (listed + [FULL] * layers)[:layers])
    effective.require_window()
    effective.source = "common/speculative.cpp"
    effective.use_causality("is_causal", "dflash_config.causal", default=False)
    effective.revise("is_causal", effective.value("is_causal"), "one value serves all layers")


def objections(config: ResolvedConfig, anatomy: Anatomy) -> Iterator[Finding]:
    """As src/models/dflash.cpp and tools/server read a drafter."""
    scaling = config.rope_scaling or {}
    if anatomy.quantization:
        yield cannot_express(_TITLE, f"{anatomy.quantization} weights (use the unquantized ones)")
    if config.hidden_act not in _ACTIVATIONS:
        yield cannot_express(_TITLE, f"the activation {config.hidden_act}")
    if scaling.get("rope_type") not in _SCALINGS:
        yield cannot_express(_TITLE, f"{scaling['rope_type']} RoPE scaling in a drafter")
    if (top_k := config.get("selector_top_k")) and top_k * (top_k + 1) > config.hidden_size:
        yield cannot_express(_TITLE, f"selector_top_k {top_k} at hidden size {config.hidden_size}")
    unread = [
        name
        for name, value in scaling.items()
        if name not in _SCALING_READ and value != _SCALING_FIXED.get(name)
    ]
    if unread:
        yield warning(
            "engine-will-ignore",
            f"llama.cpp does not read these RoPE settings of a drafter: {', '.join(unread)}.",
            "Measure the effect with `dflash-forge probe`.",
        )
    if len(set(config.causal)) > 1:
        yield warning(
            "engine-will-ignore",
            "This drafter's sliding layers are causal and its full layers are not, but llama.cpp "
            "has one causality for all layers. Every layer will run as not causal.",
            "Measure the cost with `dflash-forge probe`, or serve with vllm or sglang.",
        )


def fork_architecture(setup: Setup) -> str:
    if not setup.weights or setup.weights.checkpoint.format != "gguf":
        return ""
    name = setup.weights.checkpoint.metadata.get("general.architecture", "dflash")
    return "" if name == "dflash" else f"this file has {name}, as its forks write it"


def _types(flags: Flags) -> list[str]:
    return [name for name in (flags.get(_TYPE) or "").split(",") if name not in ("", "none")]


def speculation(flags: Flags) -> Speculation:
    """As common/arg.cpp reads the line."""
    drafter = flags.get(_DRAFTER) or flags.get(_HUB_DRAFTER)
    return Speculation(
        method=flags.get(_TYPE),
        # Without a type, it takes one from the drafter's own metadata.
        is_dflash=bool(_BLOCK_TYPES & set(_types(flags)) if _types(flags) else drafter),
        drafter=drafter,
        drafts=whole_number(flags.get(_COUNT)),
        faults=tuple(
            refused(f"llama-server no longer has {old}.", f"Use {new}.")
            for old, new in _REMOVED.items()
            if old in flags
        ),
    )


def switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    # N-gram lookups work beside a drafter; another drafter's type does not.
    types = [*(name for name in _types(flags) if name.startswith("ngram")), "draft-dflash"]
    own: dict[str, str | None] = {_DRAFTER: drafter, _TYPE: ",".join(types), _COUNT: str(drafts)}
    if "--draft-min" in flags:
        own[_REMOVED["--draft-min"]] = flags["--draft-min"]
    # Without --metrics, probe can only estimate the number of steps.
    return Switch({**own, "--metrics": None}, dropped=(_HUB_DRAFTER, *_REMOVED))

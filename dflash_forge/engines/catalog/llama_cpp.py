"""llama.cpp: what its converter writes, what the server makes of that, and its launch line."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from math import sqrt
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.dialects import LAYERS, TAPS
from dflash_forge.config.model import FULL, SLIDING, ResolvedConfig
from dflash_forge.core.findings import Finding, listed, warning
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
_MICRO_BATCH = 512  # the default of --ubatch-size
_TYPE = "--spec-type"
_DRAFTER = "--spec-draft-model"
_HUB_DRAFTER = "--spec-draft-hf"
_COUNT = "--spec-draft-n-max"
_REMOVED = {"--draft-max": _COUNT, "--draft-min": "--spec-draft-n-min"}
_BLOCK_TYPES = {"draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"}
# What its loader asks for in a drafter of Qwen3's or Gemma's layers. A matrix may have scales.
_CLAIMED = re.compile(
    r"""(fc | output | markov_w2 | blk\.\d+\.(attn_(q|k|v|output) | ffn_(gate|up|down)))
          \.(weight|scale|input_scale)
      | (token_embd | (enc\.)?output_norm | rope_freqs | markov_w1
          | selector_(predecessor|successor|hidden))\.weight
      | (conf|joint)_proj\.(weight|bias)
      | blk\.\d+\.((attn|attn_q|attn_k|ffn|post_attention|post_ffw)_norm | attn_sinks
          | layer_output_scale | (attn|ffn)_conv_proj)\.weight
      | blk\.\d+\.(attn|ffn)_conv_base | d2t""",
    re.VERBOSE,
)
# Each of these keys makes it ask for other tensors.
_OTHER_LAYERS = {
    *("dflash.hyper_connection.count", "dflash.attention.kv_lora_rank", "lilicorr.hidden_size"),
}


def read(effective: EffectiveConfig) -> None:
    effective.source = _CONVERTER
    known = effective.variant_of_class
    if known == "muse_glimmer":
        _read_muse(effective)
    elif known == "dspark":
        with effective.flattened():
            _read_dflash(effective)
    elif effective.refuses_speculators_layout():
        return
    elif known is None and re.search("DSpark|LiLiCorr", str(effective.architectures)):
        effective.stop_without_class()
    else:
        _read_dflash(effective)
    effective.source = "src/llama-context.cpp"
    effective.require_taps_in_target(lowest=-1)


def _read_dflash(effective: EffectiveConfig) -> None:
    is_dspark = effective.require_architecture() == "dspark"
    _load(effective)
    effective.take_fields("converter")
    if effective.has("dflash_config.conv_kernel_size"):
        effective.require_dflash2_keys("dflash_config.")
    # For DSpark alone, it makes a missing dflash_config from the top level.
    is_flat = is_dspark and not effective.has("dflash_config")
    if is_dspark:
        effective.take_fields("dspark")
        is_speculators = effective.has(LAYERS) or effective.has(TAPS)
        effective.take("sample_from_anchor", "sample_from_anchor", default=not is_speculators)
    if is_flat and effective.has(TAPS):
        effective.take_speculators_taps()
    if effective.take_nested_first("input_embedding_scale") is None:
        scale = embedding_scale(effective.target)
        note = "for Gemma targets" if scale else ""
        effective.set("input_embedding_scale", scale or 1.0, note=note)
    _read_mask(effective, "mask_token_id" if is_flat else "dflash_config.mask_token_id")
    _read_attention(effective)
    if not effective.value("target_layer_ids"):
        effective.source = "src/models/dflash.cpp"
        message = "cannot load a GGUF file without target layers"
        effective.stop("taps-missing", message, "Set dflash_config.target_layer_ids.")


def _read_muse(effective: EffectiveConfig) -> None:
    _load_as_written(effective)
    effective.take_fields("muse_glimmer")
    _read_mask(effective, "mask_token_id")
    effective.require_window()
    effective.use_causality(default=False)


def _load(effective: EffectiveConfig) -> None:
    """The converter tries AutoConfig, and takes the file as it stands if that fails."""
    attempt = EffectiveConfig(effective.config)
    hf_config.load_by_model_type(attempt)
    effective.source = "conversion/base.py"
    if attempt.stops or effective.has(LAYERS):
        _load_as_written(effective)
    else:
        effective.values |= attempt.values
        effective.cautions += attempt.cautions
    if (effective.value("rope_scaling") or {}).get("rope_type") not in _SCALINGS:
        effective.revise("rope_scaling", None, "only linear and yarn scaling are written")
    elif scaling := effective.value("rope_scaling"):
        kept = {name: value for name, value in scaling.items() if name in _SCALING_READ}
        effective.revise("rope_scaling", kept, f"only {', '.join(_SCALING_READ)} are read")
    if effective.value("hidden_act") != "silu":
        effective.set("hidden_act", "silu", note="the activation is not written")


def _load_as_written(effective: EffectiveConfig) -> None:
    optional = {"attention_bias": False, "hidden_act": "silu", "vocab_size": NoValue.UNUSED}
    hf_config.load_as_written(effective, "", dict.fromkeys(hf_config.QWEN3_DEFAULTS) | optional)


def embedding_scale(target: TargetFacts | None) -> float | None:
    """It borrows the bare embedding table, which a Gemma model scales after the look-up."""
    if target and any(name.startswith("Gemma") for name in target.architectures):
        return sqrt(target.hidden_size)
    return None


def _read_mask(effective: EffectiveConfig, path: str) -> None:
    if effective.take("mask_token_id", path) is not None:
        return
    target = effective.target
    own = target.tokens.roles.get("mask") if target and target.tokens else None
    note = f"only {path} is read; failing that, the tokenizer's mask token"
    effective.set("mask_token_id", NoValue.ELSEWHERE if own is None else own, note=note)
    if own is None:
        effective.source = "common/speculative.cpp"
        effective.stop(
            "config-key-misplaced" if effective.has("mask_token_id") else "mask-missing",
            "gets no mask id, and aborts at the first draft unless the tokenizer has one",
            f"Set {path}.",
        )


def _read_attention(effective: EffectiveConfig) -> None:
    effective.source = _CONVERTER
    layers = effective.value("num_hidden_layers") or 0
    use_swa = effective.get("dflash_config.use_swa")
    if effective.get("dflash_config.swa_window_size"):
        effective.take("sliding_window", "dflash_config.swa_window_size")
    kinds = effective.plain_layer_types
    if not (effective.value("sliding_window") and (use_swa or effective.get("use_sliding_window"))):
        note = "no window is written" if SLIDING in kinds else ""
        effective.revise("layer_types", [FULL] * layers, note)
    elif use_swa:
        effective.set("layer_types", [SLIDING] * layers, key="dflash_config.use_swa")
    else:  # the loader leaves layers past the end of a short pattern at full attention
        effective.revise("layer_types", (kinds + [FULL] * layers)[:layers])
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


def _metadata(setup: Setup) -> Mapping[str, Any]:
    """Empty unless the weights are a GGUF file."""
    is_gguf = setup.weights and setup.weights.checkpoint.format == "gguf"
    return setup.weights.checkpoint.metadata if setup.weights and is_gguf else {}


def fork_architecture(setup: Setup) -> str:
    name = _metadata(setup).get("general.architecture", "dflash")
    return "" if name == "dflash" else f"this file has {name}, as its forks write it"


def unclaimed_tensors(setup: Setup) -> str:
    metadata = _metadata(setup)
    if metadata.get("general.architecture") != "dflash" or _OTHER_LAYERS & metadata.keys():
        return ""
    stored = (tensor.stored_name for tensor in setup.tensors.values())
    unclaimed = (name for name in stored if not _CLAIMED.fullmatch(name))
    return listed(sorted({re.sub(r"^blk\.\d+", "blk.*", name) for name in unclaimed}))


def lacks_window_pattern(setup: Setup) -> bool:
    metadata, window = _metadata(setup), "dflash.attention.sliding_window"
    is_plain = not _OTHER_LAYERS & metadata.keys()
    return bool(is_plain and metadata.get(window) and f"{window}_pattern" not in metadata)


def asks_for_upstream(setup: Setup) -> bool:
    """Forks had DFlash first and count their own builds, so a number alone shows nothing."""
    types = (setup.flag("--spec-type") or "").partition(":")[0].split(",")
    return "draft-dflash" in types or ("dflash" not in types and bool(setup.stated))


def lacks_confidence_head(setup: Setup) -> bool:
    if metadata := _metadata(setup):
        return metadata.get("dflash.has_confidence_head") is False
    return bool(setup.true_value("markov_rank")) and not setup.true_value("enable_confidence_head")


def reads_whole_logits(setup: Setup) -> bool:
    return bool(setup.true_value("selector_rank") or setup.true_value("markov_rank"))


def tokens_in_blocks(setup: Setup) -> int:
    """With every slot busy. Where the line leaves the slots to the server, one is counted."""
    drafts = min(setup.drafts or 0, setup.stated.drafts_per_step if setup.stated.block_size else 0)
    return (drafts + 1) * (setup.number("--parallel") or 1)


def blocks_past_micro_batch(setup: Setup) -> str:
    room = setup.number("--spec-draft-n-ubatch") or setup.number("--ubatch-size") or _MICRO_BATCH
    needed = tokens_in_blocks(setup)
    return f"{needed} tokens against {room}" if needed > room else ""


def unfit_types(setup: Setup) -> str:
    named = sorted(_BLOCK_TYPES.intersection(_types(setup.launch.flags if setup.launch else {})))
    variant = setup.anatomy.variant if setup.anatomy else setup.stated.variant
    is_known = variant in ("dflash", "dflash2", "dspark")
    is_other = is_known and not {"draft-dflash", f"draft-{variant}"}.issuperset(named)
    return f"the line says {' and '.join(named)}" if is_other or len(named) > 1 else ""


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

"""Rules on the values that tensor shapes fix. Head counts are judged here and nowhere else."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from dflash_forge.config.provenance import NOTE_KEY, Note
from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.drafters.registry import variant_named
from dflash_forge.engines.effective import NoValue
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes, error_if
from dflash_forge.targets.names import public_name

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
_SIZES = ("hidden_size", "num_hidden_layers", *_HEAD_COUNTS, "head_dim", "intermediate_size")
_DECIDE_ACCEPTANCE = (
    *("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "rope_scaling"),
    *("layer_types", "sliding_window", "is_causal"),
)
_FROM_SHAPES = "the tensor shapes"


def copied(inputs: CheckInputs) -> Outcomes:
    """Mending the sizes leaves the other drafter's taps, so the note has to say that."""
    if not (inputs.is_copied and inputs.anatomy):
        return
    fix = "Use the config that came with these weights."
    if variant_named(inputs.anatomy.variant).is_supported:
        fix = f"Write one for these weights: `{inputs.next_steps.infer_config()}`"
    yield error(
        "config-of-another-drafter",
        "Several sizes contradict the weights, so the config seems to be another drafter's. Its "
        "taps, mask and RoPE are then that drafter's too, and no repair can tell those.",
        fix,
    )
    guessed = tuple(name for name in _DECIDE_ACCEPTANCE if inputs.spec.get(name) is not None)
    note = Note(public_name(inputs.target) if inputs.target else None, guessed)
    yield Edit(NOTE_KEY, note.to_json(), "these values were another drafter's")


def sizes(inputs: CheckInputs) -> Outcomes:
    found = asdict(inputs.geometry) if inputs.geometry else {}
    for name in _SIZES:
        stated, true = inputs.spec.get(name), found.get(name)
        if inputs.omits(name):
            yield _omitted(inputs, name, true)
        elif stated is not None and true is not None and stated != true:
            yield _contradicted(inputs, name, stated, true)
        if true not in (None, stated):
            yield Edit(inputs.place(name), true, _FROM_SHAPES)


def _omitted(inputs: CheckInputs, name: str, true: int | None) -> Finding:
    default = inputs.loaded.value(name)
    message = f"{name} is missing, so engines "
    message += "guess it or fail" if default is None else f"silently use {default}"
    if true is not None:
        message += ": right here, by luck" if default == true else f", but the weights have {true}"
    severity = error_if(None not in (true, default) and default != true)
    fix = f"Set {name} to {true or 'the value that `dflash-forge inspect` shows'}."
    if name == "head_dim":
        return Finding("head-dim-missing", severity, f"{message}.", fix)
    return Finding("config-key-missing", severity, f"{message}.", fix)


def _contradicted(inputs: CheckInputs, name: str, stated: int, true: int) -> Finding:
    message = f"{name} is {stated}, but the weights have {true}."
    fix = f"Set {name} to {true}."
    if name == "head_dim":
        hint = " It is not hidden_size / heads." if _head_dim_is_quotient(inputs) else ""
        return error("head-dim-mismatch", message + hint, fix)
    if name in _HEAD_COUNTS:
        copied = stated == getattr(inputs.target, name, None)
        hint = f" {stated} is the target's; a drafter's heads are its own." if copied else ""
        return error("head-count-mismatch", message + hint, fix)
    return error("shape-mismatch", message, fix)


def _head_dim_is_quotient(inputs: CheckInputs) -> bool:
    spec = inputs.spec
    return (spec.head_dim or 0) * (spec.num_attention_heads or 0) == spec.hidden_size


def derived_head_dim(inputs: CheckInputs) -> Outcomes:
    head_dim = inputs.spec.head_dim or 0
    if not inputs.geometry and _head_dim_is_quotient(inputs) and head_dim.bit_count() > 1:
        yield warning(
            "head-dim-derived",
            f"head_dim is {head_dim}, which is hidden_size / heads. Drafters set it on its own, "
            "and every recorded one uses a power of two.",
            "Give `dflash-forge validate` the --weights, to check it against the length of q_norm.",
        )


def features(inputs: CheckInputs) -> Outcomes:
    """Optional tensors, which the config has to announce."""
    spec, anatomy = inputs.spec, inputs.anatomy
    if anatomy is None or anatomy.geometry is None:
        return
    pairs: dict[str, tuple[Any, Any]] = {
        "vocab_size": (spec.vocab_size, anatomy.vocab_size or spec.vocab_size),
        **{name: (spec.get(name), true) for name, true in anatomy.variant_shapes.items()},
    }
    pairs = {name: pair for name, pair in pairs.items() if None not in pair}
    if inputs.layout != "gguf":  # there the tensors alone decide
        pairs["attention_bias"] = (bool(spec.attention_bias), anatomy.attention_bias)
        pairs["attention_sink_bias"] = (bool(spec.attention_sink_bias), anatomy.attention_sink_bias)
        if spec.has_own_lm_head:  # vLLM and SGLang then do not borrow the target's
            pairs["has_own_lm_head"] = (True, anatomy.has_lm_head)
        rows = anatomy.draft_vocab_size or spec.vocab_size
        pairs["draft_vocab_size"] = (spec.draft_vocab_size or spec.vocab_size, rows)
    for name, (stated, true) in pairs.items():
        if stated != true:
            yield error(
                "shape-mismatch",
                f"The config makes {name} {str(stated).lower()}, "
                f"but the weights have {str(true).lower()}.",
                f"Set {name} to {str(true).lower()}.",
            )
            yield from inputs.edits(name, true, _FROM_SHAPES)


def own_head(inputs: CheckInputs) -> Outcomes:
    anatomy = inputs.anatomy
    if anatomy and inputs.layout == "z-lab" and anatomy.own_tables:
        yield info(
            "own-embedding",
            f"The weights hold their own {' and '.join(anatomy.own_tables)}. vLLM and llama.cpp "
            "use a drafter's own tables; z-lab's loader takes the target's, as SGLang does unless "
            "has_own_lm_head is set.",
            "Trained tables need vLLM or llama.cpp.",
        )


def names(inputs: CheckInputs) -> Outcomes:
    anatomy = inputs.anatomy
    if anatomy is None:
        return
    if anatomy.renamed:
        pairs = ", ".join(f"{theirs} for {ours}" for theirs, ours in anatomy.renamed.items())
        message = f"The weights have TorchSpec's names, which engines do not know: {pairs}."
        export = inputs.next_steps.export(inputs.engine or "vllm")
        yield warning("weights-renamed", message, f"Have them renamed: `{export}`")
    if anatomy.fork_layout:
        yield warning(
            "gguf-fork-layout",
            "This drafter was converted for a fork of llama.cpp. Upstream llama.cpp has other "
            "names for its architecture, keys and tensors, and does not load it.",
            f"Convert it for upstream: `{inputs.next_steps.export('llama.cpp')}`",
        )


def quantization(inputs: CheckInputs) -> Outcomes:
    anatomy, stated = inputs.anatomy, inputs.spec.quantization_config
    if anatomy is None or anatomy.geometry is None or inputs.layout == "gguf":
        return
    # MLX keeps its settings under another key.
    if anatomy.quantization and not stated and not inputs.get("quantization"):
        yield error(
            "quantization-config-missing",
            f"The weights are quantized ({anatomy.quantization}), but the config has no "
            "quantization_config, so engines would load them as plain floats.",
            "Copy quantization_config from the config that the quantizer wrote.",
        )
    elif stated and not anatomy.quantization:
        yield error(
            "quantization-config-unneeded",
            f"The config has a quantization_config, but the weights are plain {anatomy.dtype}.",
            "Remove quantization_config; a drafter does not inherit its target's.",
        )
        if inputs.get("quantization_config"):
            yield Edit("quantization_config", NoValue.ABSENT, "the weights are not quantized")


RULES = (copied, sizes, derived_head_dim, features, own_head, names, quantization)

"""Rules on the values that tensor shapes fix. Head counts are judged here and nowhere else."""

from __future__ import annotations

from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.provenance import NOTE_KEY, Note
from dflash_forge.core.findings import REMOVE, Cure, Finding, error, info, warning
from dflash_forge.drafters.registry import variant_named
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, error_if, rule
from dflash_forge.rules.typed_config import TypedConfig
from dflash_forge.targets.facts import public_name

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
_SIZES = ("hidden_size", "num_hidden_layers", *_HEAD_COUNTS, "head_dim", "intermediate_size")
_DECIDE_ACCEPTANCE = (
    *("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "rope_scaling"),
    *("layer_types", "sliding_window", "is_causal"),
)
_FROM_SHAPES = "the tensor shapes"


@rule("own-config")
def own_config(case: Case, config: TypedConfig, anatomy: Anatomy, geometry: Geometry) -> Outcomes:
    """The config is not another drafter's."""
    if not case.is_copied:
        return
    fix = "Use the config that came with these weights."
    if variant_named(anatomy.variant).is_supported:
        fix = case.starting_afresh
    yield error(
        "config-of-another-drafter",
        "Several sizes contradict the weights, so the config seems to be another drafter's. Its "
        "taps, mask and RoPE are then that drafter's too, and no repair can tell those.",
        fix,
    )
    # Mending the sizes leaves the other drafter's taps, so the note has to say that.
    guessed = tuple(name for name in _DECIDE_ACCEPTANCE if config.stated.get(name) is not None)
    note = Note(public_name(case.target) if case.target else None, guessed)
    yield Cure("these values were another drafter's", {NOTE_KEY: note.to_json()})


@rule("sizes-stated")
def sizes_stated(case: Case, config: TypedConfig) -> Outcomes:
    """No size is left to a default, and head_dim is not merely hidden_size / heads."""
    for name in filter(config.omits, _SIZES):
        default, true = config.loaded.value(name), getattr(case.geometry, name, None)
        outcome = "guess it or fail" if default is None else f"silently use {default}"
        if true is not None:
            luck = ": right here, by luck"
            outcome += luck if default == true else f", but the weights have {true}"
        yield Finding(
            "head-dim-missing" if name == "head_dim" else "config-key-missing",
            error_if(None not in (true, default) and default != true),
            f"{name} is missing, so engines {outcome}.",
            f"Set {name} to {true or 'the value that `dflash-forge inspect` shows'}.",
            Cure(_FROM_SHAPES, {config.place(name): true}) if true else None,
        )
    head_dim = config.stated.head_dim or 0
    if not case.geometry and _head_dim_is_quotient(config) and head_dim.bit_count() > 1:
        yield warning(
            "head-dim-derived",
            f"head_dim is {head_dim}, which is hidden_size / heads. Drafters set it on its own, "
            "and every recorded one uses a power of two.",
            "Give `dflash-forge validate` the --weights, to check it against the length of q_norm.",
        )


@rule("sizes")
def sizes(case: Case, config: TypedConfig, geometry: Geometry) -> Outcomes:
    """Each size is the one that the weights have."""
    for name in _SIZES:
        stated, true = config.stated.get(name), getattr(geometry, name)
        cure = Cure(_FROM_SHAPES, {config.place(name): true})
        if stated is None:
            yield cure
        elif stated != true:
            code, message = "shape-mismatch", f"{name} is {stated}, but the weights have {true}."
            if name == "head_dim":
                code = "head-dim-mismatch"
                if _head_dim_is_quotient(config):
                    message += " It is not hidden_size / heads."
            elif name in _HEAD_COUNTS:
                code = "head-count-mismatch"
                if stated == getattr(case.target, name, None):
                    message += f" {stated} is the target's; a drafter's heads are its own."
            yield error(code, message, f"Set {name} to {true}.", cure)


def _head_dim_is_quotient(config: TypedConfig) -> bool:
    stated = config.stated
    return (stated.head_dim or 0) * (stated.num_attention_heads or 0) == stated.hidden_size


@rule("optional-tensors")
def optional_tensors(config: TypedConfig, anatomy: Anatomy, geometry: Geometry) -> Outcomes:
    """The config announces the optional tensors that the weights have, and no others."""
    stated = config.stated
    pairs: dict[str, tuple[Any, Any]] = {
        "vocab_size": (stated.vocab_size, anatomy.vocab_size or stated.vocab_size),
        **{name: (stated.get(name), true) for name, true in anatomy.variant_shapes.items()},
    }
    pairs = {name: pair for name, pair in pairs.items() if None not in pair}
    if config.layout != "gguf":  # there the tensors alone decide
        for name in ("attention_bias", "attention_sink_bias"):
            pairs[name] = (bool(stated.get(name)), getattr(anatomy, name))
        if stated.has_own_lm_head:  # vLLM and SGLang then do not borrow the target's
            pairs["has_own_lm_head"] = (True, anatomy.has_lm_head)
        rows = anatomy.draft_vocab_size or stated.vocab_size
        pairs["draft_vocab_size"] = (stated.draft_vocab_size or stated.vocab_size, rows)
    for name, (claimed, true) in pairs.items():
        if claimed != true:
            said, shown = str(claimed).lower(), str(true).lower()
            message = f"The config makes {name} {said}, but the weights have {shown}."
            cure = config.setting({name: true}, _FROM_SHAPES)
            yield error("shape-mismatch", message, f"Set {name} to {shown}.", cure)


@rule("own-tables")
def own_tables(config: TypedConfig, anatomy: Anatomy) -> Outcomes:
    """Whether the weights hold an embedding or a head, which not every engine uses."""
    if config.layout != "speculators" and anatomy.own_tables:
        yield info(
            "own-embedding",
            f"The weights hold their own {' and '.join(anatomy.own_tables)}. vLLM and llama.cpp "
            "use a drafter's own tables; z-lab's loader takes the target's, as SGLang does unless "
            "has_own_lm_head is set.",
            "Trained tables need vLLM or llama.cpp.",
        )


@rule("tensor-names")
def tensor_names(case: Case, anatomy: Anatomy) -> Outcomes:
    """The tensors have the names that engines know."""
    if anatomy.renamed:
        pairs = ", ".join(f"{theirs} for {ours}" for theirs, ours in anatomy.renamed.items())
        message = f"The weights have TorchSpec's names, which engines do not know: {pairs}."
        export = case.next_steps.export(case.engine_name or "vllm")
        fix = f"Have them renamed: `{export}`"
        yield warning("weights-renamed", message, fix, Cure(command=export))
    if anatomy.fork_layout:
        export = case.next_steps.export("llama.cpp")
        yield warning(
            "gguf-fork-layout",
            "This drafter was converted for a fork of llama.cpp. Upstream llama.cpp has other "
            "names for its architecture, keys and tensors, and does not load it.",
            f"Convert it for upstream: `{export}`",
            Cure(command=export),
        )


@rule("quantization")
def quantization(config: TypedConfig, anatomy: Anatomy, geometry: Geometry) -> Outcomes:
    """There is a quantization_config if, and only if, the weights are quantized."""
    if config.layout == "gguf":  # each tensor carries its own type
        return
    stated = config.stated.quantization_config
    if anatomy.quantization and not stated and not config.get("quantization"):  # MLX's key
        yield error(
            "quantization-config-missing",
            f"The weights are quantized ({anatomy.quantization}), but the config has no "
            "quantization_config, so engines would load them as plain floats.",
            "Copy quantization_config from the config that the quantizer wrote.",
        )
    elif stated and not anatomy.quantization:
        cure = Cure("the weights are not quantized", {"quantization_config": REMOVE})
        yield error(
            "quantization-config-unneeded",
            f"The config has a quantization_config, but the weights are plain {anatomy.dtype}.",
            "Remove quantization_config; a drafter does not inherit its target's.",
            cure if config.get("quantization_config") else None,
        )

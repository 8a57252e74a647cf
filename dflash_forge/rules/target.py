"""Rules on the values that the target fixes."""

from __future__ import annotations

from dflash_forge.config.fields import NESTED
from dflash_forge.config.model import even_taps
from dflash_forge.core.findings import REMOVE, Cure, Finding, error, info, warning
from dflash_forge.engines.engine import engine_named
from dflash_forge.engines.release import Release
from dflash_forge.rules.case import Case
from dflash_forge.rules.provenance import how_to_tell
from dflash_forge.rules.records import follows_conventions
from dflash_forge.rules.rule import Outcomes, error_if, rule
from dflash_forge.rules.typed_config import TypedConfig
from dflash_forge.targets.facts import (
    TargetFacts,
    fitting_targets,
    goes_by,
    is_padded_size,
    lacks_only_padding,
    scales_embeddings,
)

_FROM_TARGET = "the target's config"
_IGNORE_VOCAB_SIZE = ("sglang", "z-lab", "llama.cpp")  # they take both tables from the target


@rule("target-width", guards="hidden_size")
def width(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """The drafter takes hidden states of the target's size."""
    if (size := _width(case, config)) and size != target.hidden_size:
        known = ", ".join(fitting_targets(size))
        yield error(
            "target-mismatch",
            f"The drafter has hidden size {size}, but {target.name} has {target.hidden_size}.",
            "Pass the model that it was trained for as --target"
            + (f"; known targets that fit: {known}." if known else "."),
        )


@rule("vocabulary-stated")
def vocabulary_stated(case: Case, config: TypedConfig) -> Outcomes:
    """vocab_size is there. In a GGUF file llama.cpp counts the tokenizer's tokens instead."""
    if config.omits("vocab_size") and config.layout != "gguf" and not _has_own_class(config):
        default, true = config.loaded.value("vocab_size"), case.target and case.target.vocab_size
        yield Finding(
            "config-key-missing",
            error_if(true and default and default != true),
            f"vocab_size is missing, so engines silently use {default or 'a default'}.",
            f"Set vocab_size to {true or 'that of the target'}, or check --target.",
            _vocabulary_cure(case, config),
        )
    elif "vocab_size" in config.dropped and (cure := _vocabulary_cure(case, config)):
        yield cure


@rule("vocabulary-padding")
def vocabulary_padding(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """vocab_size counts the target's padding rows too."""
    if (stated := config.stated.vocab_size) and lacks_only_padding(stated, target):
        yield warning(
            "vocab-mismatch",
            f"vocab_size is {stated}, and {target.name} has {target.vocab_size}. The difference "
            "looks like padding, which vLLM and SGLang accept.",
            f"Nothing is needed for those. Other loaders want {target.vocab_size}.",
            _vocabulary_cure(case, config),
        )


@rule("vocabulary", guards="vocab_size")
def vocabulary(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """The vocabulary is the target's."""
    stated, true = config.stated.vocab_size, target.vocab_size
    if stated and stated != true and not lacks_only_padding(stated, target):
        has_tables = case.anatomy and case.anatomy.vocab_size
        is_unread = case.engine_name in _IGNORE_VOCAB_SIZE and not has_tables
        yield Finding(
            "vocab-mismatch",
            error_if(not (is_unread and is_padded_size(stated, true))),
            f"vocab_size is {stated}, but {target.name} has {true}.",
            f"Set vocab_size to {true}, or check --target.",
            _vocabulary_cure(case, config),
        )


@rule("depth-stated", guards="num_target_layers")
def depth_stated(case: Case, config: TypedConfig) -> Outcomes:
    """num_target_layers is there, and is not the number of taps."""
    stated, taps = config.stated.num_target_layers, config.taps
    true = case.target.num_hidden_layers if case.target else None
    fix = f"Set num_target_layers to {true or 'the number of layers of the target'}."
    if config.omits("num_target_layers") and config.layout == "z-lab":
        written = "0" if config.get("num_target_layers") == 0 else "missing"
        message = f"num_target_layers is {written}."
        # Beside explicit taps few loaders need it, and a named engine that does says so itself.
        is_for_zlab = not case.release and config.variant.name in engine_named("z-lab").variants
        if is_for_zlab or not taps:
            yield warning("num-target-layers-missing", message, fix, _depth_cure(case, config))
        elif follows_conventions(config) and (cure := _depth_cure(case, config)):
            yield cure
    elif stated == len(taps) != true and (true or len(taps) <= max(taps)):
        yield Finding(
            "num-target-layers-is-tap-count",
            error_if(true),
            f"num_target_layers is {stated}, the number of taps. It means the target's depth.",
            fix,
            _depth_cure(case, config),
        )


@rule("depth", guards="num_target_layers")
def depth(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """num_target_layers is the target's depth."""
    stated, taps = config.stated.num_target_layers, config.taps
    if stated is not None and stated not in (len(taps), true := target.num_hidden_layers):
        yield Finding(
            "num-target-layers-mismatch",
            # Only SGLang uses it beside explicit taps, as a bound on them.
            error_if(not taps or max(taps) >= stated),
            f"num_target_layers is {stated}, but {target.name} has {true} layers.",
            f"Set num_target_layers to {true}, or check --target.",
            _depth_cure(case, config),
        )


@rule("target-class")
def target_class(target: TargetFacts, release: Release) -> Outcomes:
    """The target names its class, by which an engine decides whether it can be tapped."""
    if not target.architectures:
        yield info(
            "engine-target-unknown",
            f"{target.name} names no class under architectures, so whether the engine can tap "
            "it is unchecked.",
            "Pass the config.json that the engine is given as --target.",
        )


@rule("recorded-target")
def recorded_target(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """The target is the one that the config records."""
    if (recorded := config.recorded_target) and not goes_by(target, recorded):
        yield warning(
            "target-not-recorded",
            f"The config records the target {recorded}, but {target.name} was given. A drafter "
            "passes every check on any model of its target's shape, yet fits only the one that "
            "it was trained for.",
            "A copy of the recorded target is fine. For any other model, measure the pair: "
            f"`{case.next_steps.smoke()}`",
        )


@rule("embedding-scale")
def embedding_scale(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """For a target that scales its embeddings, the config says whether the drafter's are scaled."""
    is_unsaid = config.stated.input_embedding_scale is None and not _has_own_class(config)
    if scales_embeddings(target) and is_unsaid:
        yield warning(
            "embedding-scale-unrecorded",
            f"Gemma scales its embeddings by {target.hidden_size**0.5:.3g}, and no key says "
            "whether the drafter was trained on scaled ones. llama.cpp and z-lab's MLX loader "
            "apply the scale; vLLM, SGLang and z-lab's PyTorch loader do not. One of the two "
            "groups gives the drafter the wrong input.",
            how_to_tell(case, "input_embedding_scale"),
        )


def _has_own_class(config: TypedConfig) -> bool:
    """A vendor's config class has its model's values for defaults, and not Qwen3's."""
    return not (follows_conventions(config) or config.qwen3_keys or config.layout == "gguf")


def _width(case: Case, config: TypedConfig) -> int | None:
    """The width of the hidden states that the drafter expects."""
    return config.stated.target_hidden_size or (case.geometry or config.stated).hidden_size


def _plausible_target(case: Case, config: TypedConfig) -> TargetFacts | None:
    """One wrong number is a slip in the config. Two may mean that the target is the wrong one."""
    stated, target = config.stated, case.target
    if target is None or _width(case, config) != target.hidden_size:
        return None
    if case.anatomy and case.anatomy.vocab_size not in (None, target.vocab_size):
        return None
    if case.is_copied:  # its numbers say nothing about the target of these weights
        return target
    taps, depth = config.taps, stated.num_target_layers
    if any(tap >= target.num_hidden_layers for tap in taps):
        return None
    if depth in (None, len(taps), target.num_hidden_layers):
        return target
    is_slip = stated.vocab_size == target.vocab_size and taps != even_taps(depth or 0, len(taps))
    return target if is_slip else None


def _vocabulary_cure(case: Case, config: TypedConfig) -> Cure | None:
    if not (target := _plausible_target(case, config)):
        return None
    keys = {config.place("vocab_size"): target.vocab_size}
    if (config.stated.pad_token_id or 0) >= target.vocab_size:  # an embedding would refuse it
        keys |= config.setting({"pad_token_id": REMOVE}).keys
    return Cure(_FROM_TARGET, keys)


def _depth_cure(case: Case, config: TypedConfig) -> Cure | None:
    if not (target := _plausible_target(case, config)):
        return None
    true, nested = target.num_hidden_layers, f"{NESTED}.num_target_layers"
    also = {} if config.get(nested) in (None, true) else {nested: true}
    return Cure(_FROM_TARGET, {"num_target_layers": true, **also})

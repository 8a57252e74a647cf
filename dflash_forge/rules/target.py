"""Rules on the values that the target fixes."""

from __future__ import annotations

from dflash_forge.config.taps import even_taps
from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.engines.effective import NoValue
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes, error_if
from dflash_forge.targets.bundled import fitting_targets
from dflash_forge.targets.padding import is_padded_size, lacks_only_padding

_FROM_TARGET = "the target's config"
_IGNORE_VOCAB_SIZE = ("sglang", "z-lab", "llama.cpp")  # they take both tables from the target


def _width(inputs: CheckInputs) -> int | None:
    """The width of the hidden states that the drafter expects."""
    own = inputs.geometry.hidden_size if inputs.geometry else inputs.spec.hidden_size
    return inputs.spec.target_hidden_size or own


def _target_is_plausible(inputs: CheckInputs) -> bool:
    """One wrong number is a slip in the config. Two may mean that the target is the wrong one."""
    spec, target = inputs.spec, inputs.target
    if target is None or _width(inputs) != target.hidden_size:
        return False
    if inputs.anatomy and inputs.anatomy.vocab_size not in (None, target.vocab_size):
        return False
    if inputs.is_copied:  # its numbers say nothing about the target of these weights
        return True
    taps, depth = spec.target_layer_ids or (), spec.num_target_layers
    if any(tap >= target.num_hidden_layers for tap in taps):
        return False
    if depth in (None, len(taps), target.num_hidden_layers):
        return True
    return spec.vocab_size == target.vocab_size and taps != even_taps(depth or 0, len(taps))


def hidden_size(inputs: CheckInputs) -> Outcomes:
    width, target = _width(inputs), inputs.target
    if target and width and width != target.hidden_size:
        known = ", ".join(fitting_targets(width))
        yield error(
            "target-mismatch",
            f"The drafter has hidden size {width}, but {target.name} has {target.hidden_size}.",
            "Pass the model that it was trained for as --target"
            + (f"; known targets that fit: {known}." if known else "."),
        )


def vocabulary(inputs: CheckInputs) -> Outcomes:
    stated, target = inputs.spec.vocab_size, inputs.target
    true = target.vocab_size if target else None
    fix = f"Set vocab_size to {true or 'that of the target'}, or check --target."
    if inputs.omits("vocab_size") and inputs.layout == "gguf":
        return  # llama.cpp counts the tokens of the tokenizer
    if inputs.omits("vocab_size"):
        default = inputs.loaded.value("vocab_size")
        yield Finding(
            "config-key-missing",
            error_if(true and default and default != true),
            f"vocab_size is missing, so engines silently use {default or 'a default'}.",
            fix,
        )
    elif target and stated and lacks_only_padding(stated, target):
        yield warning(
            "vocab-mismatch",
            f"vocab_size is {stated}, and {target.name} has {true}. The difference looks like "
            "padding, which vLLM and SGLang accept.",
            f"Nothing is needed for those. Other loaders want {true}.",
        )
    elif target and stated and stated != true:
        message = f"vocab_size is {stated}, but {target.name} has {true}."
        has_tables = inputs.anatomy and inputs.anatomy.vocab_size
        is_unread = inputs.engine in _IGNORE_VOCAB_SIZE and not has_tables
        is_padded = is_padded_size(stated, target.vocab_size)
        yield Finding("vocab-mismatch", error_if(not (is_unread and is_padded)), message, fix)
    if stated != true and _target_is_plausible(inputs):
        yield Edit(inputs.place("vocab_size"), true, _FROM_TARGET)
        if true and (inputs.spec.pad_token_id or 0) >= true:  # an embedding would refuse it
            yield from inputs.edits(
                "pad_token_id", NoValue.ABSENT, "it is not a token of the target"
            )


def depth(inputs: CheckInputs) -> Outcomes:
    spec, target = inputs.spec, inputs.target
    stated, taps = spec.num_target_layers, spec.target_layer_ids or ()
    true = target.num_hidden_layers if target else None
    fix = f"Set num_target_layers to {true or 'the number of layers of the target'}."
    if inputs.omits("num_target_layers") and inputs.layout == "z-lab":
        said = "0" if inputs.get("num_target_layers") == 0 else "missing"
        yield warning("num-target-layers-missing", f"num_target_layers is {said}.", fix)
    elif stated is None or stated == true:
        return
    elif stated == len(taps) and (target or stated <= max(taps)):
        yield Finding(
            "num-target-layers-is-tap-count",
            error_if(target),
            f"num_target_layers is {stated}, the number of taps. It means the target's depth.",
            fix,
        )
    elif target:
        message = f"num_target_layers is {stated}, but {target.name} has {true} layers."
        # Only SGLang uses it beside explicit taps, as a bound on them.
        severity = error_if(not taps or max(taps) >= stated)
        yield Finding(
            "num-target-layers-mismatch", severity, message, f"{fix[:-1]}, or check --target."
        )
    if _target_is_plausible(inputs):
        yield Edit("num_target_layers", true, _FROM_TARGET)
        if inputs.get("dflash_config.num_target_layers") not in (None, true):
            yield Edit("dflash_config.num_target_layers", true, _FROM_TARGET)


def target_class(inputs: CheckInputs) -> Outcomes:
    target = inputs.target
    if inputs.engine and target and not target.architectures:
        yield info(
            "engine-target-unknown",
            f"{target.name} names no class under architectures, so whether the engine can tap "
            "it is unchecked.",
            "Pass the config.json that the engine is given as --target.",
        )


RULES = (hidden_size, vocabulary, depth, target_class)

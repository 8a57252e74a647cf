"""Rules on which target layers the drafter reads."""

from __future__ import annotations

from dflash_forge.config.taps import even_taps
from dflash_forge.core.findings import Finding, error, warning
from dflash_forge.rules.inputs import CheckInputs, Outcomes, error_if
from dflash_forge.rules.published import differs_from_published, published_values


def _measure(inputs: CheckInputs) -> str:
    return inputs.how_to_tell("target_layer_ids")


def _named(inputs: CheckInputs, taps: tuple[int, ...]) -> str:
    if inputs.layout == "z-lab":
        return str(list(taps))
    return f"{list(taps)} (stored as {[tap + 1 for tap in taps]})"


def count(inputs: CheckInputs) -> Outcomes:
    taps, geometry = inputs.spec.target_layer_ids, inputs.geometry
    if taps == () or inputs.omits("target_layer_ids"):
        yield warning(
            "taps-missing",
            "The config names no taps. Each engine then picks its own, or fails.",
            _measure(inputs),
        )
    elif taps and geometry and len(taps) != geometry.num_taps:
        message = f"The config lists {len(taps)} taps, but fc takes {geometry.num_taps}."
        yield error("tap-count-mismatch", message, _measure(inputs))


def bounds(inputs: CheckInputs) -> Outcomes:
    taps, depth = inputs.spec.target_layer_ids or (), inputs.target_depth
    lowest = 0 if inputs.layout == "z-lab" else -1  # a stored 0 is the embedding's output
    if outside := tuple(tap for tap in taps if tap < lowest or (depth and tap >= depth)):
        layers = f"layers 0 to {depth - 1}" if depth else "layers"
        message = f"Taps {_named(inputs, outside)} are outside the target's {layers}."
        yield Finding("tap-out-of-range", error_if(inputs.target), message, _measure(inputs))
    elif depth and depth - 1 in taps and not inputs.is_as_published("target_layer_ids"):
        yield warning(
            "tap-last-layer",
            f"Tap {depth - 1} is the target's last layer. transformers returns that one after the "
            "final norm, and speculators' converter drops it.",
            "Measure with `dflash-forge probe` in the engine that you serve with.",
        )


def order(inputs: CheckInputs) -> Outcomes:
    taps = inputs.spec.target_layer_ids or ()
    if len(set(taps)) < len(taps):
        message = f"Taps {_named(inputs, taps)} name a layer more than once."
        yield warning("taps-duplicate", message, _measure(inputs))
    if list(taps) != sorted(taps):
        yield warning(
            "taps-unsorted",
            f"Taps {_named(inputs, taps)} are not in ascending order. z-lab's loader feeds fc in "
            "the listed order; vLLM and SGLang feed it in layer order.",
            f"Sort them, unless the drafter was trained in this order. {_measure(inputs)}",
        )


def pattern(inputs: CheckInputs) -> Outcomes:
    """Taps that pass every hard check but look like a known slip."""
    taps, depth = inputs.spec.target_layer_ids, inputs.target_depth
    if not taps or list(taps) != sorted(set(taps)) or inputs.is_as_published("target_layer_ids"):
        return
    if inputs.is_measured("target_layer_ids"):
        return
    if inputs.geometry and inputs.geometry.num_taps != len(taps):
        return
    published = published_values(inputs, "target_layer_ids")
    known = {f"those of {names}": tuple(value) for names, value in published.items()}
    if depth and not known:
        known[f"z-lab's even spacing over {depth} layers"] = even_taps(depth, len(taps))
    if taps in known.values():
        return
    for name, expected in known.items():
        shifts = {tap - other for tap, other in zip(taps, expected, strict=False)}
        if shifts in ({1}, {-1}) and len(taps) > 1:
            yield warning(
                "taps-shifted",
                f"Taps {_named(inputs, taps)} are each one {'above' if 1 in shifts else 'below'} "
                f"{name}. target_layer_ids are zero-based layers; speculators and GGUF store "
                "each plus one.",
                f"Use {_named(inputs, expected)}, unless the drafter was trained this way. "
                + _measure(inputs),
            )
            return
    spaced_for = taps[-1] + 3
    if depth and len(taps) > 2 and spaced_for < depth and taps == even_taps(spaced_for, len(taps)):
        yield warning(
            "taps-other-depth",
            f"Taps {_named(inputs, taps)} are the even spacing for a target of {spaced_for} "
            f"layers; this one has {depth}.",
            _measure(inputs),
        )
    elif published:
        yield differs_from_published(inputs, "target_layer_ids", list(taps), published)


RULES = (count, bounds, order, pattern)

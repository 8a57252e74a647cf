"""Rules on which target layers the drafter reads."""

from __future__ import annotations

from dflash_forge.checks.subject import Outcomes, Subject, error_if
from dflash_forge.findings import Finding, error, warning
from dflash_forge.spec.taps import even_taps

_MEASURE = "Use the taps from training, or find them with `dflash-forge recover`."


def _depth(subject: Subject) -> int | None:
    """The target's depth; failing that the config's, unless that is just the number of taps."""
    spec = subject.spec
    if subject.target:
        return subject.target.num_hidden_layers
    is_count = spec.num_target_layers == len(spec.target_layer_ids or ())
    return None if is_count else spec.num_target_layers


def _named(subject: Subject, taps: tuple[int, ...]) -> str:
    if subject.layout == "z-lab":
        return str(list(taps))
    return f"{list(taps)} (stored as {[tap + 1 for tap in taps]})"


def count(subject: Subject) -> Outcomes:
    taps, geometry = subject.spec.target_layer_ids, subject.geometry
    if taps == () or subject.omits("target_layer_ids"):
        yield warning(
            "taps-missing",
            "The config names no taps. Each engine then picks its own, or fails.",
            _MEASURE,
        )
    elif taps and geometry and len(taps) != geometry.num_taps:
        message = f"The config lists {len(taps)} taps, but fc takes {geometry.num_taps}."
        yield error("tap-count-mismatch", message, _MEASURE)


def bounds(subject: Subject) -> Outcomes:
    taps, depth = subject.spec.target_layer_ids or (), _depth(subject)
    lowest = 0 if subject.layout == "z-lab" else -1  # a stored 0 is the embedding's output
    if outside := tuple(tap for tap in taps if tap < lowest or (depth and tap >= depth)):
        layers = f"layers 0 to {depth - 1}" if depth else "layers"
        message = f"Taps {_named(subject, outside)} are outside the target's {layers}."
        yield Finding("tap-out-of-range", error_if(subject.target), message, _MEASURE)
    elif depth and depth - 1 in taps and not subject.is_as_published("target_layer_ids"):
        yield warning(
            "tap-last-layer",
            f"Tap {depth - 1} is the target's last layer. transformers returns that one after the "
            "final norm, and speculators' converter drops it.",
            "Measure with `dflash-forge probe` in the engine that you serve with.",
        )


def order(subject: Subject) -> Outcomes:
    taps = subject.spec.target_layer_ids or ()
    if len(set(taps)) < len(taps):
        message = f"Taps {_named(subject, taps)} name a layer more than once."
        yield warning("taps-duplicate", message, _MEASURE)
    if list(taps) != sorted(taps):
        yield warning(
            "taps-unsorted",
            f"Taps {_named(subject, taps)} are not in ascending order. z-lab's loader feeds fc in "
            "the listed order; vLLM and SGLang feed it in layer order.",
            "Sort them, unless the drafter was trained in this order.",
        )


def pattern(subject: Subject) -> Outcomes:
    """Taps that pass every hard check but look like a known slip."""
    taps, depth = subject.spec.target_layer_ids, _depth(subject)
    if not taps or list(taps) != sorted(set(taps)) or subject.is_as_published("target_layer_ids"):
        return
    if subject.geometry and subject.geometry.num_taps != len(taps):
        return
    known = {f"those of {r.name}": r.values["target_layer_ids"] for r in subject.references}
    if depth and not known:
        known[f"z-lab's even spacing over {depth} layers"] = even_taps(depth, len(taps))
    if taps in known.values():
        return
    for name, expected in known.items():
        shifts = {tap - other for tap, other in zip(taps, expected, strict=False)}
        if shifts in ({1}, {-1}) and len(taps) > 1:
            yield warning(
                "taps-shifted",
                f"Taps {_named(subject, taps)} are each one {'above' if 1 in shifts else 'below'} "
                f"{name}. target_layer_ids are zero-based layers; speculators and GGUF store "
                "each plus one.",
                f"Use {_named(subject, expected)}, unless the drafter was trained this way.",
            )
            return
    spaced_for = taps[-1] + 3
    if depth and len(taps) > 2 and spaced_for < depth and taps == even_taps(spaced_for, len(taps)):
        yield warning(
            "taps-other-depth",
            f"Taps {_named(subject, taps)} are the even spacing for a target of {spaced_for} "
            f"layers; this one has {depth}.",
            _MEASURE,
        )
    elif subject.references:
        name, expected = next(iter(known.items()))
        yield warning(
            "differs-from-published",
            f"Taps are {list(taps)}, but {name}, which has the same shape, are {list(expected)}.",
            "Use those if these are its weights; `dflash-forge recover` can tell.",
        )


RULES = (count, bounds, order, pattern)

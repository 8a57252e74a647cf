"""Differences between two drafters' fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dflash_forge.commands.diff.described import Described
from dflash_forge.commands.diff.difference import Difference, Impact
from dflash_forge.config.compare import same
from dflash_forge.config.fields import FIXES_SHAPES
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.core.redaction import without_secrets
from dflash_forge.drafters.registry import FIELDS, TABLE
from dflash_forge.engines.registry import parse_engine
from dflash_forge.rules.other_keys import KEY_USES

RATINGS: dict[str, tuple[Impact, str]] = {
    "variant": ("breaks", "another architecture, with other tensors"),
    "num_taps": ("breaks", FIXES_SHAPES),
    **{name: (field.rating, field.why) for name, field in FIELDS.items()},
    "mrope_section": ("breaks", "vLLM refuses sections that do not add up to half a head"),
}
_REQUIRED = ("target_layer_ids", "mask_token_id", "num_target_layers", *TABLE.variant_fields)
_ALWAYS_SET = ("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "layer_types")
_LEFT_OUT = "it is left out, and the default that engines use does not fit the weights"
NOT_RATED = "no rule here reads this key; not rated"
_SPELLINGS = {
    "use_sliding_window": "without it the window is cleared and sliding layers fail",
    "architectures": "engines pick the drafter's class by this name",
    "model_type": "engines pick the config class by this name",
}


def compare_fields(a: Described, b: Described) -> list[Difference]:
    """Only what both sides know is compared."""
    differences = []
    both_list_taps = all("target_layer_ids" in side.values for side in (a, b))
    for name in RATINGS:
        if name not in a.values or name not in b.values or (name == "num_taps" and both_list_taps):
            continue
        if not same(a.values[name], b.values[name]):
            impact, reason = _rate(name, a, b)
            for label, side in (("A", a), ("B", b)):
                if name in side.defaulted:
                    reason += f"; {label}'s value is a silent default"
            differences.append(Difference(name, a.values[name], b.values[name], impact, reason))
    return [
        *differences,
        *_compare_spellings(a, b),
        *_compare_rivals(a, b),
        *_compare_other_keys(a, b),
    ]


def not_compared(a: Described, b: Described) -> list[str]:
    """Fields that matter and that a side does not know, but for features that seem to be off."""
    return [
        name
        for name, (impact, _) in RATINGS.items()
        if impact != "none"
        and not (name in a.values and name in b.values)
        and (name in _ALWAYS_SET or (a.values | b.values).get(name) not in (None, False, 1))
    ]


def _rate(name: str, a: Described, b: Described) -> tuple[Impact, str]:
    for label, side in (("A", a), ("B", b)):
        if fault := _unloadable(name, side.values):
            return "breaks", f"in {label}, {fault}"
    if name == "target_layer_ids" and a.values["num_taps"] != b.values["num_taps"]:
        return "breaks", "the number of taps fixes the shape of fc"
    return RATINGS[name]


def _unloadable(name: str, values: dict[str, Any]) -> str | None:
    """Why a value that would only change acceptance cannot be loaded at all."""
    value = values[name]
    if value in (None, []) and name in _REQUIRED:
        return "it is missing, which stops some engines"
    if name == "target_layer_ids":
        depth = values.get("num_target_layers")
        if depth and max(value) >= depth:
            return "a tap lies past the target's last layer"
    if name == "mask_token_id" and not 0 <= value < (values.get("vocab_size") or value + 1):
        return "it lies outside the vocabulary"
    if name == "layer_types" and value is not None:
        if set(value) - {FULL, SLIDING}:
            return "it holds a type that drafters do not have"
        if len(value) != (values.get("num_hidden_layers") or len(value)):
            return "it does not have one entry for each layer"
    if name == "sliding_window" and value is None and SLIDING in (values.get("layer_types") or ()):
        return "sliding layers have no window"
    return None


def _compare_spellings(a: Described, b: Described) -> Iterator[Difference]:
    for key, (_, working) in (a.misspelt | b.misspelt).items():
        first, second = (side.misspelt.get(key, (working,))[0] for side in (a, b))
        if first != second and not (_is_bare_weights(a) or _is_bare_weights(b)):
            yield Difference(key, first, second, "breaks", _SPELLINGS.get(key, _LEFT_OUT))


def _compare_rivals(a: Described, b: Described) -> Iterator[Difference]:
    for path in a.rivals | b.rivals:
        first, second = a.rivals.get(path), b.rivals.get(path)
        if not same(first, second) and not (_is_bare_weights(a) or _is_bare_weights(b)):
            reason = "it contradicts the field's other place, and some engines take this one"
            # A name of its own, so that it is not taken for the field that the config means.
            name = f"{path} (top level)" if path in FIELDS else path
            yield Difference(name, first, second, "acceptance", reason)


def faults_of(side: Described) -> set[str]:
    """The fields and keys that are wrong whatever the side is compared with."""
    unloadable = (name for name in side.values if _unloadable(name, side.values))
    rivals = (name for path in side.rivals for name in (path, f"{path} (top level)"))
    return {*unloadable, *side.misspelt, *rivals}


def _is_bare_weights(side: Described) -> bool:
    return "target_layer_ids" not in side.values


def _compare_other_keys(a: Described, b: Described) -> Iterator[Difference]:
    if a.other_keys is None or b.other_keys is None:
        return
    for key in a.other_keys | b.other_keys:
        first, second = a.other_keys.get(key), b.other_keys.get(key)
        if same(first, second):
            continue
        if use := KEY_USES.get(key):
            reason = f"{parse_engine(use.engine).engine.title} {use.does}"
            yield Difference(key, first, second, "breaks" if use.reshapes else "acceptance", reason)
        else:
            first, second = without_secrets({key: [first, second]})[key]
            yield Difference(key, first, second, "none", NOT_RATED)

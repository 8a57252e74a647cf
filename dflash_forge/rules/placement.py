"""Rules on values that have more than one place, where engines do not all look in the same."""

from __future__ import annotations

from dflash_forge.config.field import NESTED
from dflash_forge.core.findings import warning
from dflash_forge.drafters.registry import FIELDS
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes

_SAME_VALUE = "the same value, where every engine looks"

# Field: the place that all engines read, and who reads no other.
_PORTABLE_PLACES = {
    "mask_token_id": (f"{NESTED}.mask_token_id", "llama.cpp and speculators"),
    "target_layer_ids": (f"{NESTED}.target_layer_ids", "speculators and SpecForge"),
    "num_target_layers": ("num_target_layers", "z-lab's loader and SpecForge"),
}


def block_size(inputs: CheckInputs) -> Outcomes:
    top, nested = inputs.get("block_size"), inputs.get(f"{NESTED}.block_size")
    if inputs.omits("block_size"):
        yield warning(
            "block-size-missing",
            "block_size is missing, so it silently becomes 16, or 8 in speculators.",
            "Set block_size to the value from training.",
        )
    elif top and nested and top != nested:
        yield warning(
            "block-size-conflict",
            f"block_size is {top} but {NESTED}.block_size is {nested}. z-lab's loader, SGLang and "
            f"llama.cpp take {nested}; speculators and SpecForge take {top}.",
            "Give both the value from training.",
        )
    elif nested and not top:
        yield warning(
            "block-size-one-place",
            f"block_size is only in {NESTED}. SpecForge and mlx-vlm look at the top level only.",
            f"Also set block_size to {nested} at the top level.",
        )
        yield Edit("block_size", nested, _SAME_VALUE)


def misplaced(inputs: CheckInputs) -> Outcomes:
    if inputs.layout != "z-lab":
        return
    for name, (place, readers) in _PORTABLE_PLACES.items():
        found = [path for path in FIELDS[name].read if inputs.get(path) is not None]
        if found and place not in found:
            yield warning(
                "config-key-misplaced",
                f"{found[0]} is set, but {readers} read only {place}.",
                f"Also set {place}.",
            )
            yield Edit(place, inputs.get(found[0]), _SAME_VALUE)


def conflicts(inputs: CheckInputs) -> Outcomes:
    for name, key in FIELDS.items():
        if name in ("block_size", "rope_theta", "dtype"):  # the first two have their own rules
            continue
        given = {path: value for path in key.read if (value := inputs.get(path)) is not None}
        if name == "target_layer_ids" and (ids := inputs.get("eagle_aux_hidden_state_layer_ids")):
            given["eagle_aux_hidden_state_layer_ids, less one,"] = [layer - 1 for layer in ids]
        values = list(given.values())
        if any(value != values[0] for value in values):
            said = " but ".join(f"{path} is {value}" for path, value in given.items())
            yield warning(
                "config-conflict",
                f"{said}; engines do not all take the same one.",
                "Give both places the value from training.",
            )


RULES = (block_size, misplaced, conflicts)

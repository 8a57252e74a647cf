"""What is known of a drafter, by flat field name, from a config, a record or a header."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.compare import comparable, same
from dflash_forge.core.typed_json import jsonable
from dflash_forge.drafters.references.records import Reference
from dflash_forge.drafters.registry import FIELDS, TABLE, variant_named
from dflash_forge.rules.attention import window_is_switched_off
from dflash_forge.rules.identity import has_foreign_architectures, has_foreign_model_type
from dflash_forge.rules.inputs import CheckInputs
from dflash_forge.rules.other_keys import meaningful_keys

# Nothing depends on these, so one side's silence is no difference.
_INFORMATIVE = [name for name in TABLE.fixed_by("saving") if FIELDS[name].rating == "none"]
# What a layout has no key for.
_NOT_HELD = {
    "speculators": ("num_target_layers",),
    "gguf": (
        *("num_target_layers", "attention_bias", "attention_sink_bias", "has_own_lm_head"),
        *("draft_vocab_size", "quantization_config", "rope_is_neox_style"),
        *(name for name in TABLE.variant_fields if not FIELDS[name].gguf),
    ),
}
_VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Described:
    """A name that is missing from `values` is unknown; `None` is known to be unset."""

    values: dict[str, Any]
    defaulted: frozenset[str] = frozenset()  # filled in silently, as an engine would
    other_keys: dict[str, Any] | None = None  # keys that no field explains, if all were seen
    # Spellings that stop an engine, by key: what is written, and what would work.
    misspelt: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    rivals: dict[str, Any] = field(default_factory=dict)  # by path; some engine prefers each


def describe_config(inputs: CheckInputs) -> Described:
    values, filled = comparable(inputs.resolved), set(inputs.resolved.defaulted)
    if (theta := inputs.loaded.value("rope_theta")) not in (None, values["rope_theta"]):
        values["rope_theta"] = theta  # rope_scaling has replaced the group that held it
        filled.add("rope_theta")
    for name in (*_INFORMATIVE, *_NOT_HELD.get(inputs.layout, ())):
        if values[name] in (None, FIELDS[name].off):
            del values[name]
    if values["target_layer_ids"]:
        values["num_taps"] = len(values["target_layer_ids"])
    return Described(
        values,
        frozenset(filled),
        meaningful_keys(inputs.spec),
        _misspelt(inputs),
        _rival_values(inputs),
    )


def describe_reference(reference: Reference) -> Described:
    """A record of a whole config knows that the features it does not mention are off."""
    seen = {*reference.values, "variant"}
    if reference.whole:
        seen |= {name for name, each in FIELDS.items() if each.switch or each.optional}
        seen |= {"mrope_section", *TABLE.variant_fields}
    values = {name: value for name, value in comparable(reference.spec).items() if name in seen}
    values = {k: v for k, v in values.items() if v is not None or k not in _INFORMATIVE}
    if values.get("target_layer_ids"):
        values["num_taps"] = len(values["target_layer_ids"])
    return Described(values)


def describe_weights(anatomy: Anatomy) -> Described:
    values: dict[str, Any] = {"variant": variant_named(anatomy.variant).family}
    if anatomy.geometry:
        shown = anatomy.config_values.items()
        own = (FIELDS[name] for name in TABLE.variant_fields)
        values |= {each.name: each.off for each in own if each.fixed_by == "shape"}
        values |= {
            name: FIELDS[name].off if v is None else v
            for name, v in shown
            if FIELDS[name].fixed_by != "saving"
        }
        values["num_taps"] = anatomy.geometry.num_taps
    return Described(values)


def _rival_values(inputs: CheckInputs) -> dict[str, Any]:
    """Second places for a field that hold another value than the one that the config means."""
    places = {
        path: name for name, each in FIELDS.items() for path in each.read if each.rating != "none"
    }
    meant = {path: jsonable(inputs.spec.get(name)) for path, name in places.items()}
    meant[_VLLM_TAPS] = [tap + 1 for tap in inputs.spec.target_layer_ids or ()]
    return {
        path: value
        for path in meant
        if (value := inputs.get(path)) is not None
        and meant[path] is not None
        and not isinstance(value, dict)
        and not same(value, meant[path])
    }


def _misspelt(inputs: CheckInputs) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    if window_is_switched_off(inputs):
        found["use_sliding_window"] = (False, True)
    for name, origin in inputs.resolved.origins.items():
        value = inputs.resolved.get(name)
        if origin == "shape" and inputs.loaded.value(name) not in (None, value):
            found[name] = (None, value)
    if usual := variant_named(inputs.spec.variant).architecture:
        if has_foreign_architectures(inputs):
            found["architectures"] = (inputs.get("architectures"), [usual])
        if has_foreign_model_type(inputs):
            found["model_type"] = (inputs.get("model_type"), "qwen3")
    return found

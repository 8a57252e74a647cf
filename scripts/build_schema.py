"""Derive schemas/drafter-config.schema.json from the records in reference_configs/.

The records decide which fields are required, of every drafter and of each variant, and which values
a field that names something may take. The table of fields says where each field may stand.

    python -m scripts.build_schema
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dflash_forge.config.dialects import SCHEMA_NAME
from dflash_forge.config.fields import NESTED
from dflash_forge.config.model import SLIDING
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.core import jsontext
from dflash_forge.core.files import data_folder
from dflash_forge.drafters.reference import Reference, all_references
from dflash_forge.drafters.registry import FIELDS, VARIANTS
from dflash_forge.drafters.variant import Variant

Schema = dict[str, Any]

# Every record states these, but an engine's default for them is right or harmless.
HARMLESS_TO_OMIT = {"attention_bias", "dtype", "hidden_act", "max_position_embeddings"}
HARMLESS_TO_OMIT |= {"bos_token_id", "eos_token_id", "pad_token_id"}
# A record has this even where its config only implied it, through `use_swa`.
MAY_BE_IMPLIED = {"layer_types"}

NOTE = {
    "description": "Written by dflash-forge; engines ignore it.",
    "type": "object",
    "required": ["version"],
    "properties": {"version": {"type": "integer"}},
}


def build_schema(references: Sequence[Reference]) -> Schema:
    whole = [r for r in references if r.whole and r.layout == "z-lab" and r.variant != "eagle3"]
    always = _always_stated(whole)
    parts = [each.architecture_part for each in VARIANTS if each.is_dflash]
    properties: Schema = {
        "architectures": {
            "type": "array",
            "minItems": 1,
            "items": {"type": "string", "pattern": "|".join(filter(None, parts))},
        },
        "model_type": {"type": "string"},
        "use_sliding_window": {"type": "boolean"},
        NOTE_KEY: NOTE,
    }
    for name, key in FIELDS.items():
        for place in key.read:
            section, _, last = place.rpartition(".")
            home = properties
            if section:
                nested = {"type": ["object", "null"], "properties": {}}
                home = properties.setdefault(section, nested)["properties"]
            home[last] = _field(name, whole, nullable=name not in always or len(key.read) > 1)
    for place in (place for each in VARIANTS for place in each.anchor_keys if "." in place):
        flag = _field("sample_from_anchor", whole, nullable=True)
        properties[NESTED]["properties"][place.rpartition(".")[2]] = flag
    at_top = [name for name in always if FIELDS[name].read == (name,)]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "DFlash drafter config.json, in the z-lab layout",
        "description": f"Derived from {len(whole)} whole configs by scripts/build_schema.py.",
        "type": "object",
        "required": ["architectures", "model_type", *at_top],
        "properties": properties,
        "allOf": [
            *(_somewhere(name) for name in always if name not in at_top),
            *(_variant_rule(each, whole) for each in VARIANTS if each.fields),
            _when("layer_types", SLIDING, ["sliding_window"]),
        ],
    }


def _variant_rule(variant: Variant, references: Sequence[Reference]) -> Schema:
    """The variant's own fields that all of its records state, and that have no silent meaning."""
    stated = _always_stated([r for r in references if r.variant == variant.name])
    needed = [f.name for f in variant.fields if f.name in stated and not (f.switch or f.optional)]
    if variant.architecture_part and variant.architecture_part in str(variant.architecture):
        return _when("architectures", str(variant.architecture), needed)
    # It has DFlash's class name. fastjsonschema's quick mode cannot compile "const".
    named = {"projector_type": {"enum": [variant.projector_type]}}
    nested = {"type": "object", "required": [*named], "properties": named}
    return {
        "if": {"required": [NESTED], "properties": {NESTED: nested}},
        "then": {"allOf": [_somewhere(name) for name in needed]},
    }


def _always_stated(references: Sequence[Reference]) -> list[str]:
    return [
        name
        for name in FIELDS
        if name not in HARMLESS_TO_OMIT | MAY_BE_IMPLIED
        and all(r.values.get(name) is not None for r in references)
    ]


def _field(name: str, references: Sequence[Reference], nullable: bool) -> Schema:
    schema = dict(FIELDS[name].kind.schema)
    if name == "layer_types":
        seen = {item for reference in references for item in reference.values.get(name) or ()}
        schema["items"] = {"enum": sorted(seen)}
    if name == "block_size":
        schema["minimum"] = 2  # the anchor and one draft
    if name in ("bos_token_id", "pad_token_id"):
        del schema["minimum"]  # some configs use -1 for "none"
    if nullable:
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = [*types, "null"]
    return schema


def _somewhere(name: str) -> Schema:
    def stated(place: str) -> Schema:
        first, _, rest = place.partition(".")
        inner = {"type": "object", **stated(rest)} if rest else {"not": {"type": "null"}}
        return {"required": [first], "properties": {first: inner}}

    places = FIELDS[name].read
    return {
        "description": f"{' or '.join(places)} is required",
        "anyOf": [stated(place) for place in places],
    }


def _when(key: str, item: str, required: Sequence[str]) -> Schema:
    holds = {"type": "array", "contains": {"enum": [item]}}
    return {
        "if": {"required": [key], "properties": {key: holds}},
        "then": {"allOf": [_somewhere(name) for name in required]},
    }


if __name__ == "__main__":
    text = jsontext.dump_json(build_schema(all_references()))
    (data_folder("schemas") / SCHEMA_NAME).write_text(text)

"""The two layouts of a drafter's config.json, read and written.

SpecForge, ModelOpt and the vendors' variants share z-lab's. The speculators library has its own,
which numbers each tap one higher.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from typing import Any, Literal

from dflash_forge.config.fields import NESTED, VariantKeys
from dflash_forge.config.kinds import FLAG, IDS, OBJECT, TEXT
from dflash_forge.config.model import SLIDING, FieldTable, StatedConfig
from dflash_forge.config.provenance import UNNAMED_TARGET, read_note
from dflash_forge.config.rope import ROPE_KEYS, read_rope
from dflash_forge.core import limits
from dflash_forge.core.files import data_folder
from dflash_forge.core.typed_json import jsonable

Dialect = Literal["z-lab", "speculators"]

SCHEMA_NAME = "drafter-config.schema.json"

# Keys of the speculators layout.
LAYERS = "transformer_layer_config"
TAPS = "aux_hidden_state_layer_ids"
NON_CAUSAL = "sliding_window_non_causal"
_SPECULATORS_ONLY = ("speculators_config", "speculators_version", LAYERS)

_VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"


def dialect_of(config: dict[str, Any]) -> Dialect:
    marks = ("speculators_model_type", LAYERS, TAPS)
    return "speculators" if any(key in config for key in marks) else "z-lab"


def read_stated(config: dict[str, Any], origin: str, table: FieldTable) -> StatedConfig:
    read = _read_speculators if dialect_of(config) == "speculators" else _read_zlab
    return read(config, origin, table)


def recorded_target(config: dict[str, Any], origin: str) -> str | None:
    """The target that a config names, if it names one."""
    return read_note(config, origin).target or verifier_name(config)


def verifier_name(config: dict[str, Any]) -> str | None:
    match config:
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}}:
            return None if name in ("", UNNAMED_TARGET) else name
    return None


def schema_problem(config: dict[str, Any]) -> str | None:
    """The first violation of the JSON Schema for z-lab's layout, if there is one."""
    from fastjsonschema import JsonSchemaValueException

    try:
        with suppress(JsonSchemaValueException):
            _schema_check(detailed=False)(config)  # twice as quick to compile
            return None
        _schema_check(detailed=True)(config)
    except JsonSchemaValueException as failure:
        # Of a failed choice of places, only the description says which field is meant.
        if failure.rule == "anyOf":
            return str(failure.definition["description"])
        return str(failure.message).removeprefix("data.")
    return None


@cache
def _schema_check(*, detailed: bool) -> Any:
    import fastjsonschema

    schema = json.loads((data_folder("schemas") / SCHEMA_NAME).read_bytes())
    return fastjsonschema.compile(
        schema, use_default=False, use_formats=False, detailed_exceptions=detailed
    )


def _read_zlab(config: dict[str, Any], origin: str, table: FieldTable) -> StatedConfig:
    """What the file means to say. What each engine makes of it is the business of `engines`."""
    rope = read_rope(config, origin)
    rest = deepcopy({key: value for key, value in config.items() if key not in ROPE_KEYS})
    nested = OBJECT.read(rest.pop(NESTED, None) or {}, NESTED, origin)

    def take(place: str) -> Any:
        section, _, key = place.rpartition(".")
        return (nested if section == NESTED else rest).pop(key, None)

    values: dict[str, Any] = {}
    for name, key in table.fields.items():
        given = [(place, value) for place in key.read if (value := take(place)) is not None]
        if given and name not in ROPE_KEYS:
            values[name] = key.kind.read(given[0][1], given[0][0], origin)
    values.update(
        rope_theta=rope.theta,
        rope_scaling=rope.scaling,
        partial_rotary_factor=rope.partial_rotary_factor,
    )
    if (shifted := take(_VLLM_TAPS)) is not None and "target_layer_ids" not in values:
        values["target_layer_ids"] = tuple(i - 1 for i in IDS.read(shifted, _VLLM_TAPS, origin))
    if values.get("num_target_layers") == 0:  # some trainers leave it at that
        del values["num_target_layers"]
    if values.get("draft_vocab_size") == values.get("vocab_size"):
        values["draft_vocab_size"] = None
    _settle_window(
        values,
        all_slide=FLAG.read(take(f"{NESTED}.use_swa") or False, "use_swa", origin),
        switched_on=FLAG.read(take("use_sliding_window") or False, "use_sliding_window", origin),
    )

    variant = _variant(config, values, nested, table)
    keys = table.keys_of(variant)
    if keys.is_bidirectional:
        values.setdefault("is_causal", False)
    for place in keys.anchor_keys:  # a name of the variant's own wins over the common one
        if (flag := take(place)) is not None:
            values["sample_from_anchor"] = FLAG.read(flag, place, origin)
    if (alias := keys.other_anchor_key) and (flag := take(alias)) is not None:
        values.setdefault("sample_from_anchor", FLAG.read(flag, alias, origin))
    if variant and keys.architecture and not keys.is_vendors(config):  # the writer spells these
        take("architectures"), take("model_type")
    if (
        keys.architecture
        and keys.projector_type
        and keys.projector_type == nested.get("projector_type")
    ):
        del nested["projector_type"]
    extras = {**rest, NESTED: nested, "rope_parameters": rope.other}
    for section in (NESTED, "rope_parameters"):
        if not extras[section]:
            del extras[section]
    return table.stated(variant, **values, extras=extras)


def write_zlab(stated: StatedConfig) -> dict[str, Any]:
    """The portable form: each value stands in every place where some engine looks for it."""
    keys = stated.variant_keys
    extras = {k: v for k, v in deepcopy(stated.extras).items() if k not in _SPECULATORS_ONLY}
    config: dict[str, Any] = {
        "architectures": [keys.architecture or stated.table.keys_of(None).architecture],
        "model_type": "qwen3",
    }
    nested = extras.pop(NESTED, {})
    places = {name: (key.written, stated.get(name)) for name, key in stated.table.fields.items()}
    if keys.anchor_keys:
        anchor = stated.sample_from_anchor
        if anchor is None and "sample_from_anchor" not in (keys.defaults or {}):
            anchor = False  # SGLang refuses silence where the trainer takes it for that
        places["sample_from_anchor"] = keys.anchor_keys, anchor
    if keys.architecture and keys.projector_type:
        nested.setdefault("projector_type", keys.projector_type)
    for paths, value in places.values():
        for place in paths if value is not None else ():
            (nested if "." in place else config)[place.rpartition(".")[2]] = jsonable(value)
    numbers = {name: stated.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope = {
        **(stated.rope_scaling or {}),
        **{name: value for name, value in numbers.items() if value is not None},
        **extras.pop("rope_parameters", {}),
    }
    if rope:
        config["rope_parameters"] = {"rope_type": "default", **rope}
    if stated.is_causal is not None and keys.nests_causal:
        nested["causal"] = stated.is_causal
    config.setdefault("sliding_window", None)
    config["use_sliding_window"] = stated.slides or stated.sliding_window is not None
    return {**config, NESTED: nested, **extras}


def _settle_window(values: dict[str, Any], *, all_slide: bool, switched_on: bool) -> None:
    """Spell out `use_swa`, and drop a window that no layer uses."""
    layer_types = values.get("layer_types")
    if SLIDING in (layer_types or ()):
        return
    depth = values.get("num_hidden_layers", len(layer_types or ()))
    if all_slide and 0 < depth <= limits.DRAFTER_LAYERS:
        values["layer_types"] = (SLIDING,) * depth
        values.setdefault("is_causal", False)  # engines make only listed sliding layers causal
    elif layer_types or not (switched_on or all_slide):
        values["sliding_window"] = None


def _variant(
    config: dict[str, Any], values: dict[str, Any], nested: dict[str, Any], table: FieldTable
) -> str | None:
    projector, classes = nested.get("projector_type"), str(config.get("architectures")).lower()
    fitting = [each for each in table.variants if projector and each.projector_type == projector]
    fitting += [
        each
        for each in table.variants
        if each.architecture_part and each.architecture_part.lower() in classes
    ]
    marked = [each for each in table.variants if values.get(each.marked_by or "")]
    if not fitting and (NESTED in config or "target_layer_ids" in values):
        fitting = [*(each for each in marked if each.fields), table.keys_of(None)]
    if not fitting:
        return None
    return next((each for each in marked if each.base == fitting[0].name), fitting[0]).name


def _read_speculators(config: dict[str, Any], origin: str, table: FieldTable) -> StatedConfig:
    top = deepcopy(config)
    layers = OBJECT.read(top.pop(LAYERS, None) or {}, LAYERS, origin)
    variant = TEXT.read(
        top.pop("speculators_model_type", None) or "dflash", "speculators_model_type", origin
    )
    taps, non_causal = top.pop(TAPS, None), top.pop(NON_CAUSAL, None)
    keys = table.keys_of(variant)
    if top.get("auto_map") in [_auto_map(each) for each in table.variants if _auto_map(each)]:
        del top["auto_map"]
    known = {key: layers.pop(key) for key in (*_layer_keys(table), *table.fields) if key in layers}
    stated = _read_zlab(
        {**known, **top, "architectures": [table.keys_of(None).architecture]}, origin, table
    )

    if non_causal is None:
        non_causal = keys.speculators_non_causal
    # Full layers are bidirectional either way, so the key matters only where a layer slides.
    bidirectional = FLAG.read(non_causal, NON_CAUSAL, origin) and (
        stated.slides or keys.speculators_non_causal
    )
    extras = {**stated.extras, **({LAYERS: layers} if layers else {})}
    named = {"architectures": top["architectures"]} if "architectures" in top else {}
    if not keys.architecture or keys.is_vendors(named):
        extras |= named
    return stated.replace(
        variant=variant,
        target_layer_ids=(
            stated.target_layer_ids
            if taps is None
            else tuple(tap - 1 for tap in IDS.read(taps, TAPS, origin))
        ),
        is_causal=False if bidirectional else stated.is_causal,
        extras=extras,
    )


def write_speculators(
    stated: StatedConfig, target_name: str, target_architectures: Sequence[str] = ()
) -> dict[str, Any]:
    """This layout cannot make a full-attention layer causal; the caller checks for that."""
    top = write_zlab(stated.replace(target_layer_ids=None, is_causal=None))
    nested = top.pop(NESTED)
    top.update({key: nested.pop(key) for key in stated.table.fields if key in nested})
    layers = {key: top.pop(key) for key in _layer_keys(stated.table) if key in top}
    keys = stated.variant_keys
    drafts = stated.block_size and stated.drafts_per_step
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": drafts,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    if keys.speculators_architecture and "architectures" not in stated.extras:
        top["architectures"] = [keys.speculators_architecture]
        del nested["projector_type"]
    if auto_map := _auto_map(keys):
        top["auto_map"] = auto_map
    if "speculators_version" in stated.extras:
        top["speculators_version"] = stated.extras["speculators_version"]
    return {
        **top,
        **({NESTED: nested} if nested else {}),
        "speculators_model_type": keys.name,
        "draft_vocab_size": stated.draft_vocab_size or stated.vocab_size,
        TAPS: stated.target_layer_ids and [tap + 1 for tap in stated.target_layer_ids],
        # vLLM reads false as "every layer is causal", so true is written wherever it holds.
        NON_CAUSAL: stated.is_causal is False or not stated.slides,
        LAYERS: {**deepcopy(stated.extras.get(LAYERS, {})), **layers},
        "speculators_config": {
            "algorithm": keys.name,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target_name, "architectures": list(target_architectures)},
        },
    }


def _layer_keys(table: FieldTable) -> list[str]:
    """What lives under LAYERS; every other field is at the top level."""
    names = [name for name, field in table.fields.items() if field.in_layer_config]
    return [*names, "use_sliding_window", "model_type", "rope_parameters"]


def _auto_map(keys: VariantKeys) -> dict[str, str] | None:
    return {"": f"config.{keys.speculators_class}"} if keys.speculators_class else None

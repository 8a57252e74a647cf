"""The values that a trainer saved with the weights: an embedded config, or its arguments."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.dialects import read_spec
from dflash_forge.config.field import NESTED
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.provenance import Sourced
from dflash_forge.config.rope import ROPE_KEYS
from dflash_forge.config.speculators import LAYERS, TAPS
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.infer.overrides import impossibility
from dflash_forge.drafters.registry import FIELDS, TABLE, variant_named
from dflash_forge.targets.facts import TargetFacts

_OTHERS_SECTION = re.compile(r"target|verifier|teacher|base_model|data(set|loader|$)|tokenizer")
_PARTS_OF_A_CONFIG = (NESTED, LAYERS, "rope_parameters", "rope_scaling", "speculators_config")
_CONFIG_KEYS = {
    *(place for field in FIELDS.values() for place in field.read),
    *(*_PARTS_OF_A_CONFIG, TAPS, f"eagle_{TAPS}"),
}
# SpecForge, TorchSpec and ModelOpt put the method's name before a setting's.
_METHOD = re.compile(r"^(dflash2?|dspark|domino)_(?!config$)")
_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size")
# Many training scripts call their sequence length block_size.
_LONGEST_BLOCK = 127


def recorded_fields(
    anatomy: Anatomy, geometry: Geometry, target: TargetFacts
) -> tuple[dict[str, Sourced], list[Finding]]:
    """A value that cannot be right, or that two places disagree on, is reported and not used."""
    claims: dict[str, list[Sourced]] = {}
    objections = []
    own = {field.name for field in variant_named(anatomy.variant).fields}
    wanted = [n for n in TABLE.fixed_by("training") if n in own or n not in TABLE.variant_fields]
    for where, section in _sections(anatomy.settings):
        usual = _with_usual_keys(section, geometry)
        if not usual.keys() & _CONFIG_KEYS:
            continue
        # Training arguments use some of a config's keys in their own way, as in dtype="bf16".
        faults = {k: f for k in usual if k in _CONFIG_KEYS and (f := _fault(k, usual[k], where))}
        objections += [fault for key, fault in faults.items() if key in wanted or key == NESTED]
        try:
            stated = read_spec({k: v for k, v in usual.items() if k not in faults}, where, TABLE)
        except ForgeError as failure:
            objections.append(failure.finding.message)
            continue
        if others := [n for n in _SIZES if stated.get(n) not in (None, getattr(geometry, n))]:
            objections.append(f"{where} describes a model with another {others[0]}.")
            continue
        for name in wanted:
            if (value := stated.get(name)) is None:
                continue
            if problem := _problem(name, value, geometry, target):
                objections.append(f"In {where}, {name} {json.dumps(value)} {problem}.")
            else:
                claims.setdefault(name, []).append(Sourced(value, "trainer", f"saved in {where}"))
    fields = {}
    for name, (first, *rest) in claims.items():
        if rival := next((each for each in rest if each.value != first.value), None):
            both = (f"{json.dumps(each.value)} as {each.reason}" for each in (first, rival))
            objections.append(f"{name} is {', but '.join(both)}.")
        else:
            fields[name] = first
    fix = "That was not used. Give it with `infer-config --set`, or let `recover` measure it."
    return fields, [warning("trainer-setting-unused", each, fix) for each in objections]


def _sections(settings: dict[str, Any], above: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dict that may hold the drafter's values, with a name that starts with its file's."""
    for key, section in settings.items():
        is_skipped = above and (key in _PARTS_OF_A_CONFIG or _OTHERS_SECTION.search(key))
        if isinstance(section, dict) and not is_skipped:
            where = f"{above}[{key}]" if above else key
            # ModelOpt overrides a RoPE base that is given there with the target's.
            unused = ROPE_KEYS if key == "dflash_architecture_config" else ()
            yield where, {name: value for name, value in section.items() if name not in unused}
            yield from _sections(section, where)


def _with_usual_keys(section: dict[str, Any], geometry: Geometry) -> dict[str, Any]:
    named = {_METHOD.sub("", key): value for key, value in section.items() if _METHOD.match(key)}
    if "draft_attention" in named:  # ModelOpt's words; its window holds for every layer
        window = named.get("swa_window_size")
        named["is_causal"] = named["draft_attention"] == "causal"
        named["layer_types"] = [SLIDING if window else FULL] * geometry.num_hidden_layers
        named["sliding_window"] = window
    if section.get("strategy") == "dspark":  # SpecForge trains no other way, whatever the head
        named["sample_from_anchor"] = True
    return section | named


def _fault(key: str, value: Any, where: str) -> str | None:
    try:
        read_spec({key: value}, where, TABLE)
    except ForgeError as failure:
        return failure.finding.message
    return None


def _problem(name: str, value: Any, geometry: Geometry, target: TargetFacts) -> str | None:
    if bound := FIELDS[name].kind.broken_bound(value):
        return f"is not {bound}"
    if name == "block_size" and value > _LONGEST_BLOCK:
        return "is more likely the length of a training sequence"
    return impossibility(name, value, geometry, target)

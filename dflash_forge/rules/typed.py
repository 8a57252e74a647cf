"""Giving every known key its proper type, so that the rules can run on a damaged config."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from dflash_forge.config.bounds import SCALING_PARAMETERS
from dflash_forge.config.field import NESTED
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.config.speculators import LAYERS, NON_CAUSAL, TAPS
from dflash_forge.config.values import (
    COUNT,
    FLAG,
    FRACTION,
    ID,
    IDS,
    NUMBER,
    OBJECT,
    TEXT,
    TEXTS,
    THETA,
    Kind,
)
from dflash_forge.core.findings import Finding, ForgeError, error, listed, warning
from dflash_forge.core.typed_json import jsonable
from dflash_forge.drafters.registry import FIELDS, VARIANTS
from dflash_forge.engines.effective import Config, NoValue, lookup
from dflash_forge.rules.edits import Edit, apply_edits

ROPE_GROUPS = ("rope_parameters", "rope_scaling")

_IN_ROPE_GROUP = {
    "rope_type": TEXT,
    "type": TEXT,
    "rope_theta": THETA,
    "partial_rotary_factor": FRACTION,
    **SCALING_PARAMETERS,
    "mrope_section": IDS,
}
_ZLAB_PLACES: dict[str, Kind] = {
    **dict.fromkeys((NESTED, *ROPE_GROUPS), OBJECT),
    **{place: key.kind for key in FIELDS.values() for place in key.read},
    **{f"{group}.{key}": kind for group in ROPE_GROUPS for key, kind in _IN_ROPE_GROUP.items()},
    **{place: FLAG for variant in VARIANTS for place in variant.anchor_keys},
    "architectures": TEXTS,
    "model_type": TEXT,
    "use_sliding_window": FLAG,
    "max_window_layers": ID,
    "tie_word_embeddings": FLAG,
    "use_cache": FLAG,
    **dict.fromkeys(("attention_dropout", "initializer_range"), replace(NUMBER, bound=None)),
    "add_swa_attention_sink_bias": FLAG,
    "eagle_aux_hidden_state_layer_ids": IDS,
    "dspark_target_layer_ids": IDS,
    f"{NESTED}.use_swa": FLAG,
}
_PLACES = {
    **_ZLAB_PLACES,
    LAYERS: OBJECT,
    **{f"{LAYERS}.{place}": kind for place, kind in _ZLAB_PLACES.items()},
    "speculators_model_type": TEXT,
    TAPS: IDS,
    NON_CAUSAL: FLAG,
    f"{NOTE_KEY}.version": COUNT,
}
_ZERO_MEANS_OFF = ("sliding_window", "swa_window_size", "final_logit_softcapping")
_UNSET = {"num_target_layers": 0}  # as some trainers leave it


@dataclass(frozen=True)
class Typed:
    config: Config  # with the retyped values, and without the unusable ones
    retyped: tuple[Edit, ...]
    dropped: tuple[str, ...]  # dotted paths
    findings: tuple[Finding, ...]


def retype(config: Config, origin: str) -> Typed:
    retyped, removals, findings = [], [], []
    for path, kind in _PLACES.items():
        if (written := lookup(config, path)) is None:
            continue
        try:
            value = jsonable(kind.read(written, path, origin))
        except ForgeError as failure:
            removals.append(Edit(path, NoValue.ABSENT, "unusable"))
            findings.append(failure.finding)
            continue
        if path.rpartition(".")[2] in _ZERO_MEANS_OFF and value <= 0:
            removals.append(Edit(path, None, "off"))
        elif value != _UNSET.get(path) and (bound := kind.broken_bound(value)):
            removals.append(Edit(path, NoValue.ABSENT, "unusable"))
            message = f"In {origin}, {path} is {json.dumps(value)[:80]}; it must be {bound}."
            findings.append(error("config-value-invalid", message, f"Correct {path}."))
        elif _is_miswritten(written, value, kind):
            retyped.append(Edit(path, value, "the same value, as the type that engines expect"))
    if retyped:
        findings.append(_miswritten_finding(config, retyped))
    return Typed(
        apply_edits(config, [*retyped, *removals]),
        tuple(retyped),
        tuple(edit.path for edit in removals if edit.value is NoValue.ABSENT),
        tuple(findings),
    )


def _is_miswritten(written: Any, value: Any, kind: Kind) -> bool:
    """1e7 is a fine theta, but 16.0 is not a count and "16" is neither."""
    if kind.schema["type"] == "number":
        return isinstance(written, str)
    return json.dumps(written) != json.dumps(value)


def _miswritten_finding(config: Config, edits: list[Edit]) -> Finding:
    shown = [f"{edit.path} is {json.dumps(lookup(config, edit.path))[:60]}" for edit in edits]
    right = [json.dumps(edit.value)[:60] for edit in edits]
    return warning(
        "config-value-type",
        f"Values have the wrong JSON type or spelling: {listed(shown)}.",
        f"Write {listed(right)}.",
    )

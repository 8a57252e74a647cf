"""A spec in one spelling, so that two of them can be compared."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dflash_forge.config.model import FIELD_NAMES, SLIDING, DrafterSpec
from dflash_forge.config.provenance import jsonable

# Features that a config need not mention, with the value that switches each off.
NEUTRAL: dict[str, Any] = {
    "attention_bias": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1.0,
    "draft_vocab_size": None,
    "final_logit_softcapping": None,
    "has_own_lm_head": False,
    "hidden_act": "silu",
    "input_embedding_scale": 1.0,
    "mrope_section": None,
    "output_multiplier": 1.0,
    "partial_rotary_factor": 1.0,
    "rope_is_neox_style": True,
    "rope_scaling": None,
    "sample_from_anchor": False,
    "target_hidden_size": None,
}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_REDUNDANT_WITH = {"draft_vocab_size": "vocab_size", "target_hidden_size": "hidden_size"}


def family(variant: str | None) -> str | None:
    """MiMo and Muse Glimmer drafters are DFlash 1 with an extra tensor or other names."""
    return "dflash" if variant in ("mimo", "muse_glimmer") else variant


def meaning(spec: DrafterSpec) -> dict[str, Any]:
    """Every flat field as JSON. Beyond the neutral values, `None` still means "not stated"."""
    values = {name: jsonable(getattr(spec, name)) for name in FIELD_NAMES}
    values["variant"] = family(spec.variant)
    values["mrope_section"] = spec.extras.get("rope_parameters", {}).get("mrope_section")
    if spec.variant == "dspark" and spec.sample_from_anchor is None:
        values["sample_from_anchor"] = True
    layer_types = spec.layer_types or ()
    if layer_types and causal_flags(layer_types, spec.is_causal) == causal_flags(layer_types, None):
        values["is_causal"] = None
    return {name: plain_value(name, value, values) for name, value in values.items()}


def plain_value(name: str, value: Any, others: dict[str, Any]) -> Any:
    """One spelling for the values that mean the same."""
    if value is None or (name in _REDUNDANT_WITH and value == others[_REDUNDANT_WITH[name]]):
        return NEUTRAL.get(name)
    if name == "rope_scaling":
        return {key: item for key, item in value.items() if item != _YARN_DEFAULTS.get(key)}
    if name == "eos_token_id" and isinstance(value, list) and len(value) == 1:
        return value[0]
    return value


def causal_flags(layer_types: Sequence[str], is_causal: bool | None) -> list[bool]:
    return [kind == SLIDING if is_causal is None else is_causal for kind in layer_types]


def same(a: Any, b: Any) -> bool:
    """Equal, up to the rounding of a float that was stored in 32 bits."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    numbers = all(isinstance(value, int | float) and abs(value) < 1e300 for value in (a, b))
    if numbers and (isinstance(a, float) or isinstance(b, float)):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)

"""A config in one spelling, so that two of them can be compared."""

from __future__ import annotations

import math
from typing import Any

from dflash_forge.config.model import ResolvedConfig, StatedConfig
from dflash_forge.core.typed_json import jsonable

_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_REDUNDANT_WITH = {"draft_vocab_size": "vocab_size", "target_hidden_size": "hidden_size"}


def comparable(config: StatedConfig | ResolvedConfig) -> dict[str, Any]:
    """Every field as JSON, with switches that are off spelled out. None is "not stated"."""
    known = {**(config.variant_keys.defaults or {}), **config.values}
    if config.get("layer_types") and not config.overrides_causality:
        known["is_causal"] = None
    values = {name: one_spelling(config, name, known.get(name)) for name in config.table.fields}
    values["mrope_section"] = config.extras.get("rope_parameters", {}).get("mrope_section")
    return {"variant": config.variant and config.variant_keys.family, **values}


def one_spelling(config: StatedConfig | ResolvedConfig, name: str, value: Any) -> Any:
    value, field = jsonable(value), config.table.fields.get(name)
    if value is None or (name in _REDUNDANT_WITH and value == config.get(_REDUNDANT_WITH[name])):
        return field.off if field else None
    if name == "rope_scaling":
        return {key: item for key, item in value.items() if item != _YARN_DEFAULTS.get(key)}
    if name == "eos_token_id" and isinstance(value, list) and len(value) == 1:
        return value[0]
    return value


def same(a: Any, b: Any) -> bool:
    """Equal, up to the rounding of a float that was stored in 32 bits."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    numbers = all(isinstance(value, int | float) and abs(value) < 1e300 for value in (a, b))
    if numbers and (isinstance(a, float) or isinstance(b, float)):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)

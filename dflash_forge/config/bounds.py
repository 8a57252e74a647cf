"""Values of the right type from which no model can be built."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from dflash_forge.config.model import StatedConfig
from dflash_forge.config.values import COUNT, FLAG, NUMBER, Kind, choices

# The parameters that each kind of RoPE scaling must have, from modeling_rope_utils.py.
ROPE_TYPES = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
# vLLM builds these too; transformers does not.
SERVER_ROPE_TYPES = {"ntk": ("factor",), "deepseek_yarn": ("factor",)}
SCALING_PARAMETERS: dict[str, Kind] = {
    **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor", "attention_factor"), NUMBER),
    **dict.fromkeys(("beta_fast", "beta_slow"), NUMBER),
    "original_max_position_embeddings": COUNT,
    "truncate": FLAG,
}
_MAY_BE_ZERO = ("mscale", "mscale_all_dim")
ROPE_PARAMETERS = {"rope_type", *SCALING_PARAMETERS, *_MAY_BE_ZERO, *ROPE_TYPES["longrope"]}


def value_faults(spec: StatedConfig) -> Iterator[tuple[str, str]]:
    """A field's name, and a sentence on what is wrong with it."""
    for name, value in spec.values.items():
        if bound := spec.table.fields[name].kind.broken_bound(value):
            yield name, f"{name} is {json.dumps(value)[:80]}; it must be {bound}"
            return  # the checks below compute with these values
    yield from rope_faults(spec)


def rope_faults(spec: StatedConfig) -> Iterator[tuple[str, str]]:
    factor = spec.partial_rotary_factor or 1
    rotated = spec.head_dim and int(spec.head_dim * factor)
    if factor != 1 and rotated is not None and (rotated % 2 or rotated < 4):
        cause = f"rotates {rotated} of a head's {spec.head_dim} dimensions"
        yield "partial_rotary_factor", f"partial_rotary_factor {cause}, not two or more pairs"
    elif spec.rope_scaling and (fault := scaling_fault(spec.rope_scaling, rotated)):
        yield "rope_scaling", fault


def scaling_fault(scaling: Mapping[str, Any], rotated: int | None = None) -> str | None:
    """`rotated` is the number of dimensions in a head that RoPE turns, if that is known."""
    kind, known = scaling.get("rope_type"), ROPE_TYPES | SERVER_ROPE_TYPES
    if not isinstance(kind, str) or kind not in known:
        return f"rope_type is {json.dumps(kind)[:80]}; it must be {choices(['default', *known])}"
    if missing := [name for name in known[kind] if scaling.get(name) is None]:
        return f"{kind} RoPE scaling has no {' or '.join(missing)}"
    for name, value in scaling.items():
        if value is not None and not _fits(name, value, rotated):
            return f"{name} of the {kind} RoPE scaling cannot be {json.dumps(value)[:80]}"
    return None


def _fits(name: str, value: Any, rotated: int | None) -> bool:
    if name in ROPE_TYPES["longrope"]:  # a factor for each rotated pair
        is_list = isinstance(value, list) and all(map(NUMBER.accepts, value))
        return is_list and rotated in (None, 2 * len(value))
    if name in _MAY_BE_ZERO:
        return value == 0 or NUMBER.accepts(value)
    return name not in SCALING_PARAMETERS or SCALING_PARAMETERS[name].accepts(value)

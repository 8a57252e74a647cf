"""RoPE settings: both spellings that transformers has used, and the values that can work."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dflash_forge.config.fields import CommonFields
from dflash_forge.config.kinds import COUNT, FLAG, NUMBER, OBJECT, Kind, choices

ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling", "partial_rotary_factor")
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


@dataclass(frozen=True)
class Rope:
    theta: float | None = None
    scaling: dict[str, Any] | None = None  # `rope_type` and its parameters
    partial_rotary_factor: float | None = None
    other: dict[str, Any] = field(default_factory=dict)  # such as `mrope_section`


def read_rope(config: dict[str, Any], origin: str) -> Rope:
    """Where the settings differ by layer type, those of the full-attention layers."""
    settings = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        if config.get(key) is not None:
            section = OBJECT.read(config[key], key, origin)
            by_type = [value for value in section.values() if isinstance(value, dict)]
            if by_type:
                full = section.get("full_attention")
                section = full if isinstance(full, dict) else by_type[0]
            if "type" in section:
                section = {"rope_type": section["type"], **section}
            settings.update({name: value for name, value in section.items() if value is not None})

    def take_number(key: str) -> Any:
        value = settings.pop(key)
        return None if value is None else NUMBER.read(value, key, origin)

    theta, partial = take_number("rope_theta"), take_number("partial_rotary_factor")
    settings.pop("type", None)
    rope_type = settings.pop("rope_type", "default")
    other = {key: settings.pop(key) for key in list(settings) if key.startswith("mrope_")}
    if rope_type in ("default", "mrope"):
        return Rope(theta, None, partial, {**other, **settings})
    for key, value in settings.items():
        if isinstance(value, str) and key in SCALING_PARAMETERS:
            settings[key] = SCALING_PARAMETERS[key].read(value, key, origin)
    return Rope(theta, {"rope_type": rope_type, **settings}, partial, other)


def rope_faults(config: CommonFields) -> Iterator[tuple[str, str]]:
    factor = config.partial_rotary_factor or 1
    rotated = config.head_dim and int(config.head_dim * factor)
    if factor != 1 and rotated is not None and (rotated % 2 or rotated < 4):
        cause = f"rotates {rotated} of a head's {config.head_dim} dimensions"
        yield "partial_rotary_factor", f"partial_rotary_factor {cause}, not two or more pairs"
    elif config.rope_scaling and (fault := scaling_fault(config.rope_scaling, rotated)):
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

"""RoPE settings in either of the two spellings that transformers has used."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dflash_forge.config.bounds import SCALING_PARAMETERS
from dflash_forge.config.values import NUMBER, OBJECT

ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling", "partial_rotary_factor")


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


def rope_parameters(rope: Rope) -> dict[str, Any]:
    """The current spelling: everything in one object."""
    numbers = {"rope_theta": rope.theta, "partial_rotary_factor": rope.partial_rotary_factor}
    return {
        "rope_type": "default",
        **(rope.scaling or {}),
        **{key: value for key, value in numbers.items() if value is not None},
        **rope.other,
    }

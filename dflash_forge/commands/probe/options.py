"""Checking probe's options before anything is sent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.client.measure import ProbeSettings
from dflash_forge.engines.registry import SERVERS, parse_engine

_DAY = 86_400
_RANGES = {
    "timeout": (0.001, _DAY),
    "watch": (0.001, 7 * _DAY),
    "max_new_tokens": (3, 2**31),  # fewer leave no room for a draft
    "temperature": (0, 100),
    "top_p": (0.000001, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "seed": (0, 2**31 - 1),
}


def check_options(settings: Mapping[str, Any], **others: Any) -> None:
    given = {name: value for name, value in {**settings, **others}.items() if value is not None}
    for name, (low, high) in _RANGES.items():
        if name in given and not low <= given[name] <= high:
            message = f"{_flag(name)} {given[name]} is out of range."
            raise ForgeError("option-invalid", message, f"Give a number from {low:g} to {high}.")
    about_prompts = [_flag(name) for name in given if name not in ("watch", "timeout")]
    if "watch" in given and about_prompts:
        message = f"--watch sends no prompt, so {', '.join(about_prompts)} cannot go with it."
        raise ForgeError("option-invalid", message, "Leave out one or the other.")


def server_name(engine: str | None) -> str | None:
    name = None if engine is None else parse_engine(engine).engine.name
    if name is not None and name not in SERVERS:
        raise ForgeError("engine-unknown", f"{name} has no server.", f"Use {', '.join(SERVERS)}.")
    return name


def same_decoding(first: ProbeSettings, second: ProbeSettings) -> bool:
    return (first.thinking, first.sampling) == (second.thinking, second.sampling)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

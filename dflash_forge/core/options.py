"""A public function's keyword arguments, which are also its command's flags."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, TypeVar

from dflash_forge.core.findings import ForgeError

T = TypeVar("T")


def called_with(function: Callable[..., T], arguments: Mapping[str, Any], **instead: Any) -> T:
    """Hands it those of a command's `locals()` for which it has a parameter of the same name."""
    names = signature(function).parameters.keys() & arguments.keys()
    return function(**{name: arguments[name] for name in names} | instead)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def cannot_use(what: str, fix: str) -> ForgeError:
    return ForgeError("option-invalid", f"Cannot use {what}.", fix)


def require_between(name: str, value: float | None, least: float, most: float) -> None:
    """Unless it was left out."""
    if value is not None and not least <= value <= most:
        raise cannot_use(f"{flag_of(name)} {value}", f"Give {least:g} to {most}.")

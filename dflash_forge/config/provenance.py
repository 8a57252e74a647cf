"""Where a value came from, and the note of it that a written config carries."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from dflash_forge.findings import ForgeError, too_new
from dflash_forge.typed_json import JsonObject

Source = Literal["shape", "target", "reference", "assumed", "measured", "user"]

NOTE_KEY = "dflash_forge"
NOTE_VERSION = 1


@dataclass(frozen=True)
class Sourced(JsonObject):
    """A config value with its source, the reason for it, and the other plausible values."""

    value: Any
    source: Source
    reason: str
    alternatives: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Note(JsonObject):
    """The `dflash_forge` key of a config. Engines ignore it."""

    version: int = field(default=NOTE_VERSION, init=False)
    target: str | None = None
    assumed: tuple[str, ...] = ()


def read_note(config: dict[str, Any], origin: str) -> Note:
    """The note in a config; an empty one if the config was written by something else."""
    if NOTE_KEY not in config:
        return Note()
    match config[NOTE_KEY]:
        case {"version": int(version)} if version > NOTE_VERSION:
            raise too_new(origin, f"{NOTE_KEY} note", version, NOTE_VERSION)
        case {"version": 1, "target": str() | None as target, "assumed": list(assumed)}:
            return Note(target, tuple(map(str, assumed)))
    raise ForgeError(
        "config-value-invalid",
        f"{origin} has a damaged {NOTE_KEY} key.",
        "Delete that key; engines do not read it.",
    )

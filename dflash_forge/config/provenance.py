"""Where a value came from, and the note of it that a written config carries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from dflash_forge.findings import ForgeError

Source = Literal["shape", "target", "reference", "assumed", "measured", "user"]

NOTE_KEY = "dflash_forge"
NOTE_VERSION = 1


@dataclass(frozen=True)
class Sourced:
    """A config value with its source, the reason for it, and the other plausible values."""

    value: Any
    source: Source
    reason: str
    alternatives: tuple[Any, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "value": jsonable(self.value),
            "source": self.source,
            "reason": self.reason,
            "alternatives": jsonable(self.alternatives),
        }


@dataclass(frozen=True)
class Note:
    """The `dflash_forge` key of a config. Engines ignore it."""

    target: str | None = None
    assumed: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"version": NOTE_VERSION, "target": self.target, "assumed": list(self.assumed)}


def read_note(config: dict[str, Any], origin: str) -> Note:
    """The note in a config; an empty one if the config was written by something else."""
    if NOTE_KEY not in config:
        return Note()
    match config[NOTE_KEY]:
        case {"version": int(version)} if version > NOTE_VERSION:
            raise ForgeError(
                "format-too-new",
                f"{origin} holds a version {version} {NOTE_KEY} note; "
                f"this release reads up to version {NOTE_VERSION}.",
                "Upgrade dflash-forge.",
            )
        case {"version": 1, "target": str() | None as target, "assumed": list(assumed)}:
            return Note(target, tuple(map(str, assumed)))
    raise ForgeError(
        "config-value-invalid",
        f"{origin} has a damaged {NOTE_KEY} key.",
        "Delete that key; engines do not read it.",
    )


def jsonable(value: Any) -> Any:
    """The value as JSON would return it: tuples become lists."""
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item) for item in value]
    return value

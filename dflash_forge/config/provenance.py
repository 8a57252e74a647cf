"""Where a value came from, and the note of it that a written config carries."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from dflash_forge.config.kinds import COUNT
from dflash_forge.core.findings import ForgeError, too_new
from dflash_forge.core.typed_json import OPTIONAL, JsonObject

Source = Literal["shape", "target", "reference", "assumed", "measured", "user", "trainer", "read"]

NOTE_KEY = "dflash_forge"
NOTE_VERSION = 1
UNNAMED_TARGET = "TARGET"  # in what is published, for a target that has no hub id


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
    # "published" is a match by shape, which home-trained weights of that shape would be too.
    weights: Literal["published", "home-trained"] | None = field(default=None, metadata=OPTIONAL)
    # The values as recover measured them. None if recover did not write the config.
    measured: dict[str, Any] | None = field(default=None, metadata=OPTIONAL)
    # Whether recover searched every field to the end, and not just the taps.
    searched: bool | None = field(default=None, metadata=OPTIONAL)
    # The values that smoke found better than those before them, and taps that were only read.
    preferred: dict[str, Any] | None = field(default=None, metadata=OPTIONAL)

    @property
    def home_trained(self) -> bool:
        return self.weights == "home-trained"


def read_note(config: dict[str, Any], origin: str) -> Note:
    """The note in a config; an empty one if the config was written by something else."""
    if NOTE_KEY not in config:
        return Note()
    note = config[NOTE_KEY] if isinstance(config[NOTE_KEY], dict) else {}
    try:
        version = COUNT.convert(note.get("version"))
    except (ValueError, OverflowError):
        version = 0
    if version > NOTE_VERSION:
        raise too_new(origin, f"{NOTE_KEY} note", version, NOTE_VERSION)
    match version, note.get("target"), note.get("assumed", []), note.get("measured"):
        case 1, str() | None as target, list(assumed), dict() | None as measured:
            weights, searched, preferred = map(note.get, ("weights", "searched", "preferred"))
            return Note(
                target,
                tuple(map(str, assumed)),
                weights if weights in ("published", "home-trained") else None,
                measured,
                searched if isinstance(searched, bool) else None,
                preferred if isinstance(preferred, dict) else None,
            )
    raise ForgeError(
        "config-value-invalid",
        f"{origin} has a damaged {NOTE_KEY} key.",
        "Delete that key; engines do not read it.",
    )


def note_if_readable(config: dict[str, Any]) -> Note:
    """For a caller that can do without the note, or reports its damage in another way."""
    try:
        return read_note(config, "")
    except ForgeError:
        return Note()

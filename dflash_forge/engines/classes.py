"""Which model classes each release of an engine has, as read from its source.

An engine's classes.json lists the releases that were read, oldest first. Under "targets" and
"drafters", each architecture name has one mark for each of those releases.
scripts/add_engine_release.py writes the file.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any

FORMAT_VERSION = 1
ABSENT = "."  # the release has no class of this name
PRESENT = "o"  # it has one; if that is a target, it hands out no hidden states
CAPTURES = "H"  # a target that hands out hidden states


@dataclass(frozen=True)
class ModelClasses:
    package: str  # the engine's folder
    source: str  # the engine's file that lists its classes
    capture_source: str  # its file that asks a target for hidden states

    @cached_property
    def _data(self) -> Any:
        return json.loads((files(self.package) / "classes.json").read_bytes())

    @property
    def releases(self) -> tuple[str, ...]:
        return tuple(self._data["releases"])

    @property
    def drafters(self) -> tuple[str, ...]:
        """The block drafters' architecture names in the newest release."""
        return tuple(name for name, row in self._data["drafters"].items() if row[-1] != ABSENT)

    def drafter_marks(self, architectures: tuple[str, ...]) -> dict[str, str]:
        return self._marks("drafters", architectures)

    def target_marks(self, architectures: tuple[str, ...]) -> dict[str, str]:
        return self._marks("targets", architectures)

    def _marks(self, kind: str, architectures: tuple[str, ...]) -> dict[str, str]:
        """By release. An engine takes the first listed name that it has a class for."""
        rows = [self._data[kind][name] for name in architectures if name in self._data[kind]]
        return {
            release: next((row[at] for row in rows if row[at] != ABSENT), ABSENT)
            for at, release in enumerate(self.releases)
        }

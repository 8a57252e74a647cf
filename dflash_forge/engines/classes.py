"""Which model classes each release of an engine has, as read from its source.

An engine's classes.json lists the releases that were read, oldest first. Under "targets" and
"drafters", each architecture name has one mark for each of those releases.
scripts/add_engine_release.py writes the file.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup

FORMAT_VERSION = 1
ABSENT = "."  # the release has no class of this name
PRESENT = "o"  # it has one; if that is a target, it hands out no hidden states
CAPTURES = "H"  # a target that hands out hidden states


@dataclass(frozen=True)
class ModelClasses:
    engine: str
    path: Path
    source: str  # the engine's file that lists its classes
    capture_source: str  # its file that asks a target for hidden states

    @cached_property
    def _data(self) -> Any:
        return json.loads(self.path.read_bytes())

    @property
    def releases(self) -> tuple[str, ...]:
        return tuple(self._data["releases"])

    @property
    def drafters(self) -> tuple[str, ...]:
        """The block drafters' architecture names in the newest release."""
        return tuple(name for name, row in self._data["drafters"].items() if row[-1] != ABSENT)

    def target_marks(self, architectures: Sequence[str]) -> dict[str, str]:
        return self._marks("targets", architectures)

    def _marks(self, kind: str, architectures: Sequence[str]) -> dict[str, str]:
        """By release. An engine takes the first listed name that it has a class for."""
        rows = [self._data[kind][name] for name in architectures if name in self._data[kind]]
        return {
            release: next((row[at] for row in rows if row[at] != ABSENT), ABSENT)
            for at, release in enumerate(self.releases)
        }

    def faults_for(self, setup: Setup) -> Iterator[KnownFault]:
        """One for each run of releases that lacks the drafter's class or cannot tap the target."""
        listed = setup.effective.architectures
        # vLLM puts "DFlash" before a name that lacks it.
        marks = self._marks("drafters", [*listed, *(f"DFlash{name}" for name in listed)])
        if setup.key_of("variant") == "architectures" and marks[self.releases[-1]] != ABSENT:
            for releases in _runs(marks, ABSENT, PRESENT):
                yield KnownFault(
                    id=f"{self.engine}/no-drafter-class",
                    code="engine-too-old",
                    effect="stops",
                    does=f"has no drafter class for {' or '.join(listed)}",
                    source=self.source,
                    **releases,
                )
        if not setup.target or not setup.target.architectures:
            return
        names = " or ".join(setup.target.architectures)
        marks = self.target_marks(setup.target.architectures)
        for releases in _runs(marks, PRESENT, CAPTURES):
            yield KnownFault(
                id=f"{self.engine}/target-class-untapped",
                code="engine-target-unsupported",
                effect="stops",
                does=f"cannot tap this target, because its {names} hands out no hidden states",
                source=self.capture_source,
                fix="Another engine may be able to tap it.",
                **releases,
            )
        for releases in _runs(marks, ABSENT, CAPTURES):
            yield KnownFault(
                id=f"{self.engine}/no-target-class",
                code="engine-target-unknown",
                effect="risks",
                does=f"has no class of its own for {names}, so whether it can tap it is not known",
                source=self.source,
                fix="A plugin or a fallback may serve it; the server's log at start says so.",
                **releases,
            )


def _runs(marks: dict[str, str], faulty: str, sound: str) -> Iterator[dict[str, Any]]:
    """The bounds of each run of `faulty` marks. It ends where the mark changes."""
    runs = [(mark, next(run)) for mark, run in groupby(marks, marks.__getitem__)]
    for at, (mark, since) in enumerate(runs):
        if mark == faulty:
            later = runs[at + 1 :]
            fixed = next((release for other, release in later if other == sound), None)
            yield {"since": since, "fixed": fixed, "until": later[0][1] if later else None}

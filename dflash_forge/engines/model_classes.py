"""Which model classes each release of an engine has, and the faults that follow from that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup

# The marks in a class list.
ABSENT = "."  # the release has no class of this name
PRESENT = "o"  # it has one; if that is a target, it hands out no hidden states
CAPTURES = "H"  # a target that hands out hidden states
DSPARK_ONLY = "S"  # a target that hands them out only to a DSpark drafter
_HANDED_OUT = {PRESENT: "no hidden states", DSPARK_ONLY: "hidden states only to a DSpark drafter"}


@dataclass(frozen=True)
class ModelClasses:
    """Which classes each release has, from the file that scripts/add_engine_release.py writes."""

    engine: str
    source: str  # the engine's file that lists its classes
    capture_source: str  # its file that asks a target for hidden states
    lists: Mapping[str, Any]  # "releases"; and by name, a mark for each in "targets" and "drafters"

    @property
    def drafters(self) -> list[str]:
        """The block drafters' architecture names in the newest release."""
        return [name for name, row in self.lists["drafters"].items() if row[-1] != ABSENT]

    def target_marks(self, architectures: Sequence[str]) -> dict[str, str]:
        return self._marks("targets", architectures)

    def _marks(self, kind: str, architectures: Sequence[str]) -> dict[str, str]:
        """By release. An engine takes the first listed name that it has a class for."""
        rows = [self.lists[kind][name] for name in architectures if name in self.lists[kind]]
        return {
            release: next((row[at] for row in rows if row[at] != ABSENT), ABSENT)
            for at, release in enumerate(self.lists["releases"])
        }

    def drafter_faults(self, setup: Setup) -> Iterator[KnownFault]:
        """One for each run of releases that lacks the drafter's class."""
        listed = setup.effective.architectures
        # vLLM puts "DFlash" before a name that lacks it.
        marks = self._marks("drafters", [*listed, *(f"DFlash{name}" for name in listed)])
        newest = self.lists["releases"][-1]
        goes_by_class = setup.key_of("variant") == "architectures" or not setup.effective.values
        if goes_by_class and marks[newest] != ABSENT:
            for releases in _runs(marks, ABSENT, PRESENT):
                yield KnownFault(
                    id=f"{self.engine}/no-drafter-class",
                    code="engine-too-old",
                    effect="stops",
                    does=f"has no drafter class for {' or '.join(listed)}",
                    source=self.source,
                    **releases,
                )

    def target_faults(self, setup: Setup) -> Iterator[KnownFault]:
        """One for each run of releases that cannot tap the target, or has no class for it."""
        if not setup.target or not setup.target.architectures:
            return
        listed = setup.effective.architectures
        names = " or ".join(setup.target.architectures)
        marks = self.target_marks(setup.target.architectures)
        if setup.effective.value("markov_rank") or any("DSpark" in name for name in listed):
            marks = {each: mark.replace(DSPARK_ONLY, CAPTURES) for each, mark in marks.items()}
        for mark, handed in _HANDED_OUT.items():
            for releases in _runs(marks, mark, CAPTURES):
                yield KnownFault(
                    id=f"{self.engine}/target-class-untapped",
                    code="engine-target-unsupported",
                    effect="stops",
                    does=f"cannot tap this target, because its {names} hands out {handed}",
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

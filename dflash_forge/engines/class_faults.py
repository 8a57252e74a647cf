"""Faults that follow from an engine's list of model classes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

from dflash_forge.engines.classes import ABSENT, CAPTURES, PRESENT, ModelClasses
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup

_Row = Callable[..., KnownFault]


def class_faults(classes: ModelClasses, setup: Setup) -> Iterator[KnownFault]:
    """One for each run of releases that lacks the drafter's class or cannot tap the target."""
    listed = tuple(setup.effective.get("architectures") or ())
    # vLLM puts "DFlash" before a name that lacks it.
    marks = classes.drafter_marks((*listed, *(f"DFlash{name}" for name in listed)))
    if setup.key_of("variant") == "architectures" and marks[classes.releases[-1]] != ABSENT:
        for row in _runs(marks, ABSENT, PRESENT):
            does = f"has no drafter class for {' or '.join(listed)}"
            yield row(code="engine-too-old", effect="stops", does=does, source=classes.source)
    if not setup.target or not setup.target.architectures:
        return
    names = " or ".join(setup.target.architectures)
    marks = classes.target_marks(setup.target.architectures)
    for row in _runs(marks, PRESENT, CAPTURES):
        yield row(
            code="engine-target-unsupported",
            effect="stops",
            does=f"cannot tap this target, because its {names} hands out no hidden states",
            source=classes.capture_source,
            fix="Another engine may be able to tap it.",
        )
    for row in _runs(marks, ABSENT, CAPTURES):
        yield row(
            code="engine-target-unknown",
            effect="risks",
            does=f"has no class of its own for {names}, so whether it can tap it is not known",
            source=classes.source,
            fix="A plugin or a fallback may serve it; the server's log at start says so.",
        )


def _runs(marks: dict[str, str], faulty: str, sound: str) -> Iterator[_Row]:
    """Rows for the runs of `faulty` marks. Each ends where the mark changes."""
    runs = [(mark, next(run)) for mark, run in groupby(marks, marks.__getitem__)]
    for at, (mark, since) in enumerate(runs):
        if mark == faulty:
            later = runs[at + 1 :]
            fixed = next((release for other, release in later if other == sound), None)
            until = later[0][1] if later else None
            yield partial(KnownFault, since=since, fixed=fixed, until=until, holds=lambda _: True)

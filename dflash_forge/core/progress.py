"""How slow work reports on itself."""

from __future__ import annotations

from collections.abc import Callable

# The stage, units done, and units in all. The count may go on from one stage to the next.
Progress = Callable[[str, int, int], None]


class Notice(str):
    """In place of a stage: a sentence that should stay on the screen."""


class Countdown(str):
    """A stage whose units are seconds, so that the time left needs no estimate."""


def announce(progress: Progress, sentence: str) -> None:
    progress(Notice(sentence), 0, 1)


def standing_at(progress: Progress, stage: str, done: int, total: int) -> Progress:
    """For a part of a stage: it shows the stage's own count, whatever the part reports."""
    return lambda *_: progress(stage, done, total)


def silent(stage: str, done: int, total: int) -> None:
    """For callers that show no progress."""

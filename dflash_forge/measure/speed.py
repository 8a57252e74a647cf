"""The speed-up of drafting over plain decoding, from timing the two in turns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, sqrt

from dflash_forge.measure.statistics import student_t

FEWEST_TURNS = 6
GROUPS = 12  # a slow spell lasts for several turns, so neighbours count as one observation
WIDEST = 1.5  # an interval's upper end over its lower end


@dataclass(frozen=True)
class Turn:
    """Some draft-verify steps, and the one plain step that was timed right after them."""

    steps: int
    tokens: int
    seconds: float
    plain_seconds: float


@dataclass(frozen=True)
class Speedup:
    """The interval is for the timing. Other text would also move the acceptance length."""

    value: float
    interval: tuple[float, float]


def tokens_per_second(turns: Sequence[Turn]) -> float | None:
    return sum(t.tokens for t in turns) / sum(t.seconds for t in turns) if turns else None


def plain_tokens_per_second(turns: Sequence[Turn]) -> float | None:
    return len(turns) / sum(t.plain_seconds for t in turns) if turns else None


def speedup(turns: Sequence[Turn]) -> Speedup | None:
    """None if there are too few turns, or if their noise leaves the ratio in doubt."""
    if len(turns) < FEWEST_TURNS:
        return None
    steps, tokens = sum(t.steps for t in turns), sum(t.tokens for t in turns)
    seconds, plain_seconds = sum(t.seconds for t in turns), sum(t.plain_seconds for t in turns)
    # How far each group pulls the logarithm of the ratio. A spell that slows both ways cancels.
    pulls = [0.0] * min(GROUPS, len(turns))
    for index, turn in enumerate(turns):
        plain = turn.plain_seconds / plain_seconds - 1 / len(turns)
        drafting = turn.seconds / seconds - turn.steps / steps
        pulls[index * len(pulls) // len(turns)] += plain - drafting
    freedom = len(pulls) - 1
    factor = exp(student_t(freedom) * sqrt(sum(pull**2 for pull in pulls) * len(pulls) / freedom))
    value = tokens / seconds * plain_seconds / len(turns)
    return Speedup(value, (value / factor, value * factor)) if factor**2 <= WIDEST else None

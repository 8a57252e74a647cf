"""How well each reading predicts a server's steps. search/parity.py fills these in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt
from typing import Any, NamedTuple

from dflash_forge.drafters.reading import Reading
from dflash_forge.engines.faults import KnownFault
from dflash_forge.measure.texts import Texts

# Leads, in standard errors of a sign test.
TO_ACCUSE = 3.0  # for each further field that is said to differ; dozens of readings try
IF_FLAWLESS = 2.2  # five steps; rounding does not fall on just the steps that a rival changes
TO_CHOOSE = 2.0  # between two readings that blame different fields
# The share of telling steps that the true reading misses: by rounding, and for each share of
# the reply's tokens that the traced target would not have written, as a quantized copy's are.
ROUNDING, PER_FOREIGN_TOKEN = 0.08, 4.0
MOST_NOISE = 0.4

_ONE_SETTING = {
    "layer_types": "sliding_window",
    "is_causal": "sliding_window",
    "raw_last_tap": "target_layer_ids",
}


class ServerStep(NamedTuple):
    text: int  # its index in the trace
    anchor: int
    accepted: int
    drafted: int | None


def sign_test(wins: float, losses: float) -> float:
    return (wins - losses) / sqrt(wins + losses) if wins + losses else 0.0


@dataclass(eq=False)
class Prediction:
    reading: Reading
    changes: Mapping[str, Any] = field(default_factory=dict)  # from the config as written
    faults: Sequence[KnownFault] = ()  # of one release, that give this reading
    accepted: dict[ServerStep, int] = field(default_factory=dict)
    missed: set[ServerStep] = field(default_factory=set)

    def record(self, step: ServerStep, accepted: int) -> None:
        self.accepted[step] = min(accepted, step.drafted or accepted)
        if self.accepted[step] != step.accepted:
            self.missed.add(step)

    @property
    def agreement(self) -> float:
        return 1 - len(self.missed) / len(self.accepted)

    @property
    def fewer_and_more(self) -> tuple[int, int]:
        """The steps in which the server accepts fewer drafts than this, and those with more."""
        fewer = sum(step.accepted < self.accepted[step] for step in self.missed)
        return fewer, len(self.missed) - fewer

    @property
    def telling_steps(self) -> int:
        """Where neither accepts a draft, a broken drafter agrees with any other."""
        return sum(bool(step.accepted or own) for step, own in self.accepted.items())

    @property
    def settings(self) -> frozenset[str]:
        """Its changed fields, with those that only act together taken as one."""
        return frozenset(_ONE_SETTING.get(name, name) for name in self.changes)

    def lead_over(self, other: Prediction) -> float:
        return sign_test(len(other.missed - self.missed), len(self.missed - other.missed))

    def bar_over(self, other: Prediction) -> float:
        """The lead that sets the other aside."""
        if not other.settings < self.settings:
            return TO_CHOOSE
        return TO_ACCUSE if self.missed else IF_FLAWLESS


@dataclass(frozen=True)
class Trial:
    steps: tuple[ServerStep, ...]
    texts: Texts
    numbers: Sequence[int]  # of each text's prompt, counting from 1
    predictions: tuple[Prediction, ...]  # of every step; the first is the config as written

    @property
    def written(self) -> Prediction:
        return self.predictions[0]

    @cached_property
    def leader(self) -> Prediction:
        return min(self.predictions, key=lambda each: (len(each.missed), len(each.changes)))

    @property
    def plausible(self) -> list[Prediction]:
        """Those that the leader has not set aside. The best comes first."""
        leader = self.leader
        kept = (x for x in self.predictions if leader.lead_over(x) < leader.bar_over(x))
        return sorted(kept, key=lambda each: (len(each.missed), len(each.changes)))

    @property
    def best(self) -> Prediction:
        """Of those, the best that blames the fewest fields."""
        return min(self.plausible, key=lambda each: len(each.settings))

    @property
    def is_misread(self) -> bool:
        return self.written not in self.plausible

    def runner_up(self, winner: Prediction) -> Prediction | None:
        """The best of those that predict some step otherwise."""
        others = (each for each in self.predictions if each.accepted != winner.accepted)
        return min(others, key=lambda each: len(each.missed), default=None)

    @cached_property
    def noise(self) -> float:
        """The share of telling steps that even the true reading may miss."""
        return ROUNDING + PER_FOREIGN_TOKEN * (1 - (self.texts.own_share or 0))

    def fits(self, prediction: Prediction, leeway: float = 1.0) -> bool:
        most = leeway * min(self.noise, MOST_NOISE)
        return len(prediction.missed) <= most * prediction.telling_steps

"""What the race of a config against its rivals has shown. search/contest.py runs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

SMALL_LOSS = 0.05  # a rival is raced until it cannot gain this much, or the text ends
LARGE_LOSS = 0.10  # while a rival may gain this much, the config is not cleared
BLUR = 0.07  # a replay has shown up to this loss where the race's estimate saw under 5%

RivalOutcome = Literal["better", "worse", "no better", "undecided"]


@dataclass(frozen=True)
class TriedRival:
    field: str  # a flat name, as in `fields`; or raw_last_tap, which no config can state
    value: Any
    changes: dict[str, Any]  # that one, and any that must change with it
    acceptance_length: float  # on the same text
    replayed: bool  # False: that length is an estimate, from a sample of anchors
    loss_at_most: float  # the share of its length that the config may lose to it (95%)
    outcome: RivalOutcome  # of the rival; only a confirmed one is better


@dataclass(frozen=True)
class Contest:
    rivals: tuple[TriedRival, ...] = ()  # the best first
    prompts: int = 0
    taps_read: tuple[int, ...] | None = None  # from fc, where they contradict the config's
    lacks: Literal["prompts", "layers", "disk", "time"] | None = None  # to try every rival

    def first(self, outcome: RivalOutcome) -> TriedRival | None:
        return next((each for each in self.rivals if each.outcome == outcome), None)

    @property
    def doubts_taps(self) -> bool:
        """Whether fc reads other taps than the config's, and they do not draft worse."""
        # Taps that reach the last layer are two rivals: with it raw, and with it normed.
        outcomes = {each.outcome for each in self.rivals if each.value == self.taps_read}
        return bool(self.taps_read) and outcomes != {"worse"}

    @property
    def least_visible_loss(self) -> float:
        return max([BLUR, *(each.loss_at_most for each in self.rivals)])

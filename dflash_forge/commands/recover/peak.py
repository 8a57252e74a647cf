"""What one slot of `fc` says about its tap, and the bars that make that a measurement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dflash_forge.core.typed_json import json_property

# docs/recover.md gives the figures behind these two.
TIMES_THE_NULL = 3.0
SHARP = 0.3
EMBEDDING_TAP = -1


@dataclass(frozen=True)
class Peak:
    tap: int  # the layer that fits best, or -1 for the embedding
    last: Literal["raw", "normed"] | None  # None unless it is the last, and the weights tell
    score: float
    scores: tuple[float, ...]  # of each layer
    null: float  # the score with the channels' signs flipped at random
    bar: float  # the least score that counts as a peak
    sharpness: float  # the lead over other layers, as a share of what this layer alone would give
    halves: tuple[int, int]  # the best layer on each half of the text
    trained: bool | None  # whether the slot differs from random numbers; None if it is not clear
    among_blunt: bool = False  # most slots are blunt, which discredits the sharp ones too

    @property
    def stands_out(self) -> bool:
        return self.score > self.bar

    @property
    def is_blunt(self) -> bool:
        return self.stands_out and self.sharpness < SHARP

    @json_property
    def doubt(self) -> str | None:
        """Why the weights do not settle this tap; None if they do."""
        if not self.stands_out:
            return "no layer stands out"
        if self.tap == EMBEDDING_TAP:
            return "it fits the embedding better than any layer"
        if self.is_blunt:
            return "other layers fit nearly as well"
        if set(self.halves) != {self.tap}:
            return f"the halves of the text name {self.halves[0]} and {self.halves[1]}"
        if self.among_blunt:
            return "most other slots have a blunt peak"
        return None

    @property
    def is_clear(self) -> bool:
        return self.doubt is None

    @property
    def ranking(self) -> list[int]:
        """The layers, best first."""
        return sorted(range(len(self.scores)), key=lambda at: (at != self.tap, -self.scores[at]))


def likeliest_taps(peaks: Sequence[Peak]) -> tuple[int, ...]:
    """Clear peaks as they are. Any other slot takes its best layer that keeps the order."""
    taps: list[int] = []
    for slot, peak in enumerate(peaks):
        later = [(at, each.tap) for at, each in enumerate(peaks) if at > slot and each.is_clear]
        next_slot, next_tap = later[0] if later else (len(peaks), len(peak.scores))
        room = range(taps[-1] + 1 if taps else 0, next_tap - (next_slot - slot) + 1)
        in_order = [] if peak.is_clear else [layer for layer in peak.ranking if layer in room]
        taps.append((in_order or peak.ranking)[0])
    return tuple(taps)


def corrected_taps(stated: Sequence[int], peaks: Sequence[Peak]) -> tuple[int, ...]:
    """Only clear peaks overrule a config. Any other slot keeps its layer if the order allows."""
    taps = tuple(
        peak.tap if peak.is_clear else own for peak, own in zip(peaks, stated, strict=True)
    )
    if taps == tuple(stated) or list(taps) == sorted(set(taps)):
        return taps
    return likeliest_taps(peaks)

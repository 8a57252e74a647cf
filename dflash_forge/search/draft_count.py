"""From acceptance at each draft count, and what a step costs there, to the count to serve with."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from dflash_forge.core.typed_json import INLINE
from dflash_forge.measure.score import Acceptance, Score
from dflash_forge.search.timings import Timing


@dataclass(frozen=True)
class DraftCount:
    drafts: int
    acceptance: Acceptance = field(metadata=INLINE)
    by_kind: dict[str, float]  # acceptance length by kind of prompt
    break_even_cost: float  # in plain steps: a step that costs more is slower than no drafter
    step_seconds: float | None  # None where the timings do not tell
    timed: bool  # as against lying on the line between timed counts
    tokens_per_second: float | None  # for one request
    speedup: float | None  # None unless plain decoding was timed too
    mean_acceptance_length: float | None = None  # of the prompts' own lengths, as cards give it
    break_even_length: float | None = None  # a step's cost in plain steps: below it, a loss

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length


class StepCosts:
    """Straight lines between the counts that were timed, continued past the outermost ones."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        repeats = defaultdict(list)
        for each in timings:
            repeats[each.drafts].append(each.step_seconds)
        self.timed = {drafts: fmean(repeats[drafts]) for drafts in sorted(repeats)}
        self.plain = self.timed.pop(0, None)

    def seconds(self, drafts: int) -> float | None:
        counts = list(self.timed)
        if drafts in counts or len(counts) < 2:
            return self.timed.get(drafts)
        after = min(max(bisect_left(counts, drafts), 1), len(counts) - 1)
        low, high = counts[after - 1], counts[after]
        slope = (self.timed[high] - self.timed[low]) / (high - low)
        if not low < drafts < high:
            slope = max(slope, 0)  # more drafts never cost less; that would be noise
        nearest = low if drafts < high else high
        return max(
            self.timed[nearest] + slope * (drafts - nearest), self.plain or self.timed[nearest] / 2
        )

    def count(self, drafts: int, score: Score) -> DraftCount:
        seconds = self.seconds(drafts)
        speed = seconds and score.length / seconds
        return DraftCount(
            drafts=drafts,
            acceptance=score.acceptance,
            by_kind=score.by_kind,
            break_even_cost=score.length,
            step_seconds=seconds,
            timed=drafts in self.timed,
            tokens_per_second=speed,
            speedup=speed and self.plain and speed * self.plain,
            mean_acceptance_length=score.mean_length,
            break_even_length=seconds and self.plain and seconds / self.plain,
        )


def fastest_count(
    counts: Sequence[DraftCount], costs: StepCosts, kind: str | None = None
) -> int | None:
    """The fastest count, on all prompts or on one kind. 0 if plain decoding is faster still."""
    speeds = {0: 1 / costs.plain} if costs.plain else {}
    for count in counts:
        if count.step_seconds is None:
            return None
        length = count.acceptance.length if kind is None else count.by_kind[kind]
        speeds[count.drafts] = length / count.step_seconds
    return max(speeds, key=speeds.__getitem__) if counts else None

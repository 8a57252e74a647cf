"""From acceptance and a step's cost at each draft count, to the best count at each load."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean

from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.core.typed_json import HIDDEN, INLINE
from dflash_forge.engines.serving import Schedule
from dflash_forge.measure.score import Acceptance, Score
from dflash_forge.search.timings import Timing

MOST_CONCURRENCY = 512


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

    def fastest(self, counts: Sequence[DraftCount], kind: str | None = None) -> int | None:
        """On all prompts or on one kind. 0 if plain decoding is faster still."""
        speeds = {0: 1 / self.plain} if self.plain else {}
        for count in counts:
            if count.step_seconds is None:
                return None
            length = count.acceptance.length if kind is None else count.by_kind[kind]
            speeds[count.drafts] = length / count.step_seconds
        return max(speeds, key=speeds.__getitem__) if counts else None


@dataclass(frozen=True)
class Load:
    concurrency: int
    best_drafts: int | None  # among those whose cost is known; 0 is none; None without a choice
    fastest_drafts: int | None  # even if plain decoding beats it. The next three are of that count
    acceptance_length: float | None
    break_even_length: float | None
    speedup: float | None
    counts: tuple[DraftCount, ...]
    costs: StepCosts = field(metadata=HIDDEN, compare=False, repr=False)

    @classmethod
    def of(cls, concurrency: int, timings: Sequence[Timing], scores: Mapping[int, Score]) -> Load:
        costs = StepCosts([each for each in timings if each.concurrency == concurrency])
        counts = tuple(costs.count(drafts, score) for drafts, score in scores.items())
        priced = [each for each in counts if each.tokens_per_second]
        if not priced:
            return cls(concurrency, None, None, None, None, None, counts, costs)
        top = max(priced, key=lambda each: each.tokens_per_second or 0)
        best = costs.fastest(priced) if costs.plain or len(costs.timed) > 1 else None
        figures = top.acceptance_length, top.break_even_length, top.speedup
        return cls(concurrency, best, top.drafts, *figures, counts, costs)

    @property
    def recommended(self) -> int | None:
        """None unless the cost of every count is known."""
        return self.costs.fastest(self.counts)

    @property
    def recommended_by_kind(self) -> dict[str, int]:
        kinds = () if self.recommended is None else self.counts[0].by_kind
        return {kind: self.costs.fastest(self.counts, kind) or 0 for kind in kinds}


def loads_of(timings: Sequence[Timing], scores: Mapping[int, Score]) -> list[Load]:
    """That one count loses does not rule out a smaller one, which pays at a higher load."""
    loads = [Load.of(each, timings, scores) for each in sorted({x.concurrency for x in timings})]
    for at, load in enumerate(loads):
        pays_above = any(0 < (x.best_drafts or 0) < (load.fastest_drafts or 0) for x in loads[at:])
        if pays_above and load.best_drafts == 0 and load.recommended is None:
            loads[at] = replace(load, best_drafts=None)
    return loads


def schedule_of(loads: Sequence[Load]) -> Schedule:
    """Empty if one count serves all. Between two loads, the smaller count risks less."""
    chosen = [(x.concurrency, x.best_drafts) for x in loads if x.best_drafts is not None]
    ends = [(a if x > y else b - 1, x) for (a, x), (b, y) in pairwise(chosen) if x != y]
    edges = pairwise([(0, 0), *ends, chosen[-1]] if ends else [])
    return tuple((low + 1, high, count) for (low, _), (high, count) in edges)


def on_the_choice(loads: Sequence[Load], to_time: Callable[..., str]) -> Iterator[Finding]:
    """`to_time` gives the advice to time a server, started in some way, at some concurrencies."""
    if lacking := [each for each in loads if len(each.costs.timed) < 2]:
        timed = "Only one count was" if any(x.costs.timed for x in lacking) else "No count was"
        message = (
            f"{timed} timed{_at(lacking, loads)}, so the fastest of all is not known. A count pays "
            "while its step costs fewer plain steps than its acceptance length."
        )
        fix = to_time("with another count", *(x.concurrency for x in lacking))
        yield info("steps-not-timed", message, fix)
    if lacking := [each for each in loads if each.costs.timed and not each.costs.plain]:
        message = f"Plain decoding was not timed{_at(lacking, loads)}, so no speed-up is given."
        fix = to_time("without a drafter", *(x.concurrency for x in lacking))
        yield info("steps-not-timed", message, fix)
    for best in sorted({x.fastest_drafts for x in loads if x.fastest_drafts}):
        same = [x for x in loads if x.fastest_drafts == best]
        if outside := [x for x in same if not min(x.costs.timed) <= best <= max(x.costs.timed)]:
            message = f"The cost of {best}, the best count{_at(outside, loads)}, is extrapolated."
            fix = to_time(f"with a count of {best}", *(x.concurrency for x in outside))
            yield info("cost-extrapolated", message, fix)
    yield from _where_it_pays(loads, to_time)


def _where_it_pays(loads: Sequence[Load], to_time: Callable[..., str]) -> Iterator[Finding]:
    known = [each for each in loads if each.speedup and each.best_drafts is not None]
    every = "with each count and with none"
    if known and not any(each.best_drafts for each in known):
        most, has_all = max(x.speedup or 0 for x in known), all(x.recommended == 0 for x in known)
        message = (
            f"{'The best count' if has_all else 'The count that was timed'} reaches at most "
            f"{most:.2f} times the plain speed{_at(known, loads)}."
        )
        fix = "Serve without a drafter." if has_all else "Time another count, or use no drafter."
        yield warning("do-not-speculate", message, fix)
    for low, high in pairwise(known):
        if low.best_drafts and not high.best_drafts:
            first, last = low.concurrency, high.concurrency
            what = "Speculation" if high.recommended == 0 else "The count that was timed"
            message = (
                f"{what} stops paying between {first} and {last} requests at once: from "
                f"{low.speedup:.2f} times the plain speed with {low.fastest_drafts} drafts, to "
                f"{high.speedup:.2f} with {high.fastest_drafts}."
            )
            fix = to_time(every, (first + last) // 2) if last > first + 1 else ""
            yield warning("stops-paying", message, fix)
    if known and known[-1].best_drafts and (last := known[-1].concurrency) < MOST_CONCURRENCY:
        message = f"Speculation pays at a load of {last}. Whether it does above is not known."
        higher = min(max(4 * last, 8), MOST_CONCURRENCY)
        yield info("load-not-timed", message, to_time(every, higher))


def _at(some: Sequence[Load], loads: Sequence[Load]) -> str:
    sizes = ", ".join(str(each.concurrency) for each in some)
    return f" at a load of {sizes}" if loads[-1].concurrency > 1 else ""

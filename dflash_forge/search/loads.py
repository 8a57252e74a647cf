"""The best draft count at each load that was timed, and where speculation stops paying."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.core.typed_json import HIDDEN
from dflash_forge.engines.serving import Schedule
from dflash_forge.measure.score import Score
from dflash_forge.search.draft_count import DraftCount, StepCosts, fastest_count
from dflash_forge.search.timings import Timing

MOST_CONCURRENCY = 512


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
        best = fastest_count(priced, costs) if costs.plain or len(costs.timed) > 1 else None
        figures = top.acceptance_length, top.break_even_length, top.speedup
        return cls(concurrency, best, top.drafts, *figures, counts, costs)

    @property
    def recommended(self) -> int | None:
        """None unless the cost of every count is known."""
        return fastest_count(self.counts, self.costs)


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

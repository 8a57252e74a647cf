"""A whole search, from a trace and a starting config to what is known afterwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from dflash_forge.acceptance.statistics import Acceptance, PairedDifference
from dflash_forge.acceptance.verdict import DEAD
from dflash_forge.commands.recover.search.candidate import DRAFT_FIELDS, GROUPS, Candidate
from dflash_forge.commands.recover.search.climb import Climb
from dflash_forge.commands.recover.search.clock import Clock, Stopped
from dflash_forge.commands.recover.search.confirm import (
    PROOF,
    SMALLEST_MARGIN,
    Confirmation,
    confirm,
)
from dflash_forge.commands.recover.search.margin import Margin
from dflash_forge.commands.recover.search.race import reads_the_target
from dflash_forge.commands.recover.search.replays import Replays
from dflash_forge.commands.recover.search.rivals import Rivals
from dflash_forge.commands.recover.search.sample import Effort, Sample, split
from dflash_forge.commands.recover.search.scorer import BUDGET_SHARE, Scorer
from dflash_forge.findings import ForgeError
from dflash_forge.progress import Progress
from dflash_forge.runtime.trace import Trace
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.variants.dflash.model import Drafter

REPLAYED_PROMPTS = 24  # for the last measurement
HURRIED_PROMPTS = 8  # instead, once time is up
DRAFTING_PROMPTS = 16


@dataclass(frozen=True)
class Start:
    """What is believed before the search."""

    candidate: Candidate
    is_given: bool  # it is the user's config
    others: tuple[Candidate, ...] = ()
    masks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Cost:
    """What the user's values for some fields cost, with every other field as found."""

    fields: tuple[str, ...]
    acceptance: PairedDifference
    margin: Margin

    @property
    def is_clear(self) -> bool:
        by_score = self.margin.z >= PROOF and self.margin.nats >= SMALLEST_MARGIN
        return by_score or (self.acceptance.is_clear and self.acceptance.value > 0)


@dataclass(frozen=True)
class Outcome:
    found: Candidate  # what scores best
    best: Candidate  # that, unless the given config accepts more
    is_alive: bool
    is_complete: bool  # neither the budget nor the user cut it short
    acceptance: Acceptance  # of `best`, on prompts that the search did not use
    start_acceptance: Acceptance
    gain: PairedDifference
    confirmation: Confirmation | None
    block_ties: tuple[int, ...]
    costs: tuple[Cost, ...]
    searched: Sample
    held_out: Sample
    length: int  # of the longest traced text
    passes: int  # of the drafter over a batch

    @property
    def last_tap(self) -> Literal["raw", "normed"] | None:
        if not self.is_alive or self.best.depth - 1 not in self.best.taps:
            return None
        return "raw" if self.best.raw_last else "normed"


def search(
    drafter: Drafter,
    trace: Trace,
    target: TargetFacts,
    start: Start,
    effort: Effort,
    clock: Clock,
    progress: Progress,
) -> Outcome:
    searched, held_out = _split(trace, effort)
    scorer = Scorer(drafter, trace, searched.prompts + held_out.prompts, clock)
    rivals = Rivals(start.candidate, target, scorer.length)
    expected = expected_passes(start.candidate, searched)

    def announce(stage: str) -> None:
        progress(stage, scorer.passes, max(expected, round(1.1 * scorer.passes)))

    climb = Climb(scorer, rivals, searched.batches, start.masks, announce)
    confirmation, complete = None, False
    with suppress(Stopped):
        climb.broadly(start.others)
        if reads_the_target(scorer, climb.best, searched.batches[::-1]):
            climb.closely(start_is_given=start.is_given)
            announce("Trying longer drafts")
            climb.draft_more(Replays(drafter, trace, searched.prompts[:DRAFTING_PROMPTS]))
            confirmation = confirm(climb, held_out.batches)
        complete = confirmation is None or confirmation.complete

    announce("Measuring acceptance")
    scorer.clock = Clock()
    count = REPLAYED_PROMPTS * effort.passes if complete else HURRIED_PROMPTS
    replays = Replays(drafter, trace, held_out.prompts[:count])
    found = best = climb.found
    # No config can say how the last layer is read, so the start is not blamed for that.
    before = replace(start.candidate, raw_last=found.raw_last and found.depth - 1 in found.taps)
    if start.is_given and replays.difference(found, before).value < 0:
        best = before
    acceptance = replays.acceptance(best)
    is_alive = acceptance.length > DEAD and reads_the_target(scorer, climb.best, held_out.batches)
    costs = []
    for names in _changed(before, best) if start.is_given and is_alive else ():
        if not clock.spent((1 + BUDGET_SHARE) / 2):
            costs.append(_cost(names, before, climb, replays, held_out))
    return Outcome(
        found=found,
        best=best,
        is_alive=is_alive,
        is_complete=complete,
        acceptance=acceptance,
        start_acceptance=replays.acceptance(before),
        gain=replays.difference(best, before),
        confirmation=confirmation,
        block_ties=climb.block_ties,
        costs=tuple(costs),
        searched=searched,
        held_out=held_out,
        length=scorer.length,
        passes=scorer.passes,
    )


def expected_passes(start: Candidate, searched: Sample) -> int:
    """A fit to the runs in docs/recover.md, for the progress bar."""
    taps = len(start.taps)
    return round(5 * taps * start.depth + (9 + taps) * 8 * math.pow(len(searched.batches), 0.7))


def _split(trace: Trace, effort: Effort) -> tuple[Sample, Sample]:
    searched, held_out = split(trace, effort)
    if len(held_out.prompts) < 2:
        raise ForgeError(
            "trace-too-small",
            f"{trace.path} holds {len(searched.prompts + held_out.prompts)} distinct prompt(s) "
            "with a real reply; a search needs at least 4, and does best with 100.",
            "Let recover record its own trace, from prompts that the target answers.",
        )
    return searched, held_out


def _changed(given: Candidate, best: Candidate) -> Sequence[tuple[str, ...]]:
    groups = (*GROUPS, *((name,) for name in DRAFT_FIELDS))
    return [names for names in groups if set(names) & set(best.differences(given))]


def _cost(
    names: tuple[str, ...], given: Candidate, climb: Climb, replays: Replays, held_out: Sample
) -> Cost:
    scored = climb.found if names == ("block_size",) else climb.best
    batches = held_out.batches[:24]
    return Cost(
        tuple(name for name in names if name in climb.found.differences(given)),
        replays.difference(climb.found, climb.found.taking(names, given)),
        climb.scorer.margin(scored, scored.taking(names, given), batches, by_prompt=True),
    )

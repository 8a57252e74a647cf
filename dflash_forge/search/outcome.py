"""A whole search, from a trace and a starting config to what is known afterwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from dflash_forge.commands.recover.peak import Peak, corrected_taps, likeliest_taps
from dflash_forge.core.progress import Progress
from dflash_forge.drafters.dflash.model import Drafter
from dflash_forge.measure.statistics import Acceptance, PairedDifference
from dflash_forge.measure.trace import Trace
from dflash_forge.measure.verdict import DEAD
from dflash_forge.search.candidate import DRAFT_FIELDS, GROUPS, Candidate
from dflash_forge.search.climb import Climb
from dflash_forge.search.clock import Clock, Stopped
from dflash_forge.search.confirm import (
    PROOF,
    SMALLEST_MARGIN,
    Confirmation,
    confirm,
)
from dflash_forge.search.margin import Margin
from dflash_forge.search.masks import twins
from dflash_forge.search.race import reads_the_target
from dflash_forge.search.replays import Replays
from dflash_forge.search.rivals import Rivals
from dflash_forge.search.sample import Sample
from dflash_forge.search.scorer import BUDGET_SHARE, Scorer
from dflash_forge.targets.facts import TargetFacts

REPLAYED_PROMPTS = 64  # for the last measurement
HURRIED_PROMPTS = 8  # instead, once time is up
DRAFTING_PROMPTS = 12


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
    is_own_text: bool  # acceptance on it is what a server would see
    acceptance: Acceptance  # of `best`, on prompts that the search did not use
    start_acceptance: Acceptance
    gain: PairedDifference
    peaks: tuple[Peak, ...]
    mask_twins: tuple[int, ...]  # rows all but equal to that of the mask found
    mask_is_known: bool  # the weights point to it
    confirmation: Confirmation | None
    block_ties: tuple[int, ...]
    costs: tuple[Cost, ...]
    searched: Sample
    held_out: Sample
    length: int  # of the longest traced text
    passes: int  # of the drafter over a batch

    @property
    def conflicts(self) -> list[int]:
        """The slots in which drafter passes overrule a clear peak."""
        checked = self.confirmation.slots if self.confirmation else ()
        return [
            slot
            for slot, (peak, tap) in enumerate(zip(self.peaks, self.best.taps, strict=True))
            if peak.is_clear
            and (peak.tap != tap or (checked and any(t.conflicts for t in checked[slot].trials)))
        ]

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
    peaks: Sequence[Peak],
    samples: tuple[Sample, Sample],
    clock: Clock,
    progress: Progress,
) -> Outcome:
    searched, held_out = samples
    scorer = Scorer(drafter, trace, searched.prompts + held_out.prompts, clock)
    first = _with_peaks(start.candidate, peaks)
    rivals = Rivals(first, target, scorer.length)
    expected = _expected_passes(peaks, searched)

    def announce(stage: str) -> None:
        progress(stage, scorer.passes, max(expected, round(1.1 * scorer.passes)))

    masks = (first.spec.mask_token_id, *start.masks)
    climb = Climb(scorer, rivals, searched.batches, peaks, masks, announce)
    confirmation, complete = None, False
    with suppress(Stopped):
        suggested = first.but(target_layer_ids=likeliest_taps(peaks))
        climb.broadly([suggested, *(_with_peaks(other, peaks) for other in start.others)])
        if reads_the_target(scorer, climb.best, searched.batches[::-1]):
            climb.closely()
            climb.at_a_distance(searched.dense + held_out.dense, start_is_given=start.is_given)
            announce("Trying longer drafts")
            climb.draft_more(Replays(drafter, trace, searched.prompts[:DRAFTING_PROMPTS]))
            confirmation = confirm(climb, held_out)
        complete = confirmation is None or confirmation.complete

    announce("Measuring acceptance")
    scorer.clock = Clock()
    count = REPLAYED_PROMPTS if complete else HURRIED_PROMPTS
    replays = Replays(drafter, trace, held_out.prompts[:count])
    found, alike = _with_usual_twin(climb.found, drafter, masks)
    # No config can say how the last layer is read, so the start is not blamed for that.
    before = replace(start.candidate, raw_last=found.raw_last and found.depth - 1 in found.taps)
    best = _no_worse(found, before, peaks, replays) if start.is_given else found
    acceptance, is_own = replays.acceptance(best), trace.authorship.is_own
    accepts = acceptance.length > DEAD or not is_own
    is_alive = accepts and reads_the_target(scorer, climb.best, held_out.batches)
    costs = []
    for names in _changed(before, best) if start.is_given and is_alive else ():
        if not clock.spent((1 + BUDGET_SHARE) / 2):
            costs.append(_cost(names, before, climb, replays, held_out))
    return Outcome(
        found=found,
        best=best,
        is_alive=is_alive,
        is_complete=complete,
        is_own_text=is_own,
        acceptance=acceptance,
        start_acceptance=replays.acceptance(before),
        gain=replays.difference(best, before),
        peaks=tuple(peaks),
        mask_twins=alike,
        mask_is_known=bool({found.spec.mask_token_id, *alike} & set(climb.masks.known)),
        confirmation=confirmation,
        block_ties=climb.block_ties,
        costs=tuple(costs),
        searched=searched,
        held_out=held_out,
        length=scorer.length,
        passes=scorer.passes,
    )


def _with_peaks(candidate: Candidate, peaks: Sequence[Peak]) -> Candidate:
    taps = corrected_taps(candidate.taps, peaks)
    is_raw = any(peak.is_clear and peak.last == "raw" for peak in peaks)
    return replace(candidate.but(target_layer_ids=taps), raw_last=is_raw)


def _with_usual_twin(
    found: Candidate, drafter: Drafter, usual: Sequence[int]
) -> tuple[Candidate, tuple[int, ...]]:
    """With the most usual of the masks that are all but equal to its own; and the other ones."""
    if drafter.vocabulary.mask_row is not None:
        return found, ()
    alike = [found.spec.mask_token_id, *twins(drafter, found.spec.mask_token_id)]
    token = next((token for token in usual if token in alike), alike[0])
    return found.but(mask_token_id=token), tuple(sorted(set(alike) - {token}))


def _no_worse(
    found: Candidate, given: Candidate, peaks: Sequence[Peak], replays: Replays
) -> Candidate:
    """The given config if it accepts more. Against clear peaks, its taps must do so clearly."""
    gain = replays.difference(found, given)
    if gain.is_clear and gain.value < 0:
        return given
    mended = replace(_with_peaks(given, peaks), raw_last=found.raw_last)
    return mended if replays.difference(found, mended).value < 0 else found


def _expected_passes(peaks: Sequence[Peak], searched: Sample) -> int:
    """A fit to the runs in docs/recover.md, for the progress bar."""
    raced = sum(len(peak.scores) for peak in peaks if not peak.is_clear)
    return round(8 * raced + 5 * len(searched.dense) + 45 * math.pow(len(searched.batches), 0.7))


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

"""Holding the winner against its rivals on prompts that the search did not use."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from dflash_forge.search.candidate import SEARCHED, TAPS, Candidate
from dflash_forge.search.climb import Climb
from dflash_forge.search.clock import Stopped
from dflash_forge.search.margin import Margin
from dflash_forge.search.race import CONFLICT, doubling, has_a_chance
from dflash_forge.search.sample import Batch, Sample
from dflash_forge.search.scorer import Scorer

PROOF = 3.0  # standard errors, with prompts as the observations
EARLY_PROOF = 4.0  # before all prompts are seen, since each look is another chance to err
SMALLEST_MARGIN = 0.003  # nats; less could be a quirk of these prompts, however steady
FEWEST_PROMPTS = 8
LEVEL_PROMPTS, LEVEL_Z = 16, 1.0  # a rival this close by then will hardly be beaten
ROUT_NATS, ROUT_Z = 0.05, 3.0  # a rival this far behind is scored no further
_DISTANT = ("rope_theta",)
_NEAR = tuple(name for name in SEARCHED if name not in _DISTANT)


@dataclass(eq=False)
class Trial:
    rival: Candidate
    fields: list[str]  # in which it differs from the winner
    margin: Margin | None = None  # the winner's
    beaten: bool = False
    proven: bool = False  # beaten over enough prompts to say so by itself
    closed: bool = False
    is_check: bool = False  # of a tap that the weights show, so only a conflict matters

    @property
    def keeps_level(self) -> bool:
        margin = self.margin
        is_level = margin and margin.units >= LEVEL_PROMPTS and margin.z < LEVEL_Z
        return not self.beaten and bool(self.closed or is_level)

    @property
    def conflicts(self) -> bool:
        margin = self.margin
        is_sure = margin and margin.units >= FEWEST_PROMPTS and margin.z <= -PROOF
        return bool(margin and is_sure and margin.nats < -CONFLICT)


@dataclass(frozen=True)
class Evidence:
    """On one field, or on one tap slot."""

    trials: tuple[Trial, ...]

    @property
    def runner_up(self) -> Trial | None:
        measured = [trial for trial in self.ties or self.trials if trial.margin]
        return min(
            measured, key=lambda trial: trial.margin.nats if trial.margin else 0, default=None
        )

    @property
    def ties(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.beaten]

    @property
    def is_settled(self) -> bool:
        return bool(not self.ties and self.runner_up and self.runner_up.proven)


@dataclass(frozen=True)
class Confirmation:
    fields: dict[str, Evidence]
    slots: tuple[Evidence, ...]  # of the rivals that move this slot alone
    complete: bool


def confirm(climb: Climb, held_out: Sample) -> Confirmation:
    best, scorer = climb.best, climb.scorer
    trials = _trials(best, _rivals(climb))
    fields = {name: Evidence(tuple(t for t in trials if name in t.fields)) for name in SEARCHED}
    slots = tuple(
        Evidence(tuple(trial for trial in trials if _moved(best, trial.rival) == [slot]))
        for slot in range(len(best.taps))
    )
    for slot, evidence in enumerate(slots):
        for trial in evidence.trials:
            trial.is_check = slot not in climb.open_slots and trial.rival.taps != best.taps
    complete = False
    with suppress(Stopped):
        for names, batches in ((_NEAR, held_out.batches), (_DISTANT, held_out.dense)):
            own = [trial for trial in trials if set(trial.fields) & set(names)]
            for seen in doubling(batches):
                climb.announce("Confirming on other prompts")
                _advance(scorer, best, _worth_scoring(own), seen, len(batches))
        for evidence in (*fields.values(), *slots):
            _prove_runner_up(scorer, best, evidence, held_out.batches)
        complete = True
    return Confirmation(fields, slots, complete)


def _rivals(climb: Climb) -> list[Candidate]:
    best, rivals = climb.best, climb.rivals
    found = climb.masks.rivals(best) if climb.masks.is_needed else []
    for slot in range(len(best.taps)):
        found += rivals.taps(best, slot, within=None if slot in climb.open_slots else 1)
    for kind in (
        *(rivals.named, rivals.thetas, rivals.near_thetas, rivals.scalings, rivals.rotations),
        *(rivals.embedding_scales, rivals.epsilons, rivals.layouts, rivals.windows),
    ):
        found += kind(best)
    return [*found, *rivals.windows(best, rare=True)]


def _trials(winner: Candidate, rivals: Sequence[Candidate]) -> list[Trial]:
    distinct: dict[str, Candidate] = {}
    for rival in rivals:
        distinct.setdefault(repr([rival.meaning(name) for name in SEARCHED]), rival)
    trials = (Trial(rival, rival.differences(winner)) for rival in distinct.values())
    return [trial for trial in trials if trial.fields]


def _moved(winner: Candidate, rival: Candidate) -> list[int]:
    pairs = zip(winner.layers, rival.layers, strict=True)
    return [slot for slot, (ours, theirs) in enumerate(pairs) if ours != theirs]


def _worth_scoring(trials: Sequence[Trial]) -> list[Trial]:
    """One rival that keeps level leaves a field a tie, whatever becomes of the others.

    Each tap stands alone, and its rivals may reveal a conflict.
    """
    tied = {name for trial in trials if trial.keeps_level for name in trial.fields} - {TAPS}
    return [trial for trial in trials if not trial.closed and not tied.issuperset(trial.fields)]


def _advance(
    scorer: Scorer, winner: Candidate, trials: Sequence[Trial], seen: Sequence[Batch], total: int
) -> None:
    scorer.score([trial.rival for trial in trials], seen)
    for trial in trials:
        margin = scorer.margin(winner, trial.rival, seen, by_prompt=True)
        if margin.units < FEWEST_PROMPTS:
            trial.margin = margin = scorer.margin(winner, trial.rival, seen)
            trial.closed = trial.beaten = margin.nats > ROUT_NATS and margin.z > ROUT_Z
            continue
        trial.margin = margin
        bar = PROOF if len(seen) == total else EARLY_PROOF
        trial.proven = trial.beaten = margin.nats >= SMALLEST_MARGIN and margin.z >= bar
        hopeless = not has_a_chance(margin, PROOF, len(seen) / total, SMALLEST_MARGIN)
        trial.closed = margin.nats > -CONFLICT if trial.is_check else trial.beaten or hopeless


def _prove_runner_up(
    scorer: Scorer, winner: Candidate, evidence: Evidence, batches: Sequence[Batch]
) -> None:
    """A rival that was routed on one batch gives no margin worth reporting."""
    tried: list[Trial] = []
    while not evidence.ties and (trial := evidence.runner_up) and not trial.proven:
        if trial in tried:
            return  # too few prompts to prove anything
        tried.append(trial)
        for seen in doubling(batches, FEWEST_PROMPTS // 2):
            _advance(scorer, winner, [trial], seen, len(batches))
            if trial.closed:
                break

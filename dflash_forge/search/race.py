"""Choosing among readings on as few tokens as it takes, and confirming the winner on others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, inf, sqrt

from dflash_forge.drafters.reading import Reading
from dflash_forge.search.rivals import SEARCHED, TAPS, differences
from dflash_forge.search.smooth_score import Batches, Fold, Margin, SmoothScorer

# Standard errors by which a rival must win. An unusual value needs real evidence.
ANY, SOME, STRONG = 0.0, 1.0, 3.0
DROPPED_AT = 2.5  # standard errors behind
DECIDED_AT = 3.5
FINALISTS = 2
NEGLIGIBLE = 0.0005  # nats
# On text unlike its training data, a drafter can gain a little from a value that it never had, and
# gain it steadily. So drafter passes overrule what the weights show only by this many nats.
CONFLICT = 0.03

PROOF = 3.0  # standard errors, with prompts as the observations
EARLY_PROOF = 4.0  # before all prompts are seen, since each look is another chance to err
SMALLEST_MARGIN = 0.003  # nats; less could be a quirk of these prompts, however steady
FEWEST_PROMPTS = 8
LEVEL_PROMPTS, LEVEL_Z = 16, 1.0  # a rival this close by then will hardly be beaten
ROUT_NATS, ROUT_Z = 0.05, 3.0  # a rival this far behind is scored no further


def doubling(batches: Batches, first: int = 1) -> Iterator[Batches]:
    """Ever longer starts of `batches`, ending with all of them."""
    count = first
    while count * 1.25 < len(batches):
        yield batches[:count]
        count *= 2
    yield batches


def race(
    scorer: SmoothScorer,
    holder: Reading,
    rivals: Sequence[Reading],
    batches: Batches,
    *,
    bar: float,
    least: float = 0.0,
    first: int = 1,
    by_hits: bool = False,
) -> Reading:
    """The best rival if it wins by `bar` standard errors and `least` nats, or else `holder`.

    Successive halving: poor rivals are dropped on few tokens, and close ones get the rest. Of
    rivals that behave alike, the first is taken.
    """
    least = max(least, 0.0 if by_hits else NEGLIGIBLE)
    margin = partial(scorer.margin, by_hits=by_hits)
    distinct = {scorer.key(holder): holder}
    for rival in rivals:
        distinct.setdefault(scorer.key(rival), rival)
    field = list(distinct.values())[1:]
    for seen in doubling(batches, first):
        if not field:
            return holder
        scorer.score([holder, *field], seen)
        gains = [(margin(rival, holder, seen), rival) for rival in field]
        gains.sort(key=lambda pair: -pair[0].nats)
        gain, leader = gains[0]
        field = [
            rival
            for own, rival in gains[: max(FINALISTS, ceil(len(gains) / 3))]
            if has_a_chance(own, bar, len(seen) / len(batches), least)
            and margin(leader, rival, seen).z < DROPPED_AT
        ]
        if len(field) == 1 and field[0] is leader and gain.nats > DECIDED_AT * gain.error + least:
            return leader
    return leader if field and gain.nats > least and gain.z > bar else holder


def reads_the_target(scorer: SmoothScorer, reading: Reading, batches: Batches) -> bool:
    """Whether the drafter does better with the target's features than with misplaced ones.

    Only all the batches can say no: on repetitive text, a few show little difference.
    """
    return any(scorer.over_control(reading, seen).z > DECIDED_AT for seen in doubling(batches, 4))


def has_a_chance(gain: Margin, bar: float, share_seen: float, least: float) -> bool:
    """Whether a hopeful estimate of the gain would clear the bar once all batches are seen."""
    if gain.units < 2:
        return True
    hopeful = gain.nats + DROPPED_AT * gain.error * sqrt(1 - share_seen)
    return hopeful > max(least, bar * gain.error * sqrt(share_seen))


class Trial:
    """A winner against one rival, on prompts that did not choose it."""

    def __init__(self, winner: Reading, rival: Reading) -> None:
        self.winner, self.rival, self.fields = winner, rival, differences(winner, rival)
        self.margin = Margin(inf, inf, 0)  # the winner's, once there are units behind it
        self.beaten = self.closed = False
        self.proven = False  # beaten over enough prompts to say so by itself
        self.is_check = False  # of a tap that the weights show, so only a conflict matters

    @property
    def keeps_level(self) -> bool:
        is_level = self.margin.units >= LEVEL_PROMPTS and self.margin.z < LEVEL_Z
        return not self.beaten and (self.closed or is_level)

    @property
    def conflicts(self) -> bool:
        margin = self.margin
        return margin.units >= FEWEST_PROMPTS and margin.z <= -PROOF and margin.nats < -CONFLICT

    def advance(self, scorer: SmoothScorer, seen: Batches, total: int) -> None:
        self.margin = margin = scorer.margin(self.winner, self.rival, seen, by_prompt=True)
        if margin.units < FEWEST_PROMPTS:
            self.margin = margin = scorer.margin(self.winner, self.rival, seen)
            self.closed = self.beaten = margin.nats > ROUT_NATS and margin.z > ROUT_Z
            return
        bar = PROOF if len(seen) == total else EARLY_PROOF
        self.proven = self.beaten = margin.nats >= SMALLEST_MARGIN and margin.z >= bar
        hopeless = not has_a_chance(margin, PROOF, len(seen) / total, SMALLEST_MARGIN)
        self.closed = margin.nats > -CONFLICT if self.is_check else self.beaten or hopeless


@dataclass(frozen=True)
class Trials:
    """A winner against all its rivals, or against those of one field or tap."""

    trials: tuple[Trial, ...] = ()

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.trials)

    def __len__(self) -> int:
        return len(self.trials)

    def on(self, name: str) -> Trials:
        return Trials(tuple(each for each in self if name in each.fields))

    def on_slot(self, slot: int) -> Trials:
        return Trials(tuple(t for t in self if t.rival.layers[slot] != t.winner.layers[slot]))

    @property
    def ties(self) -> list[Trial]:
        """The closest first."""
        return sorted((t for t in self if not t.beaten), key=lambda trial: trial.margin.nats)

    @property
    def runner_up(self) -> Trial | None:
        scored = (trial for trial in self.ties or self if trial.margin.units)
        return min(scored, key=lambda trial: trial.margin.nats, default=None)

    @property
    def is_settled(self) -> bool:
        return bool(not self.ties and self.runner_up and self.runner_up.proven)


def confirm(scorer: SmoothScorer, trials: Trials, fold: Fold, on_round: Callable[[], None]) -> None:
    """Advances the trials in place, so that what a stopped search has scored is kept."""
    distant = trials.on("rope_theta")  # it changes few predictions, so every position is scored
    near = [trial for trial in trials if trial not in distant and not trial.closed]
    for group, batches in ((near, fold.batches), (distant, fold.dense)):
        for seen in doubling(batches):
            on_round()
            # One rival that keeps level leaves a field a tie. A tap's rivals may show a conflict.
            tied = {name for trial in group if trial.keeps_level for name in trial.fields} - {TAPS}
            running = [t for t in group if not t.closed and not tied.issuperset(t.fields)]
            scorer.score([trial.rival for trial in running], seen)
            for trial in running:
                trial.advance(scorer, seen, len(batches))
    slots = range(len(scorer.model.spec.target_layer_ids))
    for group in (*map(trials.on, SEARCHED), *map(trials.on_slot, slots)):
        _prove_runner_up(scorer, group, fold.batches)


def _prove_runner_up(scorer: SmoothScorer, trials: Trials, batches: Batches) -> None:
    """A rival that was routed on one batch gives no margin worth reporting."""
    tried: list[Trial] = []
    while not trials.ties and (trial := trials.runner_up) and not trial.proven:
        if trial in tried:
            return  # too few prompts to prove anything
        tried.append(trial)
        for seen in doubling(batches, FEWEST_PROMPTS // 2):
            trial.advance(scorer, seen, len(batches))
            if trial.closed:
                break

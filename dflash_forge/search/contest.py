"""smoke's test of a config: a race against its nearest rivals, on the text that it has read.

A replay of every rival would cost more than the target did. So each drafts short blocks from a
sample of anchors, and is dropped once it can no longer gain much. The middle of each reply chooses
one rival, and the rest of the replies must confirm it. So one claim is tested, however many race.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import exp, inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dflash_forge.core.progress import Progress
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.excerpt import MOST_TEXTS
from dflash_forge.measure.intervals import half_width, ratio_errors
from dflash_forge.measure.replay import groups, replay
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.score import Score
from dflash_forge.measure.trace import Trace
from dflash_forge.rules.case import Case
from dflash_forge.rules.rivalry import LARGE_LOSS, SMALL_LOSS, Contest, RivalOutcome, TriedRival
from dflash_forge.search.fingerprint import Directions
from dflash_forge.search.nearest_rivals import NearestRivals
from dflash_forge.search.rivals import (
    SHORT_WINDOWS,
    USUAL_BLOCKS,
    distinct,
)
from dflash_forge.search.smooth_score import SHORT_BLOCK, Anchors, SmoothScorer
from dflash_forge.search.taps import corrected_taps
from dflash_forge.targets.weights import quiet_transformers

FEWEST_PROMPTS = 3
FEWEST_ANCHORS = 10  # of a reply
ANCHORS = 48  # of one reply
GLANCE = 16  # anchors in all, for the first look
# A gain lies in a few anchors, which a small sample can miss. So each round widens its intervals.
CAUTION = (2.5, 1.6, 1.2, 1.0)
LEAST_LOSS = 0.03  # a true config can lose less than this to a rival, by a quirk of the text
LEAST_REPLAYED = 0.01  # a steady gain can still be next to nothing
RARE_HANDICAP = 0.02
# How often a longer block's further drafts are accepted, over how often its earlier ones are.
UNTRAINED, TRAINED = 0.8, 0.9

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Gain:
    """The logarithm of a rival's acceptance length over the config's, with its 95% interval."""

    value: float = 0.0
    half: float = inf

    @property
    def loss_at_most(self) -> float:
        return 1 - exp(-self.value - self.half)


@dataclass
class _Entrant:
    reading: Reading
    changes: dict[str, Any]
    gain: _Gain = _Gain()  # on all the anchors that it has drafted from

    @property
    def field(self) -> str:
        return next(iter(self.changes))

    @property
    def promise(self) -> float:
        """A short window ties with a long one on short text, and would cost on longer."""
        is_rare = self.changes.get("sliding_window") in SHORT_WINDOWS
        return self.gain.value - is_rare * RARE_HANDICAP

    def estimated(self, own_length: float) -> TriedRival:
        at_most = self.gain.loss_at_most
        outcome: RivalOutcome = "no better" if at_most < LARGE_LOSS else "undecided"
        return TriedRival(
            field=self.field,
            value=self.changes[self.field],
            changes=self.changes,
            acceptance_length=max(1.0, own_length * exp(self.gain.value)),
            replayed=False,
            loss_at_most=max(0.0, at_most),
            outcome="worse" if at_most < 0 else outcome,
        )


@quiet_transformers()  # it logs remarks on rival RoPE settings, which are not the user's
def contest(
    case: Case, reading: Reading, runner: Runner, score: Score, directions: Directions | None = None
) -> Contest:
    """`score` is the reading's own on the whole text."""
    trace = runner.excerpt
    steps = _steps_by_prompt(trace, score) if trace else {}
    if not trace or len(prompts := list(steps)) < FEWEST_PROMPTS:
        return Contest(lacks="prompts" if trace else "disk")
    model = runner.load(reading)
    assert isinstance(model, DFlashModel)
    scorer, nearest = (
        SmoothScorer(model, trace, prompts),
        NearestRivals(case, reading, runner, trace, directions),
    )
    taps, peaks = reading.config.target_layer_ids, nearest.peaks
    is_contradicted = any(x.is_clear and x.tap != tap for tap, x in zip(taps, peaks, strict=False))
    taps_read = corrected_taps(taps, peaks) if is_contradicted else None
    rivals = distinct(reading, nearest.rivals(scorer.length), scorer.key)
    entrants = [_Entrant(each, each.changes_from(reading)) for each in rivals]
    best, is_confirmed = _Race(reading, scorer, steps, score, runner.progress).run(entrants)

    @cache
    def replayed(each: Reading) -> Score:
        is_held = set(each.layers) <= set(runner.trace.layers)
        if each == reading and is_held and len(prompts) == len(score.prompts):
            return runner.score(reading)  # not `score`, whose drafts may have been sampled
        return replay(runner.load(each), trace, each.layers, prompts, runner.progress)

    tried = [each.estimated(score.length) for each in entrants if each is not best]
    if best:
        rival, ratio = best.estimated(score.length), replayed(best.reading).length
        ratio /= replayed(reading).length
        tried.append(_settled(rival, score.length, ratio, LEAST_LOSS, is_confirmed))
    tried += _longer_block(reading, score, replayed)
    tried.sort(key=lambda each: (each.outcome != "better", -each.acceptance_length))
    return Contest(
        tuple(tried), len(prompts), taps_read, None if nearest.has_every_layer else "layers"
    )


def _settled(
    rival: TriedRival, own_length: float, ratio: float, least: float, is_confirmed: bool
) -> TriedRival:
    """After its replay, which gave `ratio` times the config's length."""
    rival, loss = replace(rival, acceptance_length=own_length * ratio, replayed=True), 1 - 1 / ratio
    if is_confirmed and loss > least:
        return replace(rival, outcome="better")
    if loss > max(least, SMALL_LOSS):
        return replace(rival, outcome="undecided", loss_at_most=max(loss, rival.loss_at_most))
    return rival


def _longer_block(
    reading: Reading, score: Score, replayed: Callable[[Reading], Score]
) -> Iterator[TriedRival]:
    """It gains by its further drafts alone, so only a replay can judge it.

    A good drafter gets some right even past the block that it learned. So it is a rival only if
    those drafts are accepted about as often as the earlier ones.
    """
    shares = score.acceptance.per_position
    size = next((size for size in USUAL_BLOCKS if size > reading.config.block_size), None)
    if not size or shares[-1] < SMALL_LOSS:
        return
    own, longer = replayed(reading), replayed(reading.changed(block_size=size))
    reached, drafts = (longer.steps, *longer.acceptance.reached), len(shares)
    next_two = reached[drafts : drafts + 3]
    further = sum(next_two[1:]) / max(sum(next_two[:-1]), 1)
    earlier = sum(reached[1 : drafts + 1]) / sum(reached[:drafts])
    if further >= UNTRAINED * earlier:
        ratio, changes = longer.length / own.length, {"block_size": size}
        at_most = max(0, 1 - 1 / ratio)
        rival = TriedRival("block_size", size, changes, 0, True, at_most, "no better")
        gains = np.log([a.length / b.length for a, b in zip(longer, own, strict=True)])
        is_confirmed = further >= TRAINED * earlier and _is_steady(gains)
        yield _settled(rival, score.length, ratio, SMALL_LOSS, is_confirmed)


class _Race:
    def __init__(
        self,
        reading: Reading,
        scorer: SmoothScorer,
        steps: dict[int, int],
        score: Score,
        progress: Progress,
    ) -> None:
        self.reading, self.scorer = reading, scorer
        self.groups = list(groups(scorer.trace, list(steps)))
        self.prompts = [index for group in self.groups for index in group]
        self.weights = np.array([steps[index] for index in self.prompts])
        self.progress, self.leverage = progress, _leverage(score)
        self._lengths: dict[tuple[str, Anchors], Floats] = {}

    def run(self, entrants: list[_Entrant]) -> tuple[_Entrant | None, bool]:
        """The best rival, if it is worth a replay; and whether the first choice was confirmed."""
        rounds, running = self._rounds(), entrants
        for count in range(1, len(rounds)):
            self._advance(running, rounds[:count])
            running = [each for each in running if each.gain.loss_at_most >= SMALL_LOSS]
        leader = max(running or entrants, key=lambda each: each.promise)
        is_confirmed = False
        if leader.gain.value > LEAST_REPLAYED:
            self._advance([leader], rounds)
            is_confirmed = _is_steady(self._gains(leader, rounds[-1:]))
        if is_confirmed and leader.gain.value > SMALL_LOSS:  # then only a better one is of interest
            running = [x for x in running if x.gain.value + x.gain.half > leader.gain.value]
        self._advance(running, rounds)
        best = max([leader, *running], key=lambda each: each.promise)
        is_worth_it = best.gain.value > (LEAST_REPLAYED if is_confirmed else LEAST_LOSS)
        return (best if is_worth_it else None), is_confirmed

    def _rounds(self) -> list[list[Anchors]]:
        """Three that take ever more of each reply's middle third, and one for its outer thirds."""
        parts = []
        for index in self.prompts:
            text = self.scorer.trace.texts[index]
            reply = range(text.prompt_length, len(text.tokens) - 1)
            anchors = reply[:: -(-len(reply) // ANCHORS)]
            middle = anchors[len(anchors) // 3 : -(len(anchors) // 3)]
            mixed = random.Random(index).sample(middle, len(middle))
            first = max(1, min(GLANCE // len(self.prompts), (len(middle) - 1) // 3))
            outer = [at for at in anchors if at not in middle]
            parts.append((mixed[:first], mixed[first : 3 * first], mixed[3 * first :], outer))
        rounds = (dict(zip(self.prompts, each, strict=True)) for each in zip(*parts, strict=True))
        return [
            [Anchors(tuple(group), tuple(tuple(part[i]) for i in group)) for group in self.groups]
            for part in rounds
        ]

    def _advance(self, entrants: Sequence[_Entrant], rounds: list[list[Anchors]]) -> None:
        for done, each in enumerate(entrants):
            self.progress(f"Racing rival configs, round {len(rounds)}", done, len(entrants))
            gains = self._gains(each, rounds)
            # Prompts are the observations, and weigh by their steps, as in the pooled length.
            gain, errors = ratio_errors(list(zip(gains * self.weights, self.weights, strict=True)))
            caution = 1.0 if _is_steady(-gains) else CAUTION[len(rounds) - 1]
            each.gain = _Gain(float(gain), caution * half_width(errors))

    def _gains(self, entrant: _Entrant, rounds: list[list[Anchors]]) -> Floats:
        """On each prompt."""
        pair, leverage = [entrant.reading, self.reading], 1.0
        if entrant.field != "block_size":
            block = min(SHORT_BLOCK, self.reading.config.block_size)
            pair, leverage = [each.changed(block_size=block) for each in pair], self.leverage
        theirs, ours = (sum(self._expected(each, part) for part in rounds) for each in pair)
        return np.asarray(leverage * np.log(theirs / ours))

    def _expected(self, reading: Reading, batches: list[Anchors]) -> Floats:
        key = self.scorer.key(reading)
        for batch in batches:
            if (key, batch) not in self._lengths:
                self._lengths[key, batch] = self.scorer.expected_lengths(reading, batch)
        return np.concatenate([self._lengths[key, batch] for batch in batches])


def _is_steady(gains: Floats) -> bool:
    """Whether they are clearly above 0. By their roots, or one large gain would hide the others."""
    roots = np.sign(gains) * np.sqrt(np.abs(gains))
    return bool(roots.mean() > half_width(list((roots - roots.mean()) / len(roots))))


def _leverage(score: Score) -> float:
    """How much more a whole block gains than a short one, when every draft gets a bit likelier."""

    def mean_position(shares: Sequence[float]) -> float:
        return sum(at * share for at, share in enumerate(shares, 1)) / (1 + sum(shares))

    shares = score.acceptance.per_position
    short = mean_position(shares[: SHORT_BLOCK - 1])
    return mean_position(shares) / short if short else 1.0


def _steps_by_prompt(trace: Trace, score: Score) -> dict[int, int]:
    """For the trace's texts that the score counts, each once, unless they are very short."""
    steps = {each.key: each.counts.steps for each in score.prompts if not each.is_degenerate}
    usable = [
        (index, count)
        for index, text in enumerate(trace.texts)
        if len(text.reply) > FEWEST_ANCHORS and (count := steps.pop(text.prompt.key, 0))
    ]
    return dict(usable[:MOST_TEXTS])

"""smoke's test of a config: a race against its nearest rivals, on the text that it has read.

A replay of every rival would cost more than the target did. So each drafts short blocks from a
sample of anchors, and is dropped once it can no longer gain much. The middle of each reply chooses
one rival, and the rest of the replies must confirm it. So one claim is tested, however many race.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import exp, inf, log

import numpy as np
from numpy.typing import NDArray

from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.evaluator import Evaluator
from dflash_forge.measure.excerpt import MOST_TEXTS
from dflash_forge.measure.replay import groups, replay
from dflash_forge.measure.score import Score, half_width, ratio_errors
from dflash_forge.measure.trace import Trace, every_layer
from dflash_forge.rules.case import Case
from dflash_forge.rules.rivalry import LARGE_LOSS, SMALL_LOSS, Contest, RivalOutcome, TriedRival
from dflash_forge.search.fingerprint import read_taps
from dflash_forge.search.masks import Masks
from dflash_forge.search.rivals import (
    MASK,
    TAPS,
    Rivals,
    differences,
    distinct,
    starting_point,
    stated,
)
from dflash_forge.search.smooth_score import SHORT_BLOCK, Anchors, SmoothScorer
from dflash_forge.search.taps import Peak, corrected_taps, likeliest_taps
from dflash_forge.targets.weights import quiet_transformers

FEWEST_PROMPTS, FEWEST_ANCHORS = 3, 6  # the second of each reply
ANCHORS = 48  # of one reply
GLANCE = 16  # anchors in all, for the first look
FC_ROWS = 1024  # enough to read the taps from
LEAST_LOSS = 0.03  # a true config can lose less than this to a rival, by a quirk of the text
LEAST_BLOCK_LOSS = 0.08  # a drafter may get a few drafts right past the block that it learned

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
    changes: dict[str, object]
    gain: _Gain = _Gain()  # on all the anchors that it has drafted from

    @property
    def field(self) -> str:
        return next(iter(self.changes))

    @property
    def least_loss(self) -> float:
        return LEAST_BLOCK_LOSS if self.field == "block_size" else LEAST_LOSS

    @property
    def promise(self) -> float:
        return self.gain.value + log(1 - self.least_loss)


@quiet_transformers()  # it logs remarks on rival RoPE settings, which are not the user's
def contest(case: Case, reading: Reading, evaluator: Evaluator, score: Score) -> Contest:
    """`score` is the reading's own on the whole text."""
    trace = evaluator.excerpt
    steps = _steps_by_prompt(trace, score) if trace else {}
    prompts = list(steps)
    if not trace or len(prompts) < FEWEST_PROMPTS:
        return Contest(lacks="prompts" if trace else "disk")
    model, peaks = evaluator.load(reading), _peaks(reading, evaluator, trace)
    assert isinstance(model, DFlashModel)
    race = _Race(reading, SmoothScorer(model, trace, prompts), steps, score, evaluator)
    rivals = [*_rival_taps(reading, peaks), *_other_rivals(case, reading, evaluator, race.scorer)]
    rivals = [each for each in rivals if set(each.layers) <= set(trace.layers)]
    entrants = [
        _Entrant(rival, _changes(reading, rival))
        for rival in distinct(reading, rivals, race.scorer.key)
    ]
    best, is_confirmed = race.run(entrants)

    taps = reading.config.target_layer_ids
    read = corrected_taps(taps, peaks) if peaks and _contradict(taps, peaks) else None
    tried = {id(each): _tried(each, score.length) for each in entrants}
    if best:
        own = replay(model, trace, reading.layers, prompts, evaluator.progress)
        other = replay(evaluator.load(best.reading), trace, best.reading.layers, prompts)
        loss = 1 - own.length / other.length
        # Where fc itself names the rival's taps, any loss is reason enough.
        least = 0 if best.changes.get(TAPS, ()) == read else best.least_loss
        outcome = tried[id(best)].outcome
        if loss > least:
            is_open = loss >= max(least, SMALL_LOSS)
            outcome = "better" if is_confirmed else "undecided" if is_open else outcome
        length = score.length / (1 - loss)
        tried[id(best)] = replace(
            tried[id(best)], acceptance_length=length, replayed=True, outcome=outcome
        )
    ranked = sorted(tried.values(), key=lambda each: (not each.replayed, -each.acceptance_length))
    has_layers = set(every_layer(reading.config.num_target_layers)) <= set(trace.layers)
    return Contest(tuple(ranked), len(prompts), read, None if has_layers else "layers")


class _Race:
    def __init__(
        self,
        reading: Reading,
        scorer: SmoothScorer,
        steps: dict[int, int],
        score: Score,
        evaluator: Evaluator,
    ) -> None:
        self.reading, self.scorer = reading, scorer
        self.groups = list(groups(scorer.trace, list(steps)))
        self.prompts = [index for group in self.groups for index in group]
        self.weights = np.array([steps[index] for index in self.prompts])
        self.progress, self.leverage = evaluator.progress, _leverage(score)
        self._lengths: dict[tuple[str, Anchors], Floats] = {}

    def run(self, entrants: list[_Entrant]) -> tuple[_Entrant | None, bool]:
        """The best rival that gains at all, and whether the choice of one was confirmed."""
        glance, middle, rest = self._rounds()
        running = entrants
        for seen in ([glance], [glance, middle]):
            self._advance(running, seen)
            running = [each for each in running if each.gain.loss_at_most >= SMALL_LOSS]
        leader = max(running or entrants, key=lambda each: each.promise)
        is_confirmed = False
        if leader.gain.value > 0:
            self._advance([leader], [glance, middle, rest])
            is_confirmed = _is_steady(self._gains(leader, [rest]))
        if is_confirmed and leader.promise > 0:  # then only a better one is of interest
            running = [x for x in running if x.gain.value + x.gain.half > leader.gain.value]
        self._advance(running, [glance, middle, rest])
        best = max([leader, *running], key=lambda each: each.promise)
        return (best if best.gain.value > 0 else None), is_confirmed

    def _rounds(self) -> list[list[Anchors]]:
        """A few anchors from the middle third of each reply, its others, and the outer thirds."""
        trace, parts = self.scorer.trace, {}
        for index in self.prompts:
            text = trace.texts[index]
            reply = range(text.prompt_length, len(text.tokens) - 1)
            anchors = reply[:: -(-len(reply) // ANCHORS)]
            middle = anchors[len(anchors) // 3 : -(len(anchors) // 3)]
            step = max(2, len(middle) * len(self.prompts) // GLANCE)
            glance = middle[min(step, len(middle)) // 2 :: step]
            others = [at for at in middle if at not in glance]
            parts[index] = glance, others, [at for at in anchors if at not in middle]
        return [
            [
                Anchors(tuple(group), tuple(tuple(parts[index][part]) for index in group))
                for group in self.groups
            ]
            for part in range(3)
        ]

    def _advance(self, entrants: Sequence[_Entrant], rounds: list[list[Anchors]]) -> None:
        for done, each in enumerate(entrants):
            self.progress(f"Racing rival configs, round {len(rounds)}", done, len(entrants))
            # Prompts are the observations, and weigh by their steps, as in the pooled length.
            parts = zip(self._gains(each, rounds) * self.weights, self.weights, strict=True)
            gain, errors = ratio_errors(list(parts))
            each.gain = _Gain(float(gain), half_width(errors))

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
    keys = [each.key for each in Score.of_steps(trace.texts, [()] * len(trace.texts), 0).prompts]
    usable = [
        (index, count)
        for index, text in enumerate(trace.texts)
        if len(text.reply) > FEWEST_ANCHORS and (count := steps.pop(keys[index], 0))
    ]
    return dict(usable[:MOST_TEXTS])


def _peaks(reading: Reading, evaluator: Evaluator, trace: Trace) -> Sequence[Peak]:
    with suppress(ForgeError):  # the trace lacks a layer
        trace.require_layers(every_layer(reading.config.num_target_layers))
        return read_taps(reading.checkpoint, evaluator, trace, FC_ROWS).peaks
    return ()


def _contradict(taps: Sequence[int], peaks: Sequence[Peak]) -> bool:
    return any(peak.is_clear and peak.tap != tap for tap, peak in zip(taps, peaks, strict=True))


def _rival_taps(reading: Reading, peaks: Sequence[Peak]) -> Iterator[Reading]:
    """No key says how the last layer is read, so taps that reach it are tried both ways."""
    own, last = reading.config.target_layer_ids, reading.config.num_target_layers - 1
    read = [corrected_taps(own, peaks), likeliest_taps(peaks)] if peaks else []
    shifted = [tuple(min(max(tap + step, 0), last) for tap in own) for step in (-1, 1)]
    for taps in (own, *read, *shifted):
        if len(set(taps)) == len(taps) and min(taps) >= 0:
            for is_raw in (reading.raw_last_tap, not reading.raw_last_tap):
                yield reading.changed(target_layer_ids=taps, raw_last_tap=is_raw)


def _other_rivals(
    case: Case, reading: Reading, evaluator: Evaluator, scorer: SmoothScorer
) -> list[Reading]:
    masks = Masks(scorer.model, starting_point(case).masks, evaluator.embedding_rows(reading))
    rivals = Rivals(reading, case.require_target(), scorer.length)
    return rivals.each(MASK, masks.rivals(reading.config.mask_token_id)) + rivals.usual()


def _changes(reading: Reading, rival: Reading) -> dict[str, object]:
    """By flat name. A layer's causality follows from its type, and then needs no key of its own."""
    names = [n for n in differences(reading, rival) if stated(reading, n) != stated(rival, n)]
    changes: dict[str, object] = {name: stated(rival, name) for name in names}
    if rival.raw_last_tap != reading.raw_last_tap:
        changes["raw_last_tap"] = rival.raw_last_tap
    return changes


def _tried(entrant: _Entrant, own_length: float) -> TriedRival:
    gain = entrant.gain
    outcome: RivalOutcome = "no better" if gain.loss_at_most < LARGE_LOSS else "undecided"
    return TriedRival(
        field=entrant.field,
        value=entrant.changes[entrant.field],
        changes=entrant.changes,
        acceptance_length=max(1.0, own_length * exp(gain.value)),
        replayed=False,
        loss_at_most=max(0.0, gain.loss_at_most),
        outcome="worse" if gain.loss_at_most < 0 else outcome,
    )

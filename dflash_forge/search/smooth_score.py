"""Racing readings by a smooth score: cross-entropy of the target's tokens at the first drafts.

Acceptance moves in steps and hardly at all for a dead drafter; this shows every small gain.
Drafters are overconfident off their training text, so a wrong config can lower the plain
cross-entropy just by blurring the logits. Each side of a comparison is therefore taken at its own
best temperature, by one Newton step from the slope and curvature that are stored with its loss.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import ceil, copysign, inf, sqrt

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.trace import Trace
from dflash_forge.search.budget import MOST_PROMPTS, USUAL_PROMPTS, Stopped
from dflash_forge.search.rivals import behaviour, distinct

ANCHORS = 32  # of one prompt in one batch
PASSES = 3  # each scores another third of a reply's positions
HELD_OUT = (1, 3)  # of every five prompts
POSITIONS = 5
SHORT_BLOCK = 4  # its three drafts carry most of the evidence, at a fraction of the cost
DECAY = 0.6  # a draft counts only if all before it were accepted
RUNS = 4  # of neighbouring anchors, per prompt and batch
LARGEST_STEP = 0.5  # of the temperature's inverse; a parabola is no guide further out
FEWEST_TOKENS = 512
CACHED_BYTES = 128 << 20

# Standard errors by which a rival must win. An unusual value needs real evidence.
ANY, SOME, STRONG = 0.0, 1.0, 3.0
DROPPED_AT = 2.5  # standard errors behind
DECIDED_AT = 3.5
FINALISTS = 2
NEGLIGIBLE = 0.0005  # nats
# On text unlike its training data, a drafter can gain a little from a value that it never had, and
# gain it steadily. So drafter passes overrule what the weights show only by this many nats.
CONFLICT = 0.03


@dataclass(frozen=True)
class Anchors:
    """One batch: prompts of the trace, and for each the positions that blocks are drafted from."""

    prompts: tuple[int, ...]
    positions: tuple[Sequence[int], ...]


Batches = Sequence[Anchors]


@dataclass(frozen=True)
class Fold:
    """Some prompts, in batches whose order visits every one before it returns to any."""

    prompts: tuple[int, ...]
    batches: tuple[Anchors, ...]
    dense: tuple[Anchors, ...]  # those, and the other passes too


def split(trace: Trace, count: int, *, on_cpu: bool) -> tuple[Fold, Fold]:
    """Of the first `count` prompts, some to search on and the others to confirm on."""
    rows = 2 if on_cpu else 4
    passes = 1 if on_cpu and count < MOST_PROMPTS else PASSES

    def positions(index: int, offset: int) -> range:
        text = trace.texts[index]
        reply = range(text.prompt_length, len(text.tokens) - 1)
        return reply[offset :: max(PASSES, -(-len(reply) // ANCHORS))]

    def fold(prompts: tuple[int, ...]) -> Fold:
        groups = [prompts[at : at + rows] for at in range(0, len(prompts), rows)]
        dense = tuple(
            Anchors(group, tuple(positions(index, offset) for index in group))
            for offset in range(PASSES)
            for group in groups
        )
        return Fold(prompts, dense[: passes * len(groups)], dense)

    by_prompt = {
        tuple(text.tokens[: text.prompt_length]): index
        for index, text in enumerate(trace.texts.items[:count])
        if len(text.reply) > PASSES
    }
    held_out = tuple(index for at, index in enumerate(by_prompt.values()) if at % 5 in HELD_OUT)
    if len(held_out) < 2:
        raise ForgeError(
            "trace-too-small",
            f"The text holds {len(by_prompt)} distinct prompt(s) with a real reply; "
            f"a search needs at least 4, and does best with {USUAL_PROMPTS} or more.",
            "Give more text, or let recover ask its own questions. --only taps needs less.",
        )
    return fold(tuple(i for i in by_prompt.values() if i not in held_out)), fold(held_out)


@dataclass(frozen=True)
class Margin:
    """How much better one reading predicts than another, in nats per token or in hits."""

    nats: float
    error: float  # one standard error
    units: int  # independent observations behind it

    @property
    def z(self) -> float:
        if self.error:
            return self.nats / self.error
        return copysign(inf, self.nats) if self.nats else 0.0


# Weighted sums [loss slope curvature hits weight, runs, draft positions].
Losses = NDArray[np.float64]


def compare(
    first: Losses, second: Losses, prompts: Sequence[int] = (), *, by_hits: bool = False
) -> Margin:
    """Positive if `first` is better, on the draft positions that both have.

    Runs of one prompt are not quite independent: good enough to steer by, while whatever is
    reported gives each run's prompt. Hits are bounded, so unlike the cross-entropy they are not
    swamped by tokens that neither reading could have drafted.
    """
    first, second = first[..., : second.shape[2]], second[..., : first.shape[2]]
    gains = (first[3] - second[3]).sum(1) if by_hits else _tempered(second) - _tempered(first)
    weights = first[4].sum(1)
    if prompts:
        gains, weights = np.bincount(prompts, gains), np.bincount(prompts, weights)
    gains, weights = gains[weights > 0], weights[weights > 0]
    if (units := len(weights)) < 2:
        return Margin(float(gains.sum() / weights.sum()) if units else 0.0, inf, units)
    mean = gains.sum() / weights.sum()
    variance = np.square(gains - mean * weights).sum() * units / (units - 1)
    return Margin(float(mean), float(np.sqrt(variance) / weights.sum()), units)


def _tempered(losses: Losses) -> Losses:
    """Each run's loss at the best temperature of each position."""
    loss, slope, curvature = losses[:3]
    step = np.clip(-slope.sum(0) / (curvature.sum(0) + 1e-12), -LARGEST_STEP, LARGEST_STEP)
    return np.asarray((loss + step * slope + step**2 / 2 * curvature).sum(1))


class SmoothScorer:
    """Scores readings of one drafter on some prompts of a trace, and remembers what it scored."""

    def __init__(self, model: DFlashModel, trace: Trace, prompts: Sequence[int]) -> None:
        self.model, self.trace, self.device = model, trace, model.fc.weight.device
        self.length = max(len(trace.texts[index].tokens) for index in prompts)
        self.sharpness = 1.0  # the inverse of the temperature
        self.passes = 0  # of the drafter over a batch
        self.must_stop: Callable[[], bool] = lambda: False  # asked before each pass
        self._losses: dict[tuple[str, Anchors, bool], Losses] = {}
        self._models: dict[str, DFlashModel] = {}  # they share one set of weights
        self._reduce_head(prompts)
        # fc is linear, so moving one tap leaves the other slots' products as they were.
        self._slots = model.fc.weight.chunk(len(model.config.target_layer_ids), dim=1)
        size = 4 * self.length * model.fc.out_features * model.fc.weight.itemsize
        project = partial(SmoothScorer._project, weakref.proxy(self))  # a cycle would hold the GPU
        self._product = lru_cache(max(2 * len(self._slots), CACHED_BYTES // size))(project)

    def key(self, reading: Reading) -> str:
        return behaviour(reading, self.length)

    def margin(
        self,
        first: Reading,
        second: Reading,
        batches: Batches,
        *,
        by_prompt: bool = False,
        by_hits: bool = False,
    ) -> Margin:
        """Positive if `first` is better."""
        runs = [index for batch in batches for index in batch.prompts for _ in range(RUNS)]
        ours, theirs = self.score([first, second], batches)
        return compare(ours, theirs, runs if by_prompt else (), by_hits=by_hits)

    def over_control(self, reading: Reading, batches: Batches) -> Margin:
        """Over itself with the target's features at the wrong positions."""
        (ours,) = self.score([reading], batches)
        (control,) = self.score([reading], batches, scrambled=True)
        return compare(ours, control)

    def score(
        self, readings: Sequence[Reading], batches: Batches, scrambled: bool = False
    ) -> list[Losses]:
        """Batch by batch, so that the readings share what is read and projected."""
        keys, known = list(map(self.key, readings)), self._losses
        for batch in batches:
            for key, reading in zip(keys, readings, strict=True):
                if (key, batch, scrambled) not in known:
                    known[key, batch, scrambled] = self._measure(reading, batch, scrambled)
        return [np.hstack([known[key, batch, scrambled] for batch in batches]) for key in keys]

    @torch.no_grad()
    def calibrate(self, reading: Reading, batches: Batches) -> None:
        """Move to this reading's best temperature, from which `margin` corrects its rivals."""
        parts = zip(*(self._predict(reading, batch) for batch in batches), strict=True)
        logits, labels, weights = map(torch.cat, parts)
        for _ in range(5):
            moments = _moments(logits * self.sharpness, labels) * weights
            step = float(-moments[1].sum() / (moments[2].sum() + 1e-12))
            self.sharpness *= 1 + max(-LARGEST_STEP, min(LARGEST_STEP, step))
            self.sharpness = max(0.1, min(2.0, self.sharpness))
        self._losses.clear()

    def loss_with_mask(self, reading: Reading, batch: Anchors, mask: Tensor) -> Tensor:
        """Differentiable in `mask`, which stands in for the mask token's embedding."""
        logits, labels, weights = self._predict(reading, batch, mask)
        losses = F.cross_entropy(
            logits.flatten(0, 2) * self.sharpness, labels.flatten(), reduction="none"
        )
        return (losses * weights.flatten()).sum() / (weights.sum() + 1e-9)

    @torch.no_grad()
    def losses_by_draft(self, reading: Reading, batch: Anchors) -> NDArray[np.float64]:
        """Cross-entropy [prompts, anchors, drafts] of whole blocks; NaN where there is no token."""
        shape = max(map(len, batch.positions)), reading.config.block_size
        logits, labels, weights = self._predict(reading, batch, shape=shape)
        losses = -(logits * self.sharpness).log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return np.asarray(losses.where(weights > 0, torch.nan).cpu().double())

    def expected_lengths(self, reading: Reading, batch: Anchors) -> NDArray[np.float64]:
        """For each prompt, the tokens that its blocks would commit if their drafts were sampled."""
        accepted = np.nansum(np.exp(-self.losses_by_draft(reading, batch).cumsum(-1)), (1, 2))
        return np.asarray(accepted + list(map(len, batch.positions)))

    @torch.no_grad()
    def _measure(self, reading: Reading, batch: Anchors, scrambled: bool) -> Losses:
        logits, labels, weights = self._predict(reading, batch, scrambled=scrambled)
        moments = _moments(logits * self.sharpness, labels) * weights
        runs = torch.cat([moments, weights[None]]).unflatten(2, (RUNS, -1)).sum(3).flatten(1, 2)
        return np.asarray(runs.cpu().double())

    def _predict(
        self,
        reading: Reading,
        batch: Anchors,
        mask: Tensor | None = None,
        scrambled: bool = False,
        shape: tuple[int, int] = (ANCHORS, POSITIONS),
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [prompts, *shape, tokens], with each position's label and weight."""
        if self.must_stop():
            raise Stopped
        self.passes += 1
        if (key := self.key(reading)) not in self._models:
            self._models[key] = self.model.with_config(reading.config)
        model = self._models[key]
        products = [self._product(batch.prompts, *pair) for pair in enumerate(reading.layers)]
        projected = sum(products[1:], products[0])
        if scrambled:
            projected = projected.roll(projected.shape[1] // 2, dims=1)
        tokens, anchors, real = self._texts(batch, *shape)
        anchor_tokens = tokens.gather(1, anchors)
        blocks = model.blocks(anchor_tokens, mask)
        hidden = model(model.context(projected), blocks, anchors)[:, :, : shape[1]]
        offsets = torch.arange(hidden.shape[2], device=self.device)
        ahead = tokens.gather(1, (anchors[:, :, None] + 1 + offsets).flatten(1))
        ahead = ahead.view(hidden.shape[:3])
        previous = torch.cat([anchor_tokens[..., None], ahead[..., :-1].clamp(min=0)], dim=-1)
        labels = torch.searchsorted(self._ids, ahead).clamp(max=len(self._ids) - 1)
        weights = DECAY**offsets * (self._ids[labels] == ahead) * real[:, :, None]
        # A wrong tap can overflow half precision; that reading then predicts nothing.
        logits = model.draft_logits(hidden, previous, self._rows)
        return logits.float().nan_to_num(0.0, 0.0, 0.0), labels, weights

    def _texts(self, batch: Anchors, count: int, positions: int) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, with -1 past the end; anchors; and which of those are not padding."""
        texts = [self.trace.texts[index].tokens + [-1] * positions for index in batch.prompts]
        tokens = pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=-1)
        anchors = torch.tensor([[*at, *[at[0]] * (count - len(at))] for at in batch.positions])
        real = torch.arange(count) < torch.tensor([[len(at)] for at in batch.positions])
        return tokens.to(self.device), anchors.to(self.device), real.to(self.device)

    def _project(self, prompts: tuple[int, ...], slot: int, layer: int) -> Tensor:
        weight = self._slots[slot]
        states = pad_sequence(
            [self.trace.hidden(index, layer) for index in prompts], batch_first=True
        )
        return F.linear(states.to(weight), weight)

    def _reduce_head(self, prompts: Sequence[int]) -> None:
        """Keep the rows of the tokens that occur: the whole head costs more than the drafter."""
        model = self.model
        used = {token for index in prompts for token in self.trace.texts[index].reply}
        ids = model.target_ids(torch.arange(len(model.head), device=self.device))
        kept = torch.isin(ids, ids.new_tensor(list(used)))
        # A target that repeats itself would leave too few tokens to be wrong about.
        kept[: max(0, FEWEST_TOKENS - len(used))] = True
        self._ids, order = ids[kept].sort()
        self._rows = kept.nonzero()[order, 0]


def _moments(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, its two derivatives by a factor on the logits, and the label's probability."""
    log_probabilities = logits.log_softmax(-1)
    weighted = log_probabilities.exp() * log_probabilities
    mean = weighted.sum(-1)
    loss = -log_probabilities.gather(-1, labels[..., None])[..., 0]
    curvature = (weighted * log_probabilities).sum(-1) - mean**2
    return torch.stack([loss, mean + loss, curvature, (-loss).exp()])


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
    field = distinct(holder, rivals, scorer.key)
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

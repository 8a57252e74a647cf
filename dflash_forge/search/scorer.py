"""The smooth score: cross-entropy of the target's own tokens at the first draft positions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dflash_forge.drafters.dflash.model import Drafter
from dflash_forge.measure.trace import Trace
from dflash_forge.search.candidate import Candidate
from dflash_forge.search.clock import Clock, Stopped
from dflash_forge.search.margin import LARGEST_STEP, Losses, Margin, margin
from dflash_forge.search.sample import ANCHORS, Batch

POSITIONS = 5
DECAY = 0.6  # a draft counts only if all before it were accepted
RUNS = 4  # per prompt and batch
CACHED_BYTES = 128 << 20
BUDGET_SHARE = 0.9  # the rest is for the last measurement of acceptance
FEWEST_TOKENS = 512


class Scorer:
    def __init__(
        self, drafter: Drafter, trace: Trace, prompts: Sequence[int], clock: Clock
    ) -> None:
        self.drafter, self.trace, self.clock = drafter, trace, clock
        self.device = drafter.fc.weight.device
        self.length = max(len(trace.rollouts[index].tokens) for index in prompts)
        self.sharpness = 1.0  # the inverse of the temperature
        self.passes = 0  # of the drafter over a batch
        self._losses: dict[tuple[str, Batch], Losses] = {}
        self._drafters: dict[str, Drafter] = {}  # they share one set of weights
        self._reduce_head(prompts)
        # fc is linear, so moving one tap leaves the other slots' products as they were.
        size = 4 * self.length * drafter.fc.out_features * drafter.fc.weight.itemsize
        self._taps = len(drafter.spec.target_layer_ids)
        self._product = lru_cache(max(2 * self._taps, CACHED_BYTES // size))(self._project)

    def margin(
        self,
        first: Candidate,
        second: Candidate,
        batches: Sequence[Batch],
        *,
        by_prompt: bool = False,
        by_hits: bool = False,
    ) -> Margin:
        """Positive if `first` is better."""
        self.score([first, second], batches)
        sides = (
            [self._losses[key, batch] for batch in batches]
            for key in map(self.key, (first, second))
        )
        return margin(*map(Losses.join, sides), by_prompt=by_prompt, by_hits=by_hits)

    def key(self, candidate: Candidate) -> str:
        return candidate.behaviour(self.length + candidate.block)

    def score(self, candidates: Sequence[Candidate], batches: Sequence[Batch]) -> None:
        """Batch by batch, so that the candidates share what is read and projected."""
        distinct = {self.key(candidate): candidate for candidate in candidates}
        for batch in batches:
            for key, candidate in distinct.items():
                if (key, batch) not in self._losses:
                    self._losses[key, batch] = self._measure(candidate, batch)

    @torch.no_grad()
    def calibrate(self, candidate: Candidate, batches: Sequence[Batch]) -> None:
        """Move to this candidate's best temperature, from which `margin` corrects its rivals."""
        parts = zip(*(self._predict(candidate, batch) for batch in batches), strict=True)
        logits, labels, weights = map(torch.cat, parts)
        for _ in range(5):
            moments = _moments(logits * self.sharpness, labels) * weights
            step = float(-moments[1].sum() / (moments[2].sum() + 1e-12))
            self.sharpness *= 1 + max(-LARGEST_STEP, min(LARGEST_STEP, step))
            self.sharpness = max(0.1, min(2.0, self.sharpness))
        self._losses.clear()

    def loss_with_mask(self, candidate: Candidate, batch: Batch, mask: Tensor) -> Tensor:
        """Differentiable in `mask`, which stands in for the mask token's embedding."""
        logits, labels, weights = self._predict(candidate, batch, mask)
        losses = F.cross_entropy(
            logits.flatten(0, 2) * self.sharpness, labels.flatten(), reduction="none"
        )
        return (losses * weights.flatten()).sum() / (weights.sum() + 1e-9)

    @torch.no_grad()
    def _measure(self, candidate: Candidate, batch: Batch) -> Losses:
        logits, labels, weights = self._predict(candidate, batch)
        moments = _moments(logits * self.sharpness, labels) * weights
        runs = torch.cat([moments, weights[None]]).unflatten(2, (RUNS, -1)).sum(3).flatten(1, 2)
        sums = runs.cpu().double().numpy()
        return Losses(sums[:-1], sums[-1], np.repeat(batch.prompts, RUNS))

    def _predict(
        self, candidate: Candidate, batch: Batch, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [prompts, anchors, positions, tokens], with each position's label and weight."""
        if self.clock.spent(BUDGET_SHARE):
            raise Stopped
        self.passes += 1
        if (key := self.key(candidate)) not in self._drafters:
            self._drafters[key] = self.drafter.with_config(candidate.spec)
        drafter = self._drafters[key]
        products = [self._product(batch.prompts, *pair) for pair in enumerate(candidate.layers)]
        projected = sum(products[1:], products[0])
        if candidate.scrambled:
            projected = projected.roll(projected.shape[1] // 2, dims=1)
        tokens, anchors, real = self._texts(batch)
        anchor_tokens = tokens.gather(1, anchors)
        blocks = drafter.blocks(anchor_tokens, mask)
        hidden = drafter(drafter.context(projected), blocks, anchors)[:, :, :POSITIONS]
        offsets = torch.arange(hidden.shape[2], device=self.device)
        ahead = tokens.gather(1, (anchors[:, :, None] + 1 + offsets).flatten(1))
        ahead = ahead.view(hidden.shape[:3])
        previous = torch.cat([anchor_tokens[..., None], ahead[..., :-1].clamp(min=0)], dim=-1)
        labels = torch.searchsorted(self._ids, ahead).clamp(max=len(self._ids) - 1)
        weights = DECAY**offsets * (self._ids[labels] == ahead) * real[:, :, None]
        # A wrong tap can overflow half precision; that candidate then predicts nothing.
        logits = drafter.draft_logits(hidden, previous, self._rows)
        return logits.float().nan_to_num(0.0, 0.0, 0.0), labels, weights

    def _texts(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, with -1 past the end; anchors; and which of those are not padding."""
        texts = [self.trace.rollouts[index].tokens + [-1] * POSITIONS for index in batch.prompts]
        tokens = pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=-1)
        anchors = torch.tensor([[*at, *[at[0]] * (ANCHORS - len(at))] for at in batch.anchors])
        real = torch.arange(ANCHORS) < torch.tensor([[len(at)] for at in batch.anchors])
        return tokens.to(self.device), anchors.to(self.device), real.to(self.device)

    def _project(self, prompts: tuple[int, ...], slot: int, layer: int) -> Tensor:
        weight = self.drafter.fc.weight.chunk(self._taps, dim=1)[slot]
        states = pad_sequence(
            [self.trace.hidden(index, layer) for index in prompts], batch_first=True
        )
        return F.linear(states.to(weight), weight)

    def _reduce_head(self, prompts: Sequence[int]) -> None:
        """Keep the rows of the tokens that occur: the whole head costs more than the drafter."""
        drafter = self.drafter
        replies = [self.trace.rollouts[index] for index in prompts]
        used = {token for reply in replies for token in reply.tokens[reply.prompt_length :]}
        ids = drafter.target_ids(torch.arange(len(drafter.head), device=self.device))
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

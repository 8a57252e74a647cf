"""Choosing tokens, and the rule for accepting drafts that leaves the target's output unchanged."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from dflash_forge.core.sampling import Sampling

__all__ = ["Sampler", "Sampling"]


class Sampler:
    def __init__(self, sampling: Sampling, device: torch.device | str = "cpu") -> None:
        self.temperature, self.greedy = sampling.temperature, sampling.temperature == 0
        self.generator = torch.Generator(device).manual_seed(sampling.seed)
        self.filters = LogitsProcessorList()
        if sampling.top_k:
            self.filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self.filters.append(TopPLogitsWarper(sampling.top_p))

    def pick(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """An index for each row of `logits`, and the distributions that they were drawn from."""
        if self.greedy:
            return logits.argmax(-1), None
        probabilities = self._distribution(logits)
        return self._draw(probabilities), probabilities

    def accept(self, drafts: Tensor, proposed: Tensor | None, logits: Tensor) -> list[int]:
        """The accepted drafts and then the target's own token.

        `proposed` [drafts, at most vocabulary] is what the drafts were drawn from.
        """
        if proposed is None:
            values = torch.cat([drafts, logits.argmax(-1)]).tolist()  # one wait for the device
            drafted, wanted = values[: len(drafts)], values[len(drafts) :]
            count = next((i for i, token in enumerate(drafted) if token != wanted[i]), len(drafted))
            return wanted[: count + 1]
        target = self._distribution(logits)
        # The row after the last draft proposes nothing, so its residual is the target's own.
        proposed = F.pad(proposed, (0, target.shape[1] - proposed.shape[1], 0, 1))
        p, q = (each[:-1].gather(1, drafts[:, None])[:, 0] for each in (target, proposed))
        chance = torch.rand(len(drafts), generator=self.generator, device=p.device)
        row = (chance * q < p).cumprod(0).sum(0, keepdim=True)  # of the first rejected draft
        residual = (target[row] - proposed[row]).clamp(min=0)
        own = self._draw(torch.where(residual.sum() > 0, residual, target[row]))
        count, token, *drafted = torch.cat([row, own, drafts]).tolist()
        return [*drafted[:count], token]

    def _distribution(self, logits: Tensor) -> Tensor:
        # A drafter full of NaN proposes at random, and is then rejected like any other.
        scores = logits.float().nan_to_num()
        scores = (scores - scores.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        probabilities: Tensor = self.filters(None, scores).softmax(-1)
        return probabilities

    def _draw(self, probabilities: Tensor) -> Tensor:
        return torch.multinomial(probabilities, 1, generator=self.generator)[:, 0]

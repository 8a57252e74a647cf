"""The draft-verify loop, and the rule for accepting drafts that keeps the target's own output."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dflash_forge.core.sampling import Sampling
from dflash_forge.drafters.model import DraftModel
from dflash_forge.measure.replay import FiniteCheck
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.rewind import Verifier

# A CPU pays for every token of a pass. So there the drafts that the drafter gives less than this
# chance of being reached wait for a second pass, which is rarely needed. The steps stay the same.
LIKELY = 0.03


class Sampler:
    def __init__(self, sampling: Sampling, device: torch.device | str = "cpu") -> None:
        self.sampling = sampling
        self.generator = torch.Generator(device).manual_seed(sampling.seed or 0)

    def under(self, sampling: Sampling | None) -> Sampler:
        """For a prompt that may have settings of its own. It draws from the same generator."""
        other = copy(self)
        other.sampling = sampling or self.sampling
        return other

    @property
    def greedy(self) -> bool:
        return self.sampling.temperature == 0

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
        sampling, filters = self.sampling, LogitsProcessorList()
        scores = (scores - scores.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
        if sampling.min_p:  # first, as in vLLM
            filters.append(MinPLogitsWarper(sampling.min_p))
        if sampling.top_k > 0:
            filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            filters.append(TopPLogitsWarper(sampling.top_p))
        probabilities: Tensor = filters(None, scores).softmax(-1)
        return probabilities

    def _draw(self, probabilities: Tensor) -> Tensor:
        return torch.multinomial(probabilities, 1, generator=self.generator)[:, 0]


@dataclass(frozen=True)
class Speculator:
    model: TargetModel
    drafter: DraftModel
    layers: Sequence[int]
    finite: FiniteCheck = field(default_factory=FiniteCheck)

    def decode(
        self, prompt: list[int], new_tokens: int, stop_ids: Collection[int], sampler: Sampler
    ) -> Decoding:
        decoding = Decoding(self, prompt, new_tokens, stop_ids, sampler)
        while not decoding.is_finished:
            decoding.step()
        return decoding


class Decoding:
    """One reply, a step at a time. On a GPU the host waits once a step, for the accepted tokens."""

    @torch.inference_mode()
    def __init__(
        self,
        speculator: Speculator,
        prompt: list[int],
        new_tokens: int,
        stop_ids: Collection[int],
        sampler: Sampler,
    ) -> None:
        self.model, self.layers = speculator.model, speculator.layers
        self.drafting, self.finite = speculator.drafter.live(), speculator.finite
        self.limit, self.stop_ids, self.sampler = len(prompt) + new_tokens, stop_ids, sampler
        self.in_stages = sampler.greedy and self.model.device.type == "cpu"
        self.taps: dict[int, list[Tensor]] = {}
        self.confidences: list[Tensor] = []
        cache = self.model.new_cache()
        with self.model.capture(self.layers, self._take):
            first, _ = sampler.pick(self.model.prefill(torch.tensor([prompt]), cache))
        self.verifier = Verifier(self.model, cache)
        self.features = self._tapped()  # of the tokens that the drafter has not seen yet
        self.tokens = [*prompt, int(first)]
        self.steps: list[int] = []  # the tokens that each committed; the prefill's is in none

    @property
    def is_finished(self) -> bool:
        return len(self.tokens) >= self.limit or self.tokens[-1] in self.stop_ids

    @torch.inference_mode()
    def step(self) -> None:
        start, self.confidences = len(self.tokens), []
        drafts, proposed = self.drafting.propose(self.features, self.tokens, self.limit, self._pick)
        likely = self._likely(len(drafts))
        self.features = self._verify(drafts[:likely], proposed)
        if likely < len(drafts) and not self.is_finished:
            all_were_right = self.tokens[start:] == drafts[: likely + 1].tolist()
            if all_were_right:
                self.features = torch.cat([self.features, self._verify(drafts[likely + 1 :], None)])
        self.steps.append(len(self.tokens) - start)

    def _verify(self, drafts: Tensor, proposed: Tensor | None) -> Tensor:
        """Commit the accepted drafts and the target's own token. Gives the new features."""
        block = torch.cat([drafts.new_full((1,), self.tokens[-1]), drafts])
        with self.model.capture(self.layers, self._take):
            logits = self.verifier.verify(block, len(self.tokens) - 1)
        features = self._tapped()
        new = _until_stop(self.sampler.accept(drafts, proposed, logits), self.stop_ids)
        self.verifier.keep(len(new))
        self.tokens += new
        return features[: len(new)]

    def _pick(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        self.finite.see(logits.amax(-1))
        if self.in_stages:
            self.confidences.append(logits.softmax(-1).amax(-1))
        return self.sampler.pick(logits)

    def _likely(self, drafts: int) -> int:
        if not self.confidences:
            return drafts
        return int((torch.cat(self.confidences).cumprod(0) >= LIKELY).sum())

    def _take(self, layer: int, states: Tensor) -> None:
        self.taps.setdefault(layer, []).append(states[0].to(self.model.device))

    def _tapped(self) -> Tensor:
        taps, self.taps = self.taps, {}
        return torch.cat([torch.cat(taps[layer]) for layer in self.layers], dim=-1)


def _until_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    stop = next((index for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
    return tokens[: stop + 1]

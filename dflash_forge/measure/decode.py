"""The draft-verify loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dflash_forge.drafters.layers.proposer import Proposer
from dflash_forge.measure.finite import FiniteCheck
from dflash_forge.measure.sampler import Sampler
from dflash_forge.targets.model import Target
from dflash_forge.targets.rewind import Verifier

# A CPU pays for every token of a pass. So there the drafts that the drafter gives less than this
# chance of being reached wait for a second pass, which is rarely needed. The steps stay the same.
LIKELY = 0.03


@dataclass(frozen=True)
class Speculator:
    target: Target
    drafter: Proposer
    layers: Sequence[int]
    finite: FiniteCheck = field(default_factory=FiniteCheck)

    def decode(
        self, prompt: list[int], new_tokens: int, stop_ids: Collection[int], sampler: Sampler
    ) -> Reply:
        reply = Reply(self, prompt, new_tokens, stop_ids, sampler)
        while not reply.is_finished:
            reply.step()
        return reply


class Reply:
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
        self.target, self.layers = speculator.target, speculator.layers
        self.drafting, self.finite = speculator.drafter.live(), speculator.finite
        self.limit, self.stop_ids, self.sampler = len(prompt) + new_tokens, stop_ids, sampler
        self.in_stages = sampler.greedy and self.target.device.type == "cpu"
        self.taps: dict[int, list[Tensor]] = {}
        self.confidences: list[Tensor] = []
        cache = self.target.new_cache()
        with self.target.capture(self.layers, self._take):
            first, _ = sampler.pick(self.target.prefill(torch.tensor([prompt]), cache))
        self.verifier = Verifier(self.target, cache)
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
        with self.target.capture(self.layers, self._take):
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
        self.taps.setdefault(layer, []).append(states[0].to(self.target.device))

    def _tapped(self) -> Tensor:
        taps, self.taps = self.taps, {}
        return torch.cat([torch.cat(taps[layer]) for layer in self.layers], dim=-1)


def _until_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    stop = next((index for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
    return tokens[: stop + 1]

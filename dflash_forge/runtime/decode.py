"""The draft-verify loop, and plain decoding to hold it against."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_forge.layers.proposer import Proposer
from dflash_forge.runtime.rewind import Verifier, cache_is_croppable
from dflash_forge.runtime.sampling import Sampler
from dflash_forge.runtime.target import Target


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]  # the prompt and the reply
    steps: list[int]  # the tokens that each step committed; the prefill's is in none of them
    seconds: float  # of those steps


class Speculator:
    def __init__(self, target: Target, drafter: Proposer, layers: Sequence[int]) -> None:
        self.target, self.drafter, self.layers = target, drafter, layers
        self.cut = cache_is_croppable(target, drafter.drafts_per_step + 1)
        self.taps: dict[int, list[Tensor]] = {}

    @torch.inference_mode()
    def decode(
        self,
        prompt: list[int],
        new_tokens: int,
        stop_ids: Collection[int],
        sampler: Sampler,
        on_step: Callable[[int], None] = lambda new: None,
    ) -> Decoded:
        target, drafter = self.target, self.drafter
        limit, steps, drafting = len(prompt) + new_tokens, [], drafter.live()
        with target.capture(self.layers, self._take):
            self.taps, cache = {}, target.new_cache()
            first, _ = sampler.pick(target.prefill(torch.tensor([prompt]), cache))
            tokens, features = [*prompt, int(first)], self._features()
            verifier = Verifier(target, cache, drafter.drafts_per_step + 1, cut=self.cut)
            began = time.perf_counter()
            while len(tokens) < limit and tokens[-1] not in stop_ids:
                start = len(tokens) - 1
                anchor = torch.tensor(tokens[-1:], device=target.device)
                drafts, proposed = drafting.propose(features, tokens, limit, sampler.pick)
                self.taps = {}
                logits = verifier.verify(torch.cat([anchor, drafts]), start)
                new = _until_stop(sampler.accept(drafts, proposed, logits), stop_ids)
                features = self._features()[: len(new)]
                verifier.keep(len(new))
                tokens += new
                steps.append(len(new))
                on_step(len(tokens) - len(prompt))
        return Decoded(tokens, steps, time.perf_counter() - began)

    def _take(self, layer: int, states: Tensor) -> None:
        self.taps.setdefault(layer, []).append(states[0].to(self.target.device))

    def _features(self) -> Tensor:
        return torch.cat([torch.cat(self.taps[layer]) for layer in self.layers], dim=-1)


def _until_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    stop = next((index for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
    return tokens[: stop + 1]


@torch.inference_mode()
def decode_plainly(
    target: Target, prompt: list[int], new_tokens: int, stop_ids: Collection[int], sampler: Sampler
) -> Decoded:
    cache = target.new_cache()
    first, _ = sampler.pick(target.prefill(torch.tensor([prompt]), cache))
    tokens = [*prompt, int(first)]
    began = time.perf_counter()
    while len(tokens) < len(prompt) + new_tokens and tokens[-1] not in stop_ids:
        logits = target.forward(torch.tensor([tokens[-1:]]), cache, len(tokens) - 1)
        tokens.append(int(sampler.pick(logits[0])[0]))
    return Decoded(tokens, [1] * (len(tokens) - len(prompt) - 1), time.perf_counter() - began)


@dataclass(frozen=True)
class Divergence:
    """Where two greedy decodings part, and how far the worse choice lies below the best logit."""

    position: int
    margin: float
    tolerance: float  # what rounding in the target's dtype explains

    @property
    def is_near_tie(self) -> bool:
        return self.margin <= self.tolerance


@torch.inference_mode()
def divergence(target: Target, ours: list[int], plain: list[int]) -> Divergence | None:
    """Judged by a fresh pass over the shared text, which no cache can have spoiled."""
    position = next((i for i, (a, b) in enumerate(zip(ours, plain, strict=False)) if a != b), None)
    if position is None:
        return None
    logits = target.prefill(torch.tensor([plain[:position]]), target.new_cache())[0].float()
    margin = logits.max() - logits[[ours[position], plain[position]]].min()
    rounding = max(4 * torch.finfo(target.model.dtype).eps, 1e-4)
    return Divergence(position, float(margin), rounding * float(logits.abs().max()))

"""What a draft-verify step costs on this machine, at each draft count."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from statistics import median

import torch
from torch import Tensor

from dflash_forge.core.progress import Progress
from dflash_forge.drafters.layers.proposer import Proposer
from dflash_forge.measure.sampler import Sampler, Sampling
from dflash_forge.targets.model import Target
from dflash_forge.targets.rewind import Verifier

ROUNDS = 9  # after one that warms up


@torch.inference_mode()
def step_seconds(
    target: Target,
    drafters: Mapping[int, Proposer],
    feature_width: int,
    text: Sequence[int],
    progress: Progress,
) -> dict[int, float]:
    """By draft count, with 0 for plain decoding. The counts take turns, so all meet the same load.

    A step's time does not depend on what it drafts, so the features are zeros.
    """
    tokens, sampler, cache = list(text), Sampler(Sampling()), target.new_cache()
    target.prefill(torch.tensor([tokens[:-1]]), cache)
    verifier, drafting = Verifier(target, cache), {n: each.live() for n, each in drafters.items()}
    seen = dict.fromkeys(drafting, 0)
    times: dict[int, list[float]] = {count: [] for count in (0, *drafting)}
    for done in range(ROUNDS + 1):
        progress("Timing steps", done, ROUNDS + 1)
        for count, taken in times.items():
            began = time.perf_counter()
            block: Tensor = torch.tensor(tokens[-1:], device=target.device)
            if count:
                features = torch.zeros(
                    len(tokens) - 1 - seen[count], feature_width, device=target.device
                )
                drafts, _ = drafting[count].propose(
                    features, tokens, len(tokens) + count + 2, sampler.pick
                )
                block, seen[count] = torch.cat([block, drafts]), len(tokens) - 1
            tokens.append(int(verifier.verify(block, len(tokens) - 1).argmax(-1)[0]))
            verifier.keep(1)
            taken.append(time.perf_counter() - began)
    return {count: median(taken[1:]) for count, taken in times.items()}

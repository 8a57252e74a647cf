"""Turning each layer's states into a basis as they come by, so that none of them is kept."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.measure.trace import Trace
from dflash_forge.search.taps.fingerprint import Basis
from dflash_forge.targets.model import NORMED
from dflash_forge.targets.target_files import TargetFiles

EMBEDDING = -2  # as a layer: what the first one is fed
TOKENS = 1024
FEWEST_IN_A_HALF = 4


def every_layer(depth: int) -> tuple[int, ...]:
    return (*range(depth), NORMED)


class Bases:
    def __init__(self, target: TargetFiles) -> None:
        self.target = target
        self.by_layer: dict[int, Basis] = {}
        self.tokens, self.dtype = 0, ""  # of the states
        self.norm_signs = torch.ones(target.facts.hidden_size)  # -1 where the final norm negates
        self._previous = torch.empty(0)  # one layer's states, to compare with the normed ones

    @classmethod
    def of_trace(cls, target: TargetFiles, trace: Trace, progress: Progress) -> Bases:
        bases, texts = cls(target), _enough(trace.rollouts)
        layers = every_layer(target.facts.num_hidden_layers)
        for done, layer in enumerate(layers):
            progress("Reading each layer's directions", done, len(layers))
            bases.take(layer, texts, [trace.hidden(index, layer) for index in range(len(texts))])
        return bases

    def take(self, layer: int, texts: Sequence[Rollout], states: Sequence[Tensor]) -> None:
        texts = _enough(texts)
        if not self.by_layer:
            # A trainer that forgot the offset into transformers' hidden states may have read this.
            weights, tokens = self.target.weights, [torch.tensor(text.tokens) for text in texts]
            embedded = [weights.read(weights.embedding, torch.float32, rows=ids) for ids in tokens]
            self._add(EMBEDDING, texts, embedded)
        self._add(layer, texts, states)

    def _add(self, layer: int, texts: Sequence[Rollout], states: Sequence[Tensor]) -> None:
        parts = [rows[_used(text)] for text, rows in zip(texts, states, strict=False)]
        if len(parts) == 1:
            parts = list(parts[0].tensor_split(2))
        halves = [torch.cat(parts[first::2]) for first in (0, 1)]
        halves = [rows[:: max(1, len(rows) // TOKENS)] for rows in halves]
        self.tokens, self.dtype = sum(map(len, halves)), str(halves[0].dtype).removeprefix("torch.")
        if min(map(len, halves)) < FEWEST_IN_A_HALF:
            raise ForgeError(
                "trace-too-small",
                f"The replies hold {self.tokens} tokens. Reading the taps takes two halves of at "
                f"least {FEWEST_IN_A_HALF}, and does best with {TOKENS} in all.",
                "Give more text, or none: recover has its own.",
            )
        self.by_layer[layer] = Basis.of(halves)
        if layer == NORMED:
            normed = torch.cat(halves).float()
            together = ((normed - normed.mean(0)) * F.normalize(self._previous.float())).sum(0)
            self.norm_signs = torch.where(together < 0, -1.0, 1.0)
        self._previous = torch.cat(halves)


def _used(text: Rollout) -> slice:
    """The reply. A first position is an outlier, and prompts repeat their system message."""
    return slice(text.prompt_length, len(text.tokens) - 1)


def _enough(texts: Sequence[Rollout]) -> Sequence[Rollout]:
    """The first texts, until each half has its share of tokens."""
    counts = [0, 0]
    for index, text in enumerate(texts):
        counts[index % 2] += len(text.reply) - 1
        if 2 * min(counts) >= TOKENS:
            return texts[: index + 1]
    return texts

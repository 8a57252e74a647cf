"""What DSpark adds: a Markov head, which biases each draft by the token before it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.dflash.model import ChainedModel
from dflash_forge.drafters.model import (
    Vocabulary,
)


class VanillaHead(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        rank = spec["markov_rank"]
        self.markov_w1 = nn.Embedding(spec.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, spec.draft_vocab_size or spec.vocab_size, bias=False)

    def forward(
        self, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.markov_w1(previous), None


class GatedHead(VanillaHead):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__(spec)
        self.gate_proj = nn.Linear(spec.hidden_size + spec["markov_rank"], spec["markov_rank"])

    def forward(
        self, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        token = self.markov_w1(previous)
        return self.gate_proj(torch.cat([hidden, token], dim=-1)).sigmoid() * token, None


class RecurrentHead(VanillaHead):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__(spec)
        rank = spec["markov_rank"]
        self.joint_proj = nn.Linear(2 * rank + spec.hidden_size, 3 * rank)

    def forward(
        self, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        token = self.markov_w1(previous)
        state = torch.zeros_like(token) if state is None else state
        joint = self.joint_proj(torch.cat([state, token, hidden], dim=-1))
        gate, candidate, output = joint.chunk(3, dim=-1)
        return output.tanh(), torch.lerp(candidate.tanh(), state, gate.sigmoid())


HEADS = {"vanilla": VanillaHead, "gated": GatedHead, "rnn": RecurrentHead}


class DSparkModel(ChainedModel):
    # That head only tells a server where it may cut a block short. Here every block is whole.
    unused_tensors = ("confidence_head.proj.weight", "confidence_head.proj.bias")

    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(spec, vocabulary)
        rank = spec["markov_rank"]
        self.markov_head = HEADS[spec["markov_head_type"]](spec) if rank else None

    @property
    def bias_table(self) -> Tensor:
        return self.markov_head.markov_w2.weight if self.markov_head else self.head[:, :0]

    def step(
        self, index: int, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return (
            self.markov_head(hidden, previous, state) if self.markov_head else (hidden[:, :0], None)
        )

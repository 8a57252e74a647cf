"""What DSpark adds: a Markov head, which biases each draft by the token before it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.dflash.model import ChainedModel
from dflash_forge.drafters.model import Vocabulary


class MarkovHead(nn.Module):
    """Gives the previous token's embedding: as it is, gated, or through a recurrent cell."""

    def __init__(self, config: ResolvedConfig) -> None:
        super().__init__()
        self.kind, rank = config["markov_head_type"], config["markov_rank"]
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.draft_vocab_size or config.vocab_size, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(config.hidden_size + rank, rank)
        elif self.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + config.hidden_size, 3 * rank)

    def forward(
        self, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        token = self.markov_w1(previous)
        if self.kind == "vanilla":
            return token, None
        if self.kind == "gated":
            return self.gate_proj(torch.cat([hidden, token], dim=-1)).sigmoid() * token, None
        state = torch.zeros_like(token) if state is None else state
        joint = self.joint_proj(torch.cat([state, token, hidden], dim=-1))
        gate, candidate, output = joint.chunk(3, dim=-1)
        return output.tanh(), torch.lerp(candidate.tanh(), state, gate.sigmoid())


class DSparkModel(ChainedModel):
    # That head only tells a server where it may cut a block short. Here every block is whole.
    unused_tensors = ("confidence_head.proj.weight", "confidence_head.proj.bias")

    def __init__(self, config: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.markov_head = MarkovHead(config) if config["markov_rank"] else None

    @property
    def bias_table(self) -> Tensor:
        return self.markov_head.markov_w2.weight if self.markov_head else self.head[:, :0]

    def step(
        self, index: int, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        head = self.markov_head
        return head(hidden, previous, state) if head else (hidden[:, :0], None)

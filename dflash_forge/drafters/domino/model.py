"""What Domino adds: a GRU reads the drafts so far, and a small network corrects the logits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.dflash.model import ChainedModel
from dflash_forge.drafters.model import Vocabulary


class GRU(nn.Module):
    """One step of an `nn.GRU` without biases, under that module's parameter names."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.weight_ih_l0 = nn.Parameter(torch.randn(3 * width, inputs) * 0.02)
        self.weight_hh_l0 = nn.Parameter(torch.randn(3 * width, width) * 0.02)

    def forward(self, x: Tensor, state: Tensor | None) -> Tensor:
        state = x.new_zeros(len(x), self.weight_hh_l0.shape[1]) if state is None else state
        return torch.gru_cell(x, state, self.weight_ih_l0, self.weight_hh_l0)


class DominoModel(ChainedModel):
    def __init__(self, config: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        hidden, width, rank = config.hidden_size, config["gru_hidden_dim"], config["emb_dim"]
        self.prefix_gru = GRU(hidden, width)
        self.embed_proj = nn.Sequential(
            nn.Linear(hidden + width, rank, bias=False),
            nn.SiLU(),
            nn.Linear(rank, config.draft_vocab_size or config.vocab_size, bias=False),
        )

    @property
    def bias_table(self) -> Tensor:
        return self.embed_proj.get_parameter("2.weight")

    def step(
        self, index: int, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        state = self.prefix_gru(self.embed(previous) * self.config.input_embedding_scale, state)
        if index < self.config["pure_draft_prefix_len"]:
            return hidden.new_zeros(len(hidden), self.config["emb_dim"]), state
        project, activate, _ = self.embed_proj
        return activate(project(torch.cat([hidden, state], dim=-1))), state

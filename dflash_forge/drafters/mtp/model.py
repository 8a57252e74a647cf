"""The MTP head of Qwen3.5, Qwen3.6 and Qwen3-Next. Parameter names are those after `mtp.`."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.model import MLP, DecoderLayer, Vocabulary
from dflash_forge.drafters.stepwise import LayerPass, StepAttention, StepwiseModel


class ZeroCenteredNorm(nn.Module):
    """An RMS norm that scales by one plus its weight."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).to(x.dtype)


class MtpExperts(nn.Module):
    def __init__(self, config: ResolvedConfig) -> None:
        super().__init__()
        count, self.active = config.extras["num_experts"], config.extras["num_experts_per_tok"]
        routed = config.replace(intermediate_size=config.extras["moe_intermediate_size"])
        self.gate = nn.Linear(config.hidden_size, count, bias=False)
        self.experts = nn.ModuleList(MLP(routed) for _ in range(count))
        self.shared_expert = MLP(config)
        self.shared_expert_gate = nn.Linear(config.hidden_size, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        weights, chosen = self.gate(rows).float().softmax(-1).topk(self.active)
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        output: Tensor = self.shared_expert(rows) * self.shared_expert_gate(rows).sigmoid()
        for expert in chosen.unique().tolist():
            row, rank = (chosen == expert).nonzero().T
            weighted = self.experts[expert](rows[row]) * weights[row, rank, None]
            output = output.index_add(0, row, weighted)
        return output.view_as(x)


class MtpModel(StepwiseModel):
    def __init__(self, config: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.pre_fc_norm_embedding = ZeroCenteredNorm(hidden, eps)
        self.pre_fc_norm_hidden = ZeroCenteredNorm(hidden, eps)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        attention = StepAttention(config, hidden, ZeroCenteredNorm, is_gated=True)
        mlp = MtpExperts(config) if "num_experts" in config.extras else MLP(config)
        self.layers = nn.ModuleList([DecoderLayer(config, attention, mlp, ZeroCenteredNorm)])
        self.norm = ZeroCenteredNorm(hidden, eps)

    def forward(self, hidden: Tensor, embedded: Tensor, step: LayerPass) -> tuple[Tensor, Tensor]:
        normed = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
        output = self.norm(self.layers[0](self.fc(torch.cat(normed, -1)), step))
        return output, output

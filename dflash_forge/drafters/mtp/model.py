"""The MTP head of Qwen3.5, Qwen3.6 and Qwen3-Next. Parameter names are those after `mtp.`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.decoder import MLP
from dflash_forge.drafters.model import (
    Vocabulary,
)
from dflash_forge.drafters.stepwise import LayerPass, StepAttention, StepwiseModel


class ZeroCenteredNorm(nn.Module):
    """An RMS norm that scales by one plus its weight."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).to(x.dtype)


class MtpExperts(nn.Module):
    def __init__(self, spec: ResolvedConfig, sizes: dict[str, int]) -> None:
        super().__init__()
        count, self.active = sizes["num_experts"], sizes["num_experts_per_tok"]
        routed = spec.replace(intermediate_size=sizes["moe_intermediate_size"])
        self.gate = nn.Linear(spec.hidden_size, count, bias=False)
        self.experts = nn.ModuleList(MLP(routed) for _ in range(count))
        self.shared_expert = MLP(spec)
        self.shared_expert_gate = nn.Linear(spec.hidden_size, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        weights, chosen = self.gate(rows).float().softmax(-1).topk(self.active)
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        output: Tensor = self.shared_expert(rows) * self.shared_expert_gate(rows).sigmoid()
        for expert in chosen.unique().tolist():
            row, rank = (chosen == expert).nonzero().T
            output = output.index_add(
                0, row, self.experts[expert](rows[row]) * weights[row, rank, None]
            )
        return output.view_as(x)


class MtpLayer(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        norm = partial(ZeroCenteredNorm, eps=spec.rms_norm_eps)
        self.input_layernorm = norm(spec.hidden_size)
        self.self_attn = StepAttention(spec, spec.hidden_size, norm, is_gated=True)
        self.post_attention_layernorm = norm(spec.hidden_size)
        self.mlp = MtpExperts(spec, spec.extras) if "num_experts" in spec.extras else MLP(spec)

    def forward(self, x: Tensor, step: LayerPass) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), step)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class MtpModel(StepwiseModel):
    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(spec, vocabulary)
        hidden, eps = spec.hidden_size, spec.rms_norm_eps
        self.pre_fc_norm_embedding = ZeroCenteredNorm(hidden, eps)
        self.pre_fc_norm_hidden = ZeroCenteredNorm(hidden, eps)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.layers: Any = nn.ModuleList([MtpLayer(spec)])
        self.norm = ZeroCenteredNorm(hidden, eps)

    def from_target(self, features: Tensor) -> Tensor:
        return features

    def forward(self, hidden: Tensor, embedded: Tensor, step: LayerPass) -> tuple[Tensor, Tensor]:
        joined = torch.cat(
            [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1
        )
        output = self.norm(self.layers[0](self.fc(joined), step))
        return output, output

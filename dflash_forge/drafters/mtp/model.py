"""The MTP head of Qwen3.5, Qwen3.6 and Qwen3-Next. Parameter names are those after `mtp.`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.layers.decoder import MLP, Vocabulary
from dflash_forge.drafters.layers.stepwise import Step, StepwiseDrafter


class ZeroCenteredNorm(nn.Module):
    """An RMS norm that scales by one plus its weight."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).to(x.dtype)


class GatedAttention(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        hidden, self.head_dim, bias = spec.hidden_size, spec.head_dim, spec.attention_bias
        queries, keys = (
            n * self.head_dim for n in (spec.num_attention_heads, spec.num_key_value_heads)
        )
        self.q_proj = nn.Linear(hidden, 2 * queries, bias)  # each head's query, then its gate
        self.k_proj, self.v_proj = nn.Linear(hidden, keys, bias), nn.Linear(hidden, keys, bias)
        self.o_proj = nn.Linear(queries, hidden, bias)
        self.q_norm = ZeroCenteredNorm(self.head_dim, spec.rms_norm_eps)
        self.k_norm = ZeroCenteredNorm(self.head_dim, spec.rms_norm_eps)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        queries, gate = self.q_proj(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        keys, values = (
            each(x).unflatten(-1, (-1, self.head_dim)) for each in (self.k_proj, self.v_proj)
        )
        mixed = step.attend(self.q_norm(queries), self.k_norm(keys), values)
        output: Tensor = self.o_proj((mixed * gate.sigmoid()).flatten(2))
        return output


class Experts(nn.Module):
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


class Layer(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        self.input_layernorm = ZeroCenteredNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = GatedAttention(spec)
        self.post_attention_layernorm = ZeroCenteredNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = Experts(spec, spec.extras) if "num_experts" in spec.extras else MLP(spec)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), step)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Drafter(StepwiseDrafter):
    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(spec, vocabulary)
        hidden, eps = spec.hidden_size, spec.rms_norm_eps
        self.pre_fc_norm_embedding = ZeroCenteredNorm(hidden, eps)
        self.pre_fc_norm_hidden = ZeroCenteredNorm(hidden, eps)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.layers: Any = nn.ModuleList([Layer(spec)])
        self.norm = ZeroCenteredNorm(hidden, eps)

    def from_target(self, features: Tensor) -> Tensor:
        return features

    def forward(self, hidden: Tensor, embedded: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        joined = torch.cat(
            [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1
        )
        output = self.norm(self.layers[0](self.fc(joined), step))
        return output, output

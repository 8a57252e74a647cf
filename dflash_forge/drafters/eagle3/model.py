"""The EAGLE-3 drafter. Parameter names are the checkpoint's, with `midlayer` as `layers.0`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.layers.attention import RMSNorm
from dflash_forge.drafters.layers.decoder import MLP, Vocabulary
from dflash_forge.drafters.layers.stepwise import Step, StepwiseDrafter


def _norm_if(wanted: bool, size: int, spec: ResolvedConfig) -> nn.Module:
    return RMSNorm(size, spec.rms_norm_eps) if wanted else nn.Identity()


class Attention(nn.Module):
    """Its input is the token's embedding beside the hidden state."""

    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        hidden, self.head_dim, bias = spec.hidden_size, spec.head_dim, spec.attention_bias
        queries, keys = (
            n * self.head_dim for n in (spec.num_attention_heads, spec.num_key_value_heads)
        )
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(2 * hidden, size, bias) for size in (queries, keys, keys)
        )
        self.o_proj = nn.Linear(queries, hidden, spec.extras["output_bias"])
        self.q_norm = _norm_if(spec.extras["head_norms"], self.head_dim, spec)
        self.k_norm = _norm_if(spec.extras["head_norms"], self.head_dim, spec)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (each(x).unflatten(-1, (-1, self.head_dim)) for each in projections)
        mixed = step.attend(self.q_norm(queries), self.k_norm(keys), values)
        output: Tensor = self.o_proj(mixed.flatten(2))
        return output


class Layer(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        self.norm_before_residual = spec.extras["norm_before_residual"]
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)

    def forward(self, hidden: Tensor, embedded: Tensor, step: Step) -> Tensor:
        normed = self.hidden_norm(hidden)
        x = normed if self.norm_before_residual else hidden
        x = x + self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), step)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Drafter(StepwiseDrafter):
    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(spec, vocabulary)
        hidden, taps = spec.hidden_size, len(spec.target_layer_ids)
        self.input_norm = _norm_if(spec.extras["norm_before_fc"], taps * hidden, spec)
        self.fc_norm = nn.ModuleList(
            _norm_if(spec.extras["fc_norm"], hidden, spec) for _ in range(taps)
        )
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.layers: Any = nn.ModuleList([Layer(spec)])
        self.norm = RMSNorm(hidden, spec.rms_norm_eps)

    def from_target(self, features: Tensor) -> Tensor:
        taps = zip(
            self.fc_norm, self.input_norm(features).chunk(len(self.fc_norm), -1), strict=True
        )
        projected: Tensor = self.fc(torch.cat([norm(tap) for norm, tap in taps], -1))
        return projected

    def forward(self, hidden: Tensor, embedded: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        raw = self.layers[0](hidden, embedded, step)
        normed = self.norm(raw)
        return normed, normed if self.spec.extras["norm_output"] else raw

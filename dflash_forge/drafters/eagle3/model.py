"""The EAGLE-3 drafter. Parameter names are the checkpoint's, with `midlayer` as `layers.0`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.decoder import MLP, RMSNorm
from dflash_forge.drafters.model import (
    Vocabulary,
)
from dflash_forge.drafters.stepwise import LayerPass, StepAttention, StepwiseModel


def _norm_if(wanted: bool, size: int, spec: ResolvedConfig) -> nn.Module:
    return RMSNorm(size, spec.rms_norm_eps) if wanted else nn.Identity()


class Eagle3Layer(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        self.norm_before_residual = spec.extras["norm_before_residual"]
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        norm = partial(_norm_if, spec.extras["head_norms"], spec=spec)
        # Its input is the token's embedding beside the hidden state.
        self.self_attn = StepAttention(spec, 2 * spec.hidden_size, norm, is_gated=False)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)

    def forward(self, hidden: Tensor, embedded: Tensor, step: LayerPass) -> Tensor:
        normed = self.hidden_norm(hidden)
        x = normed if self.norm_before_residual else hidden
        x = x + self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), step)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Eagle3Model(StepwiseModel):
    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(spec, vocabulary)
        hidden, taps = spec.hidden_size, len(spec.target_layer_ids)
        self.input_norm = _norm_if(spec.extras["norm_before_fc"], taps * hidden, spec)
        self.fc_norm = nn.ModuleList(
            _norm_if(spec.extras["fc_norm"], hidden, spec) for _ in range(taps)
        )
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.layers: Any = nn.ModuleList([Eagle3Layer(spec)])
        self.norm = RMSNorm(hidden, spec.rms_norm_eps)

    def from_target(self, features: Tensor) -> Tensor:
        taps = zip(
            self.fc_norm, self.input_norm(features).chunk(len(self.fc_norm), -1), strict=True
        )
        projected: Tensor = self.fc(torch.cat([norm(tap) for norm, tap in taps], -1))
        return projected

    def forward(self, hidden: Tensor, embedded: Tensor, step: LayerPass) -> tuple[Tensor, Tensor]:
        raw = self.layers[0](hidden, embedded, step)
        normed = self.norm(raw)
        return normed, normed if self.spec.extras["norm_output"] else raw

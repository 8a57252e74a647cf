"""The EAGLE-3 drafter. Parameter names are the checkpoint's, with `midlayer` as `layers.0`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.model import MLP, DecoderLayer, Norm, RMSNorm, Vocabulary
from dflash_forge.drafters.stepwise import LayerPass, StepAttention, StepwiseModel


def _norm_if(wanted: bool) -> Norm:
    return RMSNorm if wanted else nn.Identity


class Eagle3Layer(DecoderLayer):
    def __init__(self, config: ResolvedConfig) -> None:
        # Attention reads the token's embedding beside the hidden state.
        inputs, head_norm = 2 * config.hidden_size, _norm_if(config.extras["head_norms"])
        attention = StepAttention(config, inputs, head_norm, is_gated=False)
        super().__init__(config, attention, MLP(config))
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.norm_before_residual = config.extras["norm_before_residual"]

    def forward(self, hidden: Tensor, embedded: Tensor, step: LayerPass) -> Tensor:
        normed = self.hidden_norm(hidden)
        x = normed if self.norm_before_residual else hidden
        x = x + self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), step)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Eagle3Model(StepwiseModel):
    def __init__(self, config: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        hidden, taps, eps = config.hidden_size, len(config.target_layer_ids), config.rms_norm_eps
        self.input_norm = _norm_if(config.extras["norm_before_fc"])(taps * hidden, eps)
        tap_norm = _norm_if(config.extras["fc_norm"])
        self.fc_norm = nn.ModuleList(tap_norm(hidden, eps) for _ in range(taps))
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.layers = nn.ModuleList([Eagle3Layer(config)])
        self.norm = RMSNorm(hidden, eps)

    def from_target(self, features: Tensor) -> Tensor:
        taps = self.input_norm(features).chunk(len(self.fc_norm), -1)
        normed = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        projected: Tensor = self.fc(torch.cat(normed, -1))
        return projected

    def forward(self, hidden: Tensor, embedded: Tensor, step: LayerPass) -> tuple[Tensor, Tensor]:
        raw = self.layers[0](hidden, embedded, step)
        normed = self.norm(raw)
        return normed, normed if self.config.extras["norm_output"] else raw

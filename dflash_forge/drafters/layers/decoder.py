"""The layer that DFlash and its relatives stack, and the token tables that they share."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn
from transformers.activations import ACT2FN

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.layers.attention import Attention, KeysValues, RMSNorm, Rotation


@dataclass(frozen=True)
class Vocabulary:
    """The target's tables, or the drafter's own where its checkpoint has them."""

    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor  # [draft vocabulary, hidden], on the drafter's device
    token_ids: Tensor | None = None  # the target's id for each row of a reduced head
    mask_row: Tensor | None = None  # from mask_embedding.pt

    def target_ids(self, rows: Tensor) -> Tensor:
        """Rows of the head as the target's token ids."""
        return rows if self.token_ids is None else self.token_ids[rows]

    def over_target_ids(self, proposed: Tensor | None, ids: Tensor | None) -> Tensor | None:
        """Distributions over the tokens `ids`, spread over the target's whole vocabulary."""
        if proposed is None or ids is None:
            return proposed
        spread = proposed.new_zeros(len(proposed), len(self.embedding))
        return spread.scatter_add_(1, ids.expand_as(proposed), proposed)


class MLP(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        if spec.hidden_act not in ACT2FN:
            raise ForgeError(
                "config-value-invalid",
                f"The drafter's hidden_act is {spec.hidden_act!r}, which transformers lacks.",
                'Correct it; published drafters use "silu".',
            )
        self.gate_proj = nn.Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.up_proj = nn.Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.down_proj = nn.Linear(spec.intermediate_size, spec.hidden_size, bias=False)
        self.activation = ACT2FN[spec.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    """`x` is [batch, anchors, block, hidden]."""

    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)

    def forward(self, x: Tensor, context: KeysValues, rotate: Rotation, mask: Tensor) -> Tensor:
        x = x + self.attend(self.input_layernorm(x), context, rotate, mask)
        return x + self.feed_forward(self.post_attention_layernorm(x))

    def attend(self, x: Tensor, context: KeysValues, rotate: Rotation, mask: Tensor) -> Tensor:
        mixed: Tensor = self.self_attn(x.flatten(1, 2), context, rotate, mask)
        return mixed.view_as(x)

    def feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.mlp(x)
        return output

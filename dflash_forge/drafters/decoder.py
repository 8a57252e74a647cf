"""The decoder layer that DFlash and its relatives stack: positions, masks, attention and MLP."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Qwen3Config
from transformers.activations import ACT2FN
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.machine import without_cudnn_attention

KeysValues = tuple[Tensor, Tensor]  # each [batch, kv heads, positions, head dim]


@dataclass(frozen=True)
class Rotation:
    """RoPE at some positions. `cos` and `sin` are [batch, 1, positions, rotary dim]."""

    cos: Tensor
    sin: Tensor
    interleaved: bool

    def __call__(self, x: Tensor) -> Tensor:
        width = self.cos.shape[-1]
        if width < x.shape[-1]:
            return torch.cat([self(x[..., :width]), x[..., width:]], dim=-1)
        # Queries and keys are reordered alike, which leaves their dot product unchanged.
        if self.interleaved:
            x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
        first, second = x.chunk(2, dim=-1)
        return x * self.cos + torch.cat([-second, first], dim=-1) * self.sin


class RotaryEmbedding:
    """Not a module, so that casting the drafter never rounds the frequencies."""

    def __init__(self, spec: ResolvedConfig) -> None:
        self.interleaved = not spec.rope_is_neox_style
        parameters = {"rope_type": "default", **(spec.rope_scaling or {})}
        settings = {
            "head_dim": int(spec.head_dim * spec.partial_rotary_factor),
            "max_position_embeddings": spec.max_position_embeddings,
            "rope_parameters": {**parameters, "rope_theta": spec.rope_theta},
        }
        try:
            with torch.device("cpu"):  # also while the weights are built on the meta device
                self.table = Qwen3RotaryEmbedding(Qwen3Config(**settings))
        except Exception as cause:  # transformers has no one type for a bad config
            raise ForgeError(
                "config-value-invalid",
                f"transformers cannot build the drafter's RoPE from {parameters}: {cause!r}.",
                "Correct rope_parameters in the drafter's config.",
            ) from cause

    def at(self, positions: Tensor, like: Tensor) -> Rotation:
        if self.table.inv_freq.device != like.device:
            self.table.to(like.device)  # or it would be copied there at every call
        cos, sin = self.table(like, positions)
        return Rotation(cos[:, None], sin[:, None], self.interleaved)


def visibility(
    positions: Tensor, context: int, ends: Tensor | None, causal: bool, window: int | None
) -> Tensor:
    """Which keys each query sees, as [batch, 1, queries, context + queries].

    `positions` is [batch, anchors, block]. A block sees the context before its anchor, and itself.
    """
    batch, anchors, block = positions.shape
    device = positions.device
    queries = positions.flatten(1)
    past = torch.arange(context, device=device).expand(batch, -1)
    owner = torch.arange(anchors, device=device).repeat_interleave(block)
    before_anchor = past[:, None, :] < positions[:, :, 0][:, owner, None]
    same_block = (owner[:, None] == owner).expand(batch, -1, -1)
    if ends is not None:
        same_block = same_block & (queries < ends[:, None])[:, None, :]
    visible = torch.cat([before_anchor, same_block], dim=-1)
    if causal or window:
        distance = queries[:, :, None] - torch.cat([past, queries], dim=-1)[:, None, :]
        if causal:
            visible &= distance >= 0
        if window:
            visible &= distance.abs() < window
    return visible[:, None]


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


class BlockAttention(nn.Module):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        hidden, head_dim, bias = spec.hidden_size, spec.head_dim, spec.attention_bias
        heads, kv_heads = spec.num_attention_heads, spec.num_key_value_heads
        self.head_dim = head_dim
        self.q_proj = nn.Linear(hidden, heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(hidden, kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(hidden, kv_heads * head_dim, bias=bias)
        self.o_proj = nn.Linear(heads * head_dim, hidden, bias=bias)
        self.q_norm = RMSNorm(head_dim, spec.rms_norm_eps)
        self.k_norm = RMSNorm(head_dim, spec.rms_norm_eps)
        self.value_scale = spec.attention_value_scale

    def keys_values(self, x: Tensor, rotate: Rotation) -> KeysValues:
        keys = rotate(self.k_norm(self._heads(self.k_proj(x))))
        values = self._heads(self.v_proj(x))
        return keys, values if self.value_scale == 1 else values * self.value_scale

    def forward(self, x: Tensor, context: KeysValues, rotate: Rotation, mask: Tensor) -> Tensor:
        queries = rotate(self.q_norm(self._heads(self.q_proj(x))))
        own = self.keys_values(x, rotate)
        keys, values = (torch.cat(pair, dim=2) for pair in zip(context, own, strict=True))
        # With a mask, `enable_gqa` rules out CUDA's fast kernels. So the heads that share keys
        # go in as one head with more queries.
        group = queries.shape[1] // keys.shape[1]
        grouped = queries.unflatten(1, (-1, group)).flatten(2, 3)
        mask = mask.repeat(1, 1, group, 1)
        with without_cudnn_attention():
            mixed = F.scaled_dot_product_attention(grouped, keys, values, mask)
        mixed = mixed.unflatten(2, (group, -1)).flatten(1, 2)
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim).transpose(1, 2)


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


class BlockLayer(nn.Module):
    """`x` is [batch, anchors, block, hidden]."""

    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = BlockAttention(spec)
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

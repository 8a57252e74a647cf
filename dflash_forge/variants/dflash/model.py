"""The DFlash drafter. Parameter names are the checkpoint's.

A block is one known token, the anchor, followed by mask tokens. It attends to the target's
features before the anchor, and to itself. The live loop drafts one block against a cache; training
and scoring draft many blocks of many sequences at once, through the same code:

    context = drafter.context(drafter.fc(features))
    hidden = drafter(context, drafter.blocks(tokens.gather(1, anchors)), anchors)
    logits = drafter.logits(hidden)  # [:, :, j] is for the token at anchors + 1 + j
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache
from transformers.activations import ACT2FN

from dflash_forge.config.model import FULL, SLIDING, DrafterSpec
from dflash_forge.findings import ForgeError
from dflash_forge.layers.attention import Attention, KeysValues, RMSNorm, Rope, Rotation, visibility
from dflash_forge.layers.cpu_products import head_product
from dflash_forge.variants.dflash2.model import BlockConv, Selector

# Blocks that share a pass pay for each other's masked keys, so a pass is kept short.
CPU_PASS_POSITIONS = 256
GPU_PASS_POSITIONS = 2048


def required(spec: DrafterSpec, name: str) -> Any:
    value = getattr(spec, name)
    if value is None:
        raise ForgeError(
            "config-key-missing",
            f"The drafter cannot run: its config does not give {name}.",
            "Add it, or write a full config with `dflash-forge infer-config`.",
        )
    return value


class MLP(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.up_proj = nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)
        self.activation: Callable[[Tensor], Tensor] = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        hidden = required(spec, "hidden_size")
        self.input_layernorm = RMSNorm(hidden)
        self.self_attn = Attention(
            hidden,
            required(spec, "num_attention_heads"),
            required(spec, "num_key_value_heads"),
            required(spec, "head_dim"),
            bias=bool(spec.attention_bias),
        )
        self.post_attention_layernorm = RMSNorm(hidden)
        self.mlp = MLP(hidden, required(spec, "intermediate_size"))
        self.attention_conv = self._conv(spec)
        self.mlp_conv = self._conv(spec)

    @staticmethod
    def _conv(spec: DrafterSpec) -> BlockConv | None:
        if spec.variant != "dflash2":
            return None
        sizes = ("hidden_size", "conv_kernel_size", "conv_group_size")
        return BlockConv(*(required(spec, name) for name in sizes))

    def forward(self, x: Tensor, context: KeysValues, rotate: Rotation, mask: Tensor) -> Tensor:
        def attend(blocks: Tensor) -> Tensor:
            mixed: Tensor = self.self_attn(blocks.flatten(1, 2), context, rotate, mask)
            return mixed.view_as(blocks)

        normed = self.input_layernorm(x)
        x = x + (self.attention_conv(normed, attend) if self.attention_conv else attend(normed))
        normed = self.post_attention_layernorm(x)
        update: Tensor = self.mlp_conv(normed, self.mlp) if self.mlp_conv else self.mlp(normed)
        return x + update


class Drafter(nn.Module):
    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor  # [draft vocabulary, hidden]

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        hidden = required(spec, "hidden_size")
        taps = len(required(spec, "target_layer_ids"))
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden)
        self.layers: Any = nn.ModuleList(
            Layer(spec) for _ in range(required(spec, "num_hidden_layers"))
        )
        self.norm = RMSNorm(hidden)
        self.candidate_selector = None
        if spec.variant == "dflash2":
            sizes = required(spec, "vocab_size"), required(spec, "selector_rank")
            self.candidate_selector = Selector(hidden, *sizes)
        self.token_ids: Tensor | None = None  # the target's id for each row of a reduced head
        self.mask_row: Tensor | None = None  # from mask_embedding.pt
        self.configure(spec)

    def configure(self, spec: DrafterSpec) -> None:
        """Adopt the values that no weight shape depends on. Cheap: nothing is reloaded."""
        self.spec = spec
        self.block_size: int = required(spec, "block_size")
        required(spec, "rope_theta")
        self.rope = Rope(spec, required(spec, "head_dim"))
        self.reach = [_reach(spec, kind) for kind in spec.layer_types or [FULL] * len(self.layers)]
        for module in self.modules():
            if isinstance(module, RMSNorm):
                module.eps = required(spec, "rms_norm_eps")
            elif isinstance(module, Attention):
                module.value_scale = spec.attention_value_scale
            elif isinstance(module, MLP):
                module.activation = _activation(spec.hidden_act or "silu")

    def borrow(self, embedding: Tensor, head: Tensor) -> None:
        """Use the target's embedding and head, unless the checkpoint brought its own."""
        if not hasattr(self, "embedding"):
            self.embedding = embedding.detach()
        if not hasattr(self, "head"):
            rows = head if self.token_ids is None else head[self.token_ids.to(head.device)]
            self.head = rows.detach().to(self.fc.weight)

    @property
    def has_vocabulary(self) -> bool:
        return hasattr(self, "embedding") and hasattr(self, "head")

    @property
    def drafts_per_step(self) -> int:
        return self.block_size if self.spec.sample_from_anchor else self.block_size - 1

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens.to(self.embedding.device), self.embedding).to(self.fc.weight)

    def blocks(self, anchor_tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, anchors] -> [batch, anchors, block, hidden]. `mask` replaces the mask's row."""
        if mask is None:
            mask = self.mask_row
        if mask is None:
            mask = self.embedding[required(self.spec, "mask_token_id")]
        anchors = self.embed(anchor_tokens)[:, :, None]
        masks = mask.to(anchors).expand(*anchor_tokens.shape, self.block_size - 1, -1)
        blocks = torch.cat([anchors, masks], dim=2)
        scale = self.spec.input_embedding_scale
        return blocks if scale is None else blocks * scale

    def context(self, projected: Tensor, cache: DynamicCache | None = None) -> list[KeysValues]:
        """Each layer's keys and values for `fc`'s output [batch, positions, hidden].

        With a cache the positions continue it, and the whole context is returned.
        """
        start = 0 if cache is None else cache.get_seq_length()
        positions = torch.arange(start, start + projected.shape[1], device=projected.device)
        rotate = self.rope.at(positions[None], projected)
        features = self.hidden_norm(projected)
        new = [layer.self_attn.keys_values(features, rotate) for layer in self.layers]
        if cache is None:
            return new
        return [cache.update(keys, values, index) for index, (keys, values) in enumerate(new)]

    def forward(
        self, context: list[KeysValues], blocks: Tensor, anchors: Tensor, ends: Tensor | None = None
    ) -> Tensor:
        """Hidden states [batch, anchors, drafts, hidden] of the blocks that start at `anchors`.

        `ends` [batch] cuts blocks short there, as decoding does at its token limit.
        """
        limit = CPU_PASS_POSITIONS if blocks.is_cpu else GPU_PASS_POSITIONS
        count = max(1, limit // blocks.shape[2])
        parts = zip(blocks.split(count, dim=1), anchors.split(count, dim=1), strict=True)
        hidden = torch.cat([self._pass(context, *part, ends) for part in parts], dim=1)
        return hidden if self.spec.sample_from_anchor else hidden[:, :, 1:]

    def _pass(
        self, context: list[KeysValues], x: Tensor, anchors: Tensor, ends: Tensor | None
    ) -> Tensor:
        positions = anchors[:, :, None] + torch.arange(x.shape[2], device=x.device)
        rotate = self.rope.at(positions.flatten(1), x)
        length = context[0][0].shape[2]
        masks = {reach: visibility(positions, length, ends, *reach) for reach in set(self.reach)}
        for layer, past, reach in zip(self.layers, context, self.reach, strict=True):
            x = layer(x, past, rotate, masks[reach])
        normed: Tensor = self.norm(x)
        return normed

    def logits(self, hidden: Tensor, head: Tensor | None = None) -> Tensor:
        """Logits over the rows of the drafter's head, or of `head` (some of those rows, say)."""
        logits = head_product(hidden, self.head if head is None else head)
        if self.spec.output_multiplier is not None:
            logits = logits * self.spec.output_multiplier
        if cap := self.spec.final_logit_softcapping:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def target_ids(self, rows: Tensor) -> Tensor:
        """Rows of the head as the target's token ids."""
        return rows if self.token_ids is None else self.token_ids[rows]

    def shortlist(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """DFlash 2's candidates at each position: their logits, and the target's ids for them."""
        count = min(required(self.spec, "selector_top_k"), len(self.head))
        logits, rows = self.logits(hidden).topk(count)
        return logits, self.target_ids(rows)

    def choose(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """The greedy draft at each position, given the token before it (DFlash 1 ignores that)."""
        if self.candidate_selector is None:
            return self.target_ids(self.logits(hidden).argmax(-1))
        logits, ids = self.shortlist(hidden)
        scores = logits + self.candidate_selector(hidden, previous, ids)
        return ids.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]


def _reach(spec: DrafterSpec, layer_type: str) -> tuple[bool, int | None]:
    """Whether a layer is causal, and its window."""
    slides = layer_type == SLIDING
    causal = slides if spec.is_causal is None else spec.is_causal
    return causal, required(spec, "sliding_window") if slides else None


def _activation(name: str) -> Any:
    if name not in ACT2FN:
        raise ForgeError(
            "config-value-invalid",
            f"The drafter's hidden_act is {name!r}, which transformers does not know.",
            'Correct it; published drafters use "silu".',
        )
    return ACT2FN[name]

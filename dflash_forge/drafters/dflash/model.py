"""The DFlash model.

A block is one known token, the anchor, followed by mask tokens. It attends to the target's
features before the anchor, and to itself. The live loop drafts one block against a cache; training
and scoring draft many blocks of many sequences at once, through the same code:

    context = drafter.context(drafter.fc(features))
    hidden = drafter(context, drafter.blocks(tokens.gather(1, anchors)), anchors)
    logits = drafter.logits(hidden)  # [:, :, j] is for the token at anchors + 1 + j
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from dflash_forge.config.model import SLIDING, ResolvedConfig
from dflash_forge.drafters.model import (
    MLP,
    DecoderLayer,
    DraftModel,
    KeysValues,
    LiveDrafts,
    Pick,
    Proposal,
    ReplayDrafts,
    RMSNorm,
    Rotation,
    Vocabulary,
)
from dflash_forge.targets.cpu import head_product
from dflash_forge.targets.machine import without_cudnn_attention

# Blocks that share a pass pay for each other's masked keys, so a pass is kept short.
CPU_PASS_POSITIONS = 256
GPU_PASS_POSITIONS = 2048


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


class BlockAttention(nn.Module):
    def __init__(self, config: ResolvedConfig) -> None:
        super().__init__()
        hidden, head_dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim = head_dim
        self.q_proj = nn.Linear(hidden, heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(hidden, kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(hidden, kv_heads * head_dim, bias=bias)
        self.o_proj = nn.Linear(heads * head_dim, hidden, bias=bias)
        self.q_norm = RMSNorm(head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(head_dim, config.rms_norm_eps)
        self.value_scale = config.attention_value_scale

    def keys_values(self, x: Tensor, rotate: Rotation) -> KeysValues:
        keys = rotate(self.k_norm(self._heads(self.k_proj(x))))
        values = self._heads(self.v_proj(x))
        return keys, values if self.value_scale == 1 else values * self.value_scale

    def forward(self, x: Tensor, context: KeysValues, rotate: Rotation, mask: Tensor) -> Tensor:
        """`x` is [batch, anchors, block, hidden]."""
        flat = x.flatten(1, 2)
        queries = rotate(self.q_norm(self._heads(self.q_proj(flat))))
        own = self.keys_values(flat, rotate)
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
        return output.view_as(x)

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim).transpose(1, 2)


class DFlashModel(DraftModel):
    layer_class: type[DecoderLayer] = DecoderLayer
    fills_trees = True

    def __init__(self, config: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        hidden = config.hidden_size
        self.fc = nn.Linear(len(config.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(
            self.layer_class(config, BlockAttention(config), MLP(config))
            for _ in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        window = config.sliding_window if config.slides else None
        windows = [window if kind == SLIDING else None for kind in config.layer_types]
        self.reach = list(zip(config.causal, windows, strict=True))

    def within(self, size: int) -> DFlashModel:
        """With no layer seeing further back than that, and each as causal as it was."""
        other = copy(self)
        other.reach = [(causal, min(window or size, size)) for causal, window in self.reach]
        return other

    def live(self) -> LiveDrafts:
        return _BlockLive(self)

    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        return BlockReplay(self, features, texts)

    def blocks(self, anchor_tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, anchors] -> [batch, anchors, block, hidden]. `mask` replaces the mask's row."""
        if mask is None:
            mask = self.vocabulary.mask_row
        if mask is None:
            mask = self.embedding[self.config.mask_token_id]
        anchors = self.embed(anchor_tokens)[:, :, None]
        masks = mask.to(anchors).expand(*anchor_tokens.shape, self.config.block_size - 1, -1)
        blocks = torch.cat([anchors, masks], dim=2)
        scale = self.config.input_embedding_scale
        return blocks if scale == 1 else blocks * scale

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
        first = 0 if self.config.sample_from_anchor else 1
        return hidden[:, :, first : first + self.drafts_per_step]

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
        logits = super().logits(hidden, head)
        if self.config.output_multiplier != 1:
            logits = logits * self.config.output_multiplier
        if cap := self.config.final_logit_softcapping:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def draft_logits(self, hidden: Tensor, previous: Tensor, rows: Tensor | None = None) -> Tensor:
        """Logits for blocks [..., drafts, hidden], given the token before each draft.

        With `rows`, only for those rows of the head.
        """
        return self.logits(hidden, None if rows is None else self.head[rows])

    def propose(self, hidden: Tensor, anchor: Tensor, pick: Pick) -> Proposal:
        """A draft for each row of `hidden` [drafts, hidden]."""
        rows, proposed = pick(self.logits(hidden))
        return self.proposal(self.target_ids(rows), [proposed])


class _BlockLive(LiveDrafts):
    def __init__(self, drafter: DFlashModel) -> None:
        self.drafter, self.cache = drafter, DynamicCache()

    def propose(self, features: Tensor, text: list[int], limit: int, pick: Pick) -> Proposal:
        """The block shrinks at the token limit, as z-lab's does."""
        drafter, start = self.drafter, len(text) - 1
        context = drafter.context(drafter.fc(features[None].to(drafter.fc.weight)), self.cache)
        # Filled on the device: a copy from the host would wait for the work queued there.
        anchor = torch.full((1,), text[-1], device=drafter.fc.weight.device)
        block = drafter.blocks(anchor[None])[:, :, : limit - start]
        hidden = drafter(context, block, anchor.new_full((1, 1), start))
        return drafter.propose(hidden[0, 0, : limit - start - 2], anchor, pick)


class BlockReplay(ReplayDrafts):
    drafter: DFlashModel
    takes_first_of_equals = True  # as argmax does

    def __init__(self, drafter: DFlashModel, features: Sequence[Tensor], texts: Tensor) -> None:
        self.drafter, like = drafter, drafter.fc.weight
        self.texts = texts.to(like.device)
        pieces = (each.split(GPU_PASS_POSITIONS) for each in features)  # they are fc's widest part
        projected = [torch.cat([drafter.fc(piece.to(like)) for piece in each]) for each in pieces]
        self.context = drafter.context(pad_sequence(projected, batch_first=True))
        ids = drafter.target_ids(torch.arange(len(drafter.head), device=like.device))
        self.used = torch.isin(ids, self.texts)
        self.used_ids, self.used_head = ids[self.used], drafter.head[self.used]

    def states(self, rows: Tensor, anchors: Tensor, limits: Tensor) -> Tensor:
        seen = int(anchors.max())
        rows, anchors, limits = torch.stack([rows, anchors, limits]).to(self.texts.device)
        context = [(keys[rows, :, :seen], values[rows, :, :seen]) for keys, values in self.context]
        blocks = self.drafter.blocks(self.texts[rows, anchors][:, None])
        hidden: Tensor = self.drafter(context, blocks, anchors[:, None], limits)
        return hidden[:, 0]

    def may_choose(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The head is most of the cost, so only the rows of tokens in these texts are tried."""
        return self.ranks_within(self.drafter.logits(states, self.used_head), tokens)

    def ranks_within(self, logits: Tensor, tokens: Tensor, count: int = 1) -> Tensor:
        """Whether each token is among the `count` highest of `logits`, which span `used_ids`."""
        is_token = self.used_ids == tokens[..., None]
        own = (logits * is_token).sum(-1, keepdim=True)
        better = logits > own
        if self.takes_first_of_equals:
            better |= (logits == own) & (is_token.cumsum(-1) == 0)
        return is_token.any(-1) & (better.sum(-1) < count)


class ChainedModel(DFlashModel):
    """DFlash with a head that goes left to right, adding to each slot's logits a low-rank bias.

    That is `bias_table` times a code, which depends on the drafts before the slot.
    """

    fills_trees = False

    @property
    @abstractmethod
    def bias_table(self) -> Tensor:
        """[rows of the head, rank]"""

    @abstractmethod
    def step(
        self, index: int, hidden: Tensor, previous: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The codes [blocks, rank] for each block's draft `index`, and the state to go on from."""

    def codes(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """[..., drafts, rank], for slots whose earlier tokens are all known."""
        slots = zip(hidden.unbind(-2), previous.unbind(-1), strict=True)
        codes, state = [], None
        for index, (slot, token) in enumerate(slots):
            code, state = self.step(index, slot.reshape(-1, slot.shape[-1]), token.flatten(), state)
            codes.append(code)
        return torch.stack(codes, dim=1).view(*previous.shape, -1)

    def biased(self, hidden: Tensor, codes: Tensor, head: Tensor, table: Tensor) -> Tensor:
        return self.logits(hidden, head) + head_product(codes, table)

    def draft_logits(self, hidden: Tensor, previous: Tensor, rows: Tensor | None = None) -> Tensor:
        which = slice(None) if rows is None else rows
        codes = self.codes(hidden, previous)
        return self.biased(hidden, codes, self.head[which], self.bias_table[which])

    def propose(self, hidden: Tensor, anchor: Tensor, pick: Pick) -> Proposal:
        chain, distributions, state = [anchor], [], None
        for index, logits in enumerate(self.logits(hidden)):
            code, state = self.step(index, hidden[index, None], chain[-1], state)
            row, distribution = pick(logits + head_product(code, self.bias_table))
            chain.append(self.target_ids(row))
            distributions.append(distribution)
        return self.proposal(torch.cat(chain)[1:], distributions)

    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        return _ChainedReplay(self, features, texts)


class _ChainedReplay(BlockReplay):
    """A state is a slot's hidden state and its code, so that each slot can be judged alone."""

    drafter: ChainedModel

    def __init__(self, drafter: ChainedModel, features: Sequence[Tensor], texts: Tensor) -> None:
        super().__init__(drafter, features, texts)
        self.used_table = drafter.bias_table[self.used]

    def states(self, rows: Tensor, anchors: Tensor, limits: Tensor) -> Tensor:
        hidden = super().states(rows, anchors, limits)
        span = anchors[:, None] + torch.arange(hidden.shape[1], device=anchors.device)
        previous = self.texts[rows.to(hidden.device)[:, None], span.to(hidden.device)]
        return torch.cat([hidden, self.drafter.codes(hidden, previous)], dim=-1)

    def choose(self, states: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        drafter = self.drafter
        logits = self._logits(torch.cat(list(states)), drafter.head, drafter.bias_table)
        return drafter.target_ids(logits.argmax(-1))

    def may_choose(self, states: Tensor, tokens: Tensor) -> Tensor:
        return self.ranks_within(self._logits(states, self.used_head, self.used_table), tokens)

    def _logits(self, states: Tensor, head: Tensor, table: Tensor) -> Tensor:
        width = head.shape[1]
        return self.drafter.biased(states[..., :width], states[..., width:], head, table)

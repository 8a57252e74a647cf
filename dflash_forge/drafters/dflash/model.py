"""The DFlash drafter. Parameter names are the checkpoint's.

A block is one known token, the anchor, followed by mask tokens. It attends to the target's
features before the anchor, and to itself. The live loop drafts one block against a cache; training
and scoring draft many blocks of many sequences at once, through the same code:

    context = drafter.context(drafter.fc(features))
    hidden = drafter(context, drafter.blocks(tokens.gather(1, anchors)), anchors)
    logits = drafter.logits(hidden)  # [:, :, j] is for the token at anchors + 1 + j
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from dflash_forge.config.model import SLIDING, ResolvedConfig
from dflash_forge.drafters.layers.attention import KeysValues, RMSNorm, Rope, visibility
from dflash_forge.drafters.layers.cpu_products import head_product
from dflash_forge.drafters.layers.decoder import Layer, Vocabulary
from dflash_forge.drafters.layers.proposer import LiveDrafts, Pick, Proposal, Proposer, ReplayDrafts

# Blocks that share a pass pay for each other's masked keys, so a pass is kept short.
CPU_PASS_POSITIONS = 256
GPU_PASS_POSITIONS = 2048


class Drafter(nn.Module, Proposer):
    layer_class: type[Layer] = Layer
    unused_tensors: tuple[str, ...] = ()  # a checkpoint may hold them; no draft depends on them
    takes_first_of_equals = True  # as argmax does
    fills_trees = True  # each slot has a distribution of its own, as DDTree needs

    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.spec, self.vocabulary, hidden = spec, vocabulary, spec.hidden_size
        self.embedding, self.head = vocabulary.embedding.detach(), vocabulary.head.detach()
        self.fc = nn.Linear(len(spec.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden, spec.rms_norm_eps)
        self.layers: Any = nn.ModuleList(
            self.layer_class(spec) for _ in range(spec.num_hidden_layers)
        )
        self.norm = RMSNorm(hidden, spec.rms_norm_eps)
        self.rope = Rope(spec)
        windows = [spec.sliding_window if kind == SLIDING else None for kind in spec.layer_types]
        self.reach = list(zip(spec.causal, windows, strict=True))
        # Drafts come from this many of the highest logits; None if a head can raise any token.
        self.shortlist_size: int | None = 1

    def with_config(self, spec: ResolvedConfig) -> Drafter:
        """A drafter that shares these weights. Only values that no shape depends on may differ."""
        with torch.device("meta"):
            other = type(self)(spec, self.vocabulary)
        other.load_state_dict(self.state_dict(), assign=True)
        return other.requires_grad_(False)

    @property
    def drafts_per_step(self) -> int:
        return self.spec.drafts_per_step

    def live(self) -> LiveDrafts:
        return _Live(self)

    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        return Replay(self, features, texts)

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens.to(self.embedding.device), self.embedding).to(self.fc.weight)

    def blocks(self, anchor_tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, anchors] -> [batch, anchors, block, hidden]. `mask` replaces the mask's row."""
        if mask is None:
            mask = self.vocabulary.mask_row
        if mask is None:
            mask = self.embedding[self.spec.mask_token_id]
        anchors = self.embed(anchor_tokens)[:, :, None]
        masks = mask.to(anchors).expand(*anchor_tokens.shape, self.spec.block_size - 1, -1)
        blocks = torch.cat([anchors, masks], dim=2)
        scale = self.spec.input_embedding_scale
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
        first = 0 if self.spec.sample_from_anchor else 1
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
        """Logits over the rows of the drafter's head, or of `head` (some of those rows, say)."""
        logits = head_product(hidden, self.head if head is None else head)
        if self.spec.output_multiplier != 1:
            logits = logits * self.spec.output_multiplier
        if cap := self.spec.final_logit_softcapping:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def draft_logits(self, hidden: Tensor, previous: Tensor, rows: Tensor | None = None) -> Tensor:
        """Logits for blocks [..., drafts, hidden], given the token before each draft.

        With `rows`, only for those rows of the head.
        """
        return self.logits(hidden, None if rows is None else self.head[rows])

    def target_ids(self, rows: Tensor) -> Tensor:
        return self.vocabulary.target_ids(rows)

    def choose(self, hidden: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        """As `ReplayDrafts.choose`. DFlash 1 has no use for the tokens before."""
        return self.target_ids(self.logits(torch.cat(list(hidden))).argmax(-1))

    def propose(self, hidden: Tensor, anchor: Tensor, pick: Pick) -> Proposal:
        """A draft for each row of `hidden` [drafts, hidden]."""
        rows, proposed = pick(self.logits(hidden))
        tables = self.vocabulary
        return tables.target_ids(rows), tables.over_target_ids(proposed, tables.token_ids)


class _Live(LiveDrafts):
    def __init__(self, drafter: Drafter) -> None:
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


class Replay(ReplayDrafts):
    def __init__(self, drafter: Drafter, features: Sequence[Tensor], texts: Tensor) -> None:
        self.drafter, like = drafter, drafter.fc.weight
        self.texts = texts.to(like.device)
        projected = [drafter.fc(each.to(like)) for each in features]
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

    def choose(self, states: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        return self.drafter.choose(states, previous)

    def may_choose(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The head is most of the cost, so only the rows of tokens in these texts are tried."""
        if self.drafter.shortlist_size is None:
            return super().may_choose(states, tokens)
        logits = self.drafter.logits(states, self.used_head)
        return self.ranks_within(logits, tokens, self.drafter.shortlist_size)

    def ranks_within(self, logits: Tensor, tokens: Tensor, count: int) -> Tensor:
        """Whether each token is among the `count` highest of `logits`, which span `used_ids`."""
        is_token = self.used_ids == tokens[..., None]
        own = (logits * is_token).sum(-1, keepdim=True)
        better = logits > own
        if self.drafter.takes_first_of_equals:
            better |= (logits == own) & (is_token.cumsum(-1) == 0)
        return is_token.any(-1) & (better.sum(-1) < count)

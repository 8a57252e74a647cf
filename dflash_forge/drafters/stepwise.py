"""Drafters that run one layer once for each draft, such as MTP heads and EAGLE-3.

The layer reads the target's state at a position together with the next token, and predicts the
token after that. For each further draft it reads its own output and its own token.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.model import (
    DraftModel,
    KeysValues,
    LiveDrafts,
    Norm,
    Pick,
    Proposal,
    ReplayDrafts,
    Rotation,
)


class LayerPass:
    """One pass of the layer: its positions, what it may attend to, and the keys that it adds."""

    def __init__(self, rotate: Rotation, past: KeysValues | None, visible: Tensor | None) -> None:
        """`visible` is [batch, 1, queries, all keys]; None is causal attention with no past."""
        self.rotate, self.past, self.visible = rotate, past, visible

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is [batch, positions, heads, head dim], before RoPE. `past` gains the new keys."""
        queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
        queries, keys = self.rotate(queries), self.rotate(keys)
        if self.past:
            keys, values = torch.cat([self.past[0], keys], 2), torch.cat([self.past[1], values], 2)
        self.past, group = (keys, values), queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, self.visible, is_causal=self.visible is None
        )
        return mixed.transpose(1, 2)


class StepAttention(nn.Module):
    def __init__(self, config: ResolvedConfig, inputs: int, norm: Norm, is_gated: bool) -> None:
        super().__init__()
        self.head_dim, self.is_gated, bias = config.head_dim, is_gated, config.attention_bias
        queries = config.num_attention_heads * self.head_dim
        keys = config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(inputs, 2 * queries if is_gated else queries, bias)
        self.k_proj, self.v_proj = nn.Linear(inputs, keys, bias), nn.Linear(inputs, keys, bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, config.extras.get("output_bias", bias))
        self.q_norm, self.k_norm = (norm(self.head_dim, config.rms_norm_eps) for _ in range(2))

    def forward(self, x: Tensor, step: LayerPass) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (each(x).unflatten(-1, (-1, self.head_dim)) for each in projections)
        if self.is_gated:  # each head's query, then its gate
            queries, gate = queries.unflatten(-2, (-1, 2)).unbind(-2)
        mixed = step.attend(self.q_norm(queries), self.k_norm(keys), values)
        if self.is_gated:
            mixed = mixed * gate.sigmoid()
        output: Tensor = self.o_proj(mixed.flatten(2))
        return output


class StepwiseModel(DraftModel):
    def from_target(self, features: Tensor) -> Tensor:
        """The layer's first input, from the target's states at the taps."""
        return features

    @abstractmethod
    def forward(self, hidden: Tensor, embedded: Tensor, step: LayerPass) -> tuple[Tensor, Tensor]:
        """The input of the output head, and the `hidden` of the next step."""

    def live(self) -> LiveDrafts:
        return _StepLive(self)

    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        return _StepReplay(self, features, texts)

    def run(
        self,
        hidden: Tensor,
        tokens: Tensor,
        positions: Tensor,
        past: KeysValues | None = None,
        visible: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, KeysValues]:
        """`tokens` [batch, count] follow `positions`. Also gives all keys and values so far."""
        step = LayerPass(self.rope.at(positions, hidden), past, visible)
        output, carried = self(hidden, self.embed(tokens), step)
        assert step.past
        return output, carried, step.past


class _StepLive(LiveDrafts):
    def __init__(self, drafter: StepwiseModel) -> None:
        self.drafter = drafter
        self.past: KeysValues | None = None  # of the committed positions, from the target's states

    def propose(self, features: Tensor, text: list[int], limit: int, pick: Pick) -> Proposal:
        drafter, end = self.drafter, len(text) - 1
        hidden = drafter.from_target(features[None].to(drafter.fc.weight))
        known = torch.arange(end, device=hidden.device)
        positions = known[None, end - len(features) :]
        tokens = torch.tensor([text[-len(features) :]], device=hidden.device)
        visible = None if self.past is None else (known <= positions[..., None])[:, None]
        output, hidden, self.past = drafter.run(hidden, tokens, positions, self.past, visible)
        past, drafts, distributions = self.past, [tokens[0, :0]], []
        for index in range(min(drafter.drafts_per_step, limit - end - 2)):
            if index:
                positions = positions[:, -1:] + 1
                visible = hidden.new_ones(1, 1, 1, end + index, dtype=torch.bool)
                output, hidden, past = drafter.run(
                    hidden[:, -1:], drafts[-1][None], positions, past, visible
                )
            row, distribution = pick(drafter.logits(output[:, -1]))
            drafts.append(drafter.target_ids(row))
            distributions.append(distribution)
        return drafter.proposal(torch.cat(drafts), distributions)


class _StepReplay(ReplayDrafts):
    """The first draft of every position comes from one pass over the whole texts."""

    drafter: StepwiseModel

    def __init__(self, drafter: StepwiseModel, features: Sequence[Tensor], texts: Tensor) -> None:
        self.drafter, self.texts = drafter, texts.to(drafter.fc.weight.device)
        inputs = [drafter.from_target(each.to(drafter.fc.weight)) for each in features]
        hidden = pad_sequence(inputs, batch_first=True)
        self.positions = torch.arange(hidden.shape[1], device=hidden.device)
        following = self.texts[:, 1 : hidden.shape[1] + 1]
        self.first, self.carried, self.past = drafter.run(hidden, following, self.positions[None])

    def states(self, rows: Tensor, anchors: Tensor, limits: Tensor) -> Tensor:
        seen = int(anchors.max())
        rows, anchors = torch.stack([rows, anchors]).to(self.texts.device)
        past = self.past[0][rows, :, :seen], self.past[1][rows, :, :seen]
        visible = (self.positions[:seen] < anchors[:, None])[:, None, None]
        outputs = [self.first[rows, anchors - 1, None]]
        hidden = self.carried[rows, anchors - 1, None]
        for index in range(1, self.drafter.drafts_per_step):
            positions, visible = anchors[:, None] + index - 1, F.pad(visible, (0, 1), value=True)
            tokens = self.texts[rows, anchors + index, None]
            output, hidden, past = self.drafter.run(hidden, tokens, positions, past, visible)
            outputs.append(output)
        return torch.cat(outputs, dim=1)

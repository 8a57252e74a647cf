"""What the live loop and replay ask of a drafter of any kind, and the modules that all share.

`features` are the target's states at the drafter's taps, joined: [positions, taps * hidden]. They
exist for every token of a text but the last, which is the anchor of the next drafts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Qwen3Config
from transformers.activations import ACT2FN
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.cpu import head_product

# Logits [rows, choices] to an index for each row and, unless greedy, the distributions drawn from.
Pick = Callable[[Tensor], tuple[Tensor, Tensor | None]]
# Drafts [count] as the target's ids and, unless greedy, their distributions over those ids.
Proposal = tuple[Tensor, Tensor | None]
KeysValues = tuple[Tensor, Tensor]  # each [batch, kv heads, positions, head dim]
Norm = Callable[[int, float], nn.Module]  # from a size and an epsilon
_Model = TypeVar("_Model", bound="DraftModel")


@dataclass(frozen=True)
class Vocabulary:
    """The target's tables, or the drafter's own where its checkpoint has them."""

    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor  # [draft vocabulary, hidden], on the drafter's device
    token_ids: Tensor | None = None  # the target's id for each row of a reduced head
    mask_row: Tensor | None = None  # from mask_embedding.pt


class LiveDrafts(ABC):
    """The drafter's state while one reply is decoded."""

    @abstractmethod
    def propose(self, features: Tensor, text: list[int], limit: int, pick: Pick) -> Proposal:
        """Drafts to follow `text`, leaving room below `limit` for the target's own token.

        `features` are those of the positions that were committed since the last call.
        """


class ReplayDrafts(ABC):
    """Greedy drafts for a batch of finished texts.

    A draft counts only if all before it were right, so each may be conditioned on the text itself.
    That serves drafters that choose left to right, or run a step for each draft, in one call.
    """

    drafter: DraftModel

    @abstractmethod
    def states(self, rows: Tensor, anchors: Tensor, limits: Tensor) -> Tensor:
        """[rows, drafts, width] from which `choose` finds the drafts after each row's anchor."""

    def choose(self, states: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        """The drafts of several blocks, joined.

        Each block has the first few of its `states`, and the token before each of them.
        """
        rows = self.drafter.logits(torch.cat(list(states))).argmax(-1)
        return self.drafter.target_ids(rows)

    def may_choose(self, states: Tensor, tokens: Tensor) -> Tensor:
        """A cheap test that spares `choose` work. False must mean that it would not give this."""
        return torch.ones_like(tokens, dtype=torch.bool)


class DraftModel(nn.Module, ABC):
    """A variant's torch model. Parameter names are the checkpoint's."""

    fc: nn.Linear
    unused_tensors: tuple[str, ...] = ()  # a checkpoint may hold them; no draft depends on them
    fills_trees = False  # each slot has a distribution of its own, as DDTree needs

    def __init__(self, config: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config, self.vocabulary, self.rope = config, vocabulary, RotaryEmbedding(config)
        self.embedding, self.head = vocabulary.embedding.detach(), vocabulary.head.detach()

    def with_config(self: _Model, config: ResolvedConfig) -> _Model:
        """A model that shares these weights. Only values that no shape depends on may differ."""
        with torch.device("meta"):
            other = type(self)(config, self.vocabulary)
        other.load_state_dict(self.state_dict(), assign=True)
        return other.requires_grad_(False)

    @property
    def drafts_per_step(self) -> int:
        return self.config.drafts_per_step

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens.to(self.embedding.device), self.embedding).to(self.fc.weight)

    def target_ids(self, rows: Tensor) -> Tensor:
        """Rows of the head as the target's token ids."""
        return rows if self.vocabulary.token_ids is None else self.vocabulary.token_ids[rows]

    def logits(self, hidden: Tensor, head: Tensor | None = None) -> Tensor:
        """Logits over the rows of the drafter's head, or of `head` (some of those rows, say)."""
        return head_product(hidden, self.head if head is None else head)

    def proposal(
        self, drafts: Tensor, drawn_from: Sequence[Tensor | None], ids: Tensor | None = None
    ) -> Proposal:
        """Spreads distributions over `ids`, or over the head's rows, across the vocabulary."""
        sampled = [each for each in drawn_from if each is not None]
        proposed = torch.cat(sampled) if sampled else None
        ids = self.vocabulary.token_ids if ids is None else ids
        if proposed is None or ids is None:
            return drafts, proposed
        spread = proposed.new_zeros(len(proposed), len(self.embedding))
        return drafts, spread.scatter_add_(1, ids.expand_as(proposed), proposed)

    @abstractmethod
    def live(self) -> LiveDrafts: ...

    @abstractmethod
    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        """`texts` is [rows, positions], padded to at least `drafts_per_step` past each end."""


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

    def __init__(self, config: ResolvedConfig) -> None:
        self.interleaved = not config.rope_is_neox_style
        parameters = {"rope_type": "default", **(config.rope_scaling or {})}
        settings = {
            "head_dim": int(config.head_dim * config.partial_rotary_factor),
            "max_position_embeddings": config.max_position_embeddings,
            "rope_parameters": {**parameters, "rope_theta": config.rope_theta},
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


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, config: ResolvedConfig) -> None:
        super().__init__()
        if config.hidden_act not in ACT2FN:
            raise ForgeError(
                "config-value-invalid",
                f"The drafter's hidden_act is {config.hidden_act!r}, which transformers lacks.",
                'Correct it; published drafters use "silu".',
            )
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.activation = ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
        return output


class DecoderLayer(nn.Module):
    def __init__(
        self, config: ResolvedConfig, attention: nn.Module, mlp: nn.Module, norm: Norm = RMSNorm
    ) -> None:
        super().__init__()
        self.input_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(self, x: Tensor, *attention_args: Any) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *attention_args)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output

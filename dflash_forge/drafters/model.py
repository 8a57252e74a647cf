"""What the live loop and replay ask of a drafter of any kind.

`features` are the target's states at the drafter's taps, joined: [positions, taps * hidden]. They
exist for every token of a text but the last, which is the anchor of the next drafts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.decoder import RotaryEmbedding

# Logits [rows, choices] to an index for each row and, unless greedy, the distributions drawn from.
Pick = Callable[[Tensor], tuple[Tensor, Tensor | None]]
# Drafts [count] as the target's ids and, unless greedy, their distributions over those ids.
Proposal = tuple[Tensor, Tensor | None]
_Model = TypeVar("_Model", bound="DraftModel")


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

    def proposal(
        self, drafts: Tensor, drawn_from: Sequence[Tensor | None], ids: Tensor | None = None
    ) -> Proposal:
        """Spreads distributions over `ids`, or over the head's rows, across the vocabulary."""
        sampled = [each for each in drawn_from if each is not None]
        proposed = torch.cat(sampled) if sampled else None
        ids = self.token_ids if ids is None else ids
        if proposed is None or ids is None:
            return drafts, proposed
        spread = proposed.new_zeros(len(proposed), len(self.embedding))
        return drafts, spread.scatter_add_(1, ids.expand_as(proposed), proposed)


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

    @abstractmethod
    def states(self, rows: Tensor, anchors: Tensor, limits: Tensor) -> Tensor:
        """[rows, drafts, width] from which `choose` finds the drafts after each row's anchor."""

    @abstractmethod
    def choose(self, states: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        """The drafts of several blocks, joined.

        Each block has the first few of its `states`, and the token before each of them.
        """

    def may_choose(self, states: Tensor, tokens: Tensor) -> Tensor:
        """A cheap test that spares `choose` work. False must mean that it would not give this."""
        return torch.ones_like(tokens, dtype=torch.bool)


class DraftModel(nn.Module, ABC):
    """A variant's torch model. Parameter names are the checkpoint's."""

    fc: nn.Linear
    unused_tensors: tuple[str, ...] = ()  # a checkpoint may hold them; no draft depends on them
    fills_trees = False  # each slot has a distribution of its own, as DDTree needs

    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.spec, self.vocabulary, self.rope = spec, vocabulary, RotaryEmbedding(spec)
        self.embedding, self.head = vocabulary.embedding.detach(), vocabulary.head.detach()

    def with_config(self: _Model, spec: ResolvedConfig) -> _Model:
        """A model that shares these weights. Only values that no shape depends on may differ."""
        with torch.device("meta"):
            other = type(self)(spec, self.vocabulary)
        other.load_state_dict(self.state_dict(), assign=True)
        return other.requires_grad_(False)

    @property
    def drafts_per_step(self) -> int:
        return self.spec.drafts_per_step

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens.to(self.embedding.device), self.embedding).to(self.fc.weight)

    def target_ids(self, rows: Tensor) -> Tensor:
        return self.vocabulary.target_ids(rows)

    @abstractmethod
    def live(self) -> LiveDrafts: ...

    @abstractmethod
    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        """`texts` is [rows, positions], padded to at least `drafts_per_step` past each end."""

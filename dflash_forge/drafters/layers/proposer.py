"""What the live loop and replay ask of a drafter of any kind.

`features` are the target's states at the drafter's taps, joined: [positions, taps * hidden]. They
exist for every token of a text but the last, which is the anchor of the next drafts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Logits [rows, choices] to an index for each row and, unless greedy, the distributions drawn from.
Pick = Callable[[Tensor], tuple[Tensor, Tensor | None]]
# Drafts [count] as the target's ids and, unless greedy, their distributions over those ids.
Proposal = tuple[Tensor, Tensor | None]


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


class Proposer(ABC):
    @property
    @abstractmethod
    def drafts_per_step(self) -> int: ...

    @abstractmethod
    def live(self) -> LiveDrafts: ...

    @abstractmethod
    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        """`texts` is [rows, positions], padded to at least `drafts_per_step` past each end."""

"""DFlash with a head that goes left to right, adding to each slot's logits a low-rank bias."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.dflash import model as dflash
from dflash_forge.drafters.layers.cpu_products import head_product
from dflash_forge.drafters.layers.decoder import Vocabulary
from dflash_forge.drafters.layers.proposer import Pick, Proposal, ReplayDrafts


class ChainedDrafter(dflash.Drafter):
    """A draft's bias is `bias_table` times a code, which depends on the drafts before it."""

    fills_trees = False

    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(spec, vocabulary)
        self.shortlist_size = None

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

    def choose(self, hidden: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        padded = (pad_sequence(list(each), batch_first=True) for each in (hidden, previous))
        blocks = zip(self.codes(*padded), hidden, strict=True)
        codes = torch.cat([block[: len(slots)] for block, slots in blocks])
        logits = self.biased(torch.cat(list(hidden)), codes, self.head, self.bias_table)
        return self.target_ids(logits.argmax(-1))

    def propose(self, hidden: Tensor, anchor: Tensor, pick: Pick) -> Proposal:
        chain, distributions, state = [anchor], [], None
        for index, logits in enumerate(self.logits(hidden)):
            code, state = self.step(index, hidden[index, None], chain[-1], state)
            row, distribution = pick(logits + head_product(code, self.bias_table))
            chain.append(self.target_ids(row))
            if distribution is not None:
                distributions.append(distribution)
        proposed = torch.cat(distributions) if distributions else None
        tables = self.vocabulary
        return torch.cat(chain)[1:], tables.over_target_ids(proposed, tables.token_ids)

    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        return _Replay(self, features, texts)


class _Replay(dflash.Replay):
    """A state is a slot's hidden state and its code, so that each slot can be judged alone."""

    drafter: ChainedDrafter

    def __init__(self, drafter: ChainedDrafter, features: Sequence[Tensor], texts: Tensor) -> None:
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
        return self.ranks_within(self._logits(states, self.used_head, self.used_table), tokens, 1)

    def _logits(self, states: Tensor, head: Tensor, table: Tensor) -> Tensor:
        width = head.shape[1]
        return self.drafter.biased(states[..., :width], states[..., width:], head, table)

"""Choosing the mask token.

The mask's row is added at every draft position, so among all rows some tune the drafter to the text
at hand, as a soft prompt would. Such a row beats the true one by a little, on held-out text too.
So the row that the weights know best stays, unless another wins by far.
"""

from __future__ import annotations

from collections.abc import Sequence

from dflash_forge.search import masks
from dflash_forge.search.candidate import Candidate
from dflash_forge.search.race import CONFLICT, SOME, race
from dflash_forge.search.sample import Batch
from dflash_forge.search.scorer import Scorer

MOST_KNOWN = 32
PROPOSALS = 4
FINALISTS = 6  # of the known rows


class MaskSearch:
    def __init__(self, scorer: Scorer, usual: Sequence[int]) -> None:
        self.scorer, self.drafter = scorer, scorer.drafter
        self.is_needed = self.drafter.vocabulary.mask_row is None
        self.known = masks.rows_the_weights_know(self.drafter, MOST_KNOWN) if self.is_needed else []
        self.others = list(usual)  # the most usual first
        self._rounds = 0

    def choose(
        self, best: Candidate, batches: Sequence[Batch], *, descend: bool = False
    ) -> Candidate:
        """A second broad round means that the weights' row did not bring the drafter to life."""
        if not self.is_needed:
            return best
        if descend or self._rounds:
            self.others += masks.rows_by_descent(self.scorer, best, batches, PROPOSALS)
        self._rounds += 1
        tokens = masks.without_twins(self.drafter, [*self._distinct_known(), *self.others])
        first, *rest = self._with(best, tokens)
        return race(self.scorer, first, rest, batches, bar=SOME, least=CONFLICT)

    def rivals(self, best: Candidate) -> list[Candidate]:
        """One for each answer but the winner's."""
        tokens = [best.spec.mask_token_id, *self._distinct_known(), *self.others]
        return self._with(best, masks.without_twins(self.drafter, tokens)[1:])

    def _distinct_known(self) -> list[int]:
        return masks.without_twins(self.drafter, self.known)[:FINALISTS] if self.known else []

    @staticmethod
    def _with(best: Candidate, tokens: Sequence[int]) -> list[Candidate]:
        return [best.but(mask_token_id=token) for token in tokens]

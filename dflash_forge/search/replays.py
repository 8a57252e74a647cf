"""Acceptance of candidates, exactly as live decoding would count it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from math import inf

from dflash_forge.drafters.dflash.model import Drafter
from dflash_forge.measure.replay import replay
from dflash_forge.measure.statistics import Acceptance, PairedDifference, paired_difference
from dflash_forge.measure.trace import Trace
from dflash_forge.search.candidate import SEARCHED, Candidate

WORTH_DRAFTING = 0.02  # the gain in acceptance length that pays for a longer or wider draft


class Replays:
    def __init__(self, drafter: Drafter, trace: Trace, prompts: Sequence[int]) -> None:
        self.drafter, self.trace, self.prompts = drafter, trace, prompts
        self._steps: dict[str, list[list[int]]] = {}

    def acceptance(self, candidate: Candidate) -> Acceptance:
        return Acceptance.of(chain(*self._replay(candidate)), candidate.spec.drafts_per_step)

    def difference(self, first: Candidate, second: Candidate) -> PairedDifference:
        return paired_difference(self._replay(first), self._replay(second))

    def drafting_more(self, best: Candidate, sizes: Sequence[int], start: int) -> Candidate:
        """A short block scores well on the drafts that it makes; only acceptance shows the rest.

        Any gain is reason enough to go back toward the block size of the `start`.
        """
        steps = [{"block_size": size} for size in sorted(set(sizes)) if size > best.block]
        if top_k := best.spec.get("selector_top_k"):
            steps += [
                {"selector_top_k": k} for k in (16, 32) if top_k < k <= len(self.drafter.head)
            ]
        for step in steps:
            gain = self.difference(best.but(**step), best)
            pays = gain.is_clear and gain.value > WORTH_DRAFTING * self.acceptance(best).length
            if pays or (gain.value > 0 and step.get("block_size", inf) <= start):
                best = best.but(**step)
        return best

    def _replay(self, candidate: Candidate) -> list[list[int]]:
        key = repr([candidate.meaning(name) for name in SEARCHED])
        if key not in self._steps:
            drafter = self.drafter.with_config(candidate.spec)
            self._steps[key] = replay(drafter, self.trace, candidate.layers, indices=self.prompts)
        return self._steps[key]

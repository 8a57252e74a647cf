"""Whether every token of a reply is the target's own greedy choice.

Each reply goes through the target once more, whole, with a fresh cache that no rollback has
touched. Passes of different lengths round differently, so a token may lose a near-tie there. How
much rounding explains is measured: it is how far plain decoding's logits are from that same pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_forge.core.findings import Finding, error, info
from dflash_forge.targets.model import TargetModel

PASS_TOKENS = 512  # bounds the logits that are held
CANDIDATES = 16  # of each plain step's logits
SAFETY = 1.5  # plain decoding is seen at fewer positions than are checked
# What is forgiven, in units of the dtype's precision times the best logit.
LEAST_ROUNDING, MOST_ROUNDING = 1, 16
FINEST_PRECISION = 1e-5  # sums over many layers are not exact to float32's last bit


@dataclass(frozen=True)
class PlainLogits:
    """The best logits of one plain step, which was fed the token at `position`."""

    position: int
    ids: list[int]
    values: list[float]

    @classmethod
    def of(cls, logits: Tensor, position: int) -> PlainLogits:
        values, ids = logits.topk(min(CANDIDATES, len(logits)))
        return cls(position, ids.tolist(), values.tolist())


@dataclass(frozen=True)
class _Mismatch:
    label: str
    index: int  # in the reply
    margin: float  # below the best logit
    unit: float


class LosslessCheck:
    def __init__(self, model: TargetModel) -> None:
        self.model = model
        self.precision = max(torch.finfo(model.model.dtype).eps, FINEST_PRECISION)
        self.checked = 0
        self.rounding = 0.0  # the most that a gap between two logits moved
        self.mismatches: list[_Mismatch] = []

    @torch.inference_mode()
    def add(
        self, label: str, tokens: list[int], prompt_length: int, plain: Sequence[PlainLogits] = ()
    ) -> None:
        for first, logits in self._logits(tokens, prompt_length):
            written = torch.tensor(tokens[first + 1 :][: len(logits)], device=logits.device)
            best = logits.amax(-1).float()
            margins = best - logits.gather(1, written[:, None])[:, 0].float()
            self.checked += len(margins)
            rows = zip(margins.tolist(), best.abs().clamp(min=1).tolist(), strict=True)
            self.mismatches += [
                _Mismatch(label, index, margin, size * self.precision)
                for index, (margin, size) in enumerate(rows, start=first + 1 - prompt_length)
                if margin != 0
            ]
            for step in plain:
                if first <= step.position < first + len(logits):
                    whole = logits[step.position - first, step.ids].tolist()
                    moved = [a - b for a, b in zip(whole, step.values, strict=True)]
                    self.rounding = max(self.rounding, max(moved) - min(moved))

    def _logits(self, tokens: list[int], prompt_length: int) -> Iterator[tuple[int, Tensor]]:
        """The logits that predict the reply, in pieces, each with its first position."""
        cache = self.model.new_cache()
        for start in range(0, len(tokens) - 1, PASS_TOKENS):
            end = min(start + PASS_TOKENS, len(tokens) - 1)
            keep = end - max(start, prompt_length - 1)
            piece = torch.tensor([tokens[start:end]])
            logits = self.model.forward(piece, cache, start, keep=max(keep, 1))[0]
            if keep > 0:
                yield end - keep, logits

    def _tolerance(self, mismatch: _Mismatch) -> float:
        least, most = LEAST_ROUNDING * mismatch.unit, MOST_ROUNDING * mismatch.unit
        return min(max(SAFETY * self.rounding, least), most)

    @property
    def _faults(self) -> list[_Mismatch]:
        # Written so that a NaN margin is a fault.
        return [each for each in self.mismatches if not each.margin <= self._tolerance(each)]

    @property
    def passed(self) -> bool:
        return not self._faults

    @property
    def findings(self) -> list[Finding]:
        if faults := self._faults:
            first = faults[0]
            message = (
                f"{len(faults)} of {self.checked} tokens are not the target's own choice. Token "
                f"{first.index + 1} of the reply to {first.label} is {first.margin:.3g} below "
                f"the best logit, and rounding explains {self._tolerance(first):.3g}."
            )
            fix = "Try --dtype float32. If it persists, report it: no drafter can cause this."
            return [error("not-lossless", message, fix)]
        if self.mismatches:
            widest = max(self.mismatches, key=lambda each: each.margin)
            message = (
                f"{len(self.mismatches)} of {self.checked} tokens lose a near-tie when their reply "
                f"is run in one pass, by at most {widest.margin:.2g} of a logit. Rounding explains "
                f"{self._tolerance(widest):.2g}, so that is no fault."
            )
            return [info("near-tie", message)]
        return []

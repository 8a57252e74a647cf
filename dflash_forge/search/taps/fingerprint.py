"""How well each layer of the target explains one slot of `fc`.

Training moves a slot's rows along the states that it is fed. So the rows' energy is uneven along
the principal directions of the tapped layer, and more so than along any other layer's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

DIRECTIONS = 128
FLIPS = 8
SAMPLED_COLUMNS = 1024
CLEAR_EXCESS = 0.1  # of the mean squared correlation; quantizing can add a little
_TINY = 1e-12


@dataclass(frozen=True)
class Basis:
    """What is kept of one layer. Directions are the columns of [hidden, count]."""

    whole: Tensor
    halves: tuple[Tensor, Tensor]  # of texts that have no token in common

    @classmethod
    def of(cls, halves: Sequence[Tensor]) -> Basis:
        """From the states [tokens, hidden] of each half of the text."""
        # With more than this, the directions that are left would be too few to compare with.
        count = max(1, min(DIRECTIONS, halves[0].shape[1] // 4, min(map(len, halves)) // 2))
        first, second = (_directions(states, count) for states in halves)
        return cls(_directions(torch.cat(list(halves)), count), (first, second))


def _directions(states: Tensor, count: int) -> Tensor:
    """Channels are scaled alike, as Adam scales their updates."""
    scaled = F.normalize(F.normalize(states.float(), dim=1), dim=0)
    if len(scaled) >= scaled.shape[1]:
        vectors: Tensor = torch.linalg.eigh(scaled.T @ scaled).eigenvectors
        return vectors[:, -count:].clone()
    left = torch.linalg.eigh(scaled @ scaled.T).eigenvectors[:, -count:]
    return cast(Tensor, torch.linalg.qr(scaled.T @ left.flip(1)).Q)


class SlotWeights:
    """One slot [rows, hidden]. Columns get one length, which undoes any scale folded into them."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = F.normalize(weight.float(), dim=0)
        self.rows, self.width = weight.shape
        self._total = self.weight.square().sum()

    def score(self, directions: Tensor) -> float:
        return self._score_of(self._energies(directions))

    def null(self, directions: Tensor) -> float:
        """The mean score with the channels' signs flipped at random, which keeps the spectrum."""
        generator = torch.Generator().manual_seed(0)
        flips = 2 * torch.randint(2, (FLIPS, self.width, 1), generator=generator) - 1
        return sum(self.score(directions * signs.to(directions)) for signs in flips) / FLIPS

    def expected(self, source: Tensor, others: Mapping[int, Tensor]) -> dict[int, float]:
        """What other layers would score, if `source` explained all there is to the slot."""
        energies = self._energies(source)
        rest = self._rest(energies)
        return {
            layer: self._score_of((energies - rest) @ (source.T @ other).square() + rest)
            for layer, other in others.items()
        }

    def is_trained(self) -> bool | None:
        """Whether the columns are more alike than independent ones; None where it is close."""
        columns = self.weight[:, :: 1 + (self.width - 1) // SAMPLED_COLUMNS]
        pairs = max(columns.shape[1] * (columns.shape[1] - 1) / 2, 1)
        excess = float((columns.T @ columns).triu(1).square().sum()) * self.rows / pairs - 1
        error = sqrt(2 / pairs)
        if excess < 4 * error:
            return False
        return True if excess > max(CLEAR_EXCESS, 6 * error) else None

    def _energies(self, directions: Tensor) -> Tensor:
        return (self.weight @ directions).square().sum(0)

    def _rest(self, energies: Tensor) -> Tensor:
        return (self._total - energies.sum()) / (self.width - len(energies))

    def _score_of(self, energies: Tensor) -> float:
        """The log-likelihood of the rows under these energies, less that under even ones."""
        even = self._total / self.width
        shares = (torch.cat([energies, self._rest(energies)[None]]) + _TINY) / (even + _TINY)
        logs = shares.clamp(min=_TINY).double().log()
        return -self.rows / 2 * float(logs[:-1].sum() + (self.width - len(energies)) * logs[-1])

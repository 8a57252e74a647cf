"""The paired comparison of two candidates' losses.

Drafters are overconfident off their training text, so a wrong config can lower the plain
cross-entropy just by blurring the logits. Each side is therefore taken at its own best
temperature, by one Newton step from the slope and curvature that are stored with its loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import copysign, inf

import numpy as np
from numpy.typing import NDArray

LARGEST_STEP = 0.5  # of the temperature's inverse; a parabola is no guide further out


@dataclass(frozen=True)
class Losses:
    """Weighted sums over runs of neighbouring anchors."""

    moments: NDArray[np.float64]  # [loss slope curvature hits, runs, draft positions]
    weights: NDArray[np.float64]  # [runs, draft positions]
    prompts: NDArray[np.int64]  # [runs]

    @classmethod
    def join(cls, parts: Sequence[Losses]) -> Losses:
        return cls(
            np.concatenate([part.moments for part in parts], axis=1),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.prompts for part in parts]),
        )

    def calibrated(self, positions: int) -> NDArray[np.float64]:
        """[runs], over the first draft positions."""
        loss, slope, curvature = self.moments[:3, :, :positions]
        step = np.clip(-slope.sum(0) / (curvature.sum(0) + 1e-12), -LARGEST_STEP, LARGEST_STEP)
        return np.asarray((loss + step * slope + step**2 / 2 * curvature).sum(1))

    def hits(self, positions: int) -> NDArray[np.float64]:
        """[runs]: the probability that was given to the target's tokens."""
        return np.asarray(self.moments[3, :, :positions].sum(1))


@dataclass(frozen=True)
class Margin:
    """How much better one candidate predicts than another, in nats per token or in hits."""

    nats: float
    error: float  # one standard error
    units: int  # independent observations behind it

    @property
    def z(self) -> float:
        if self.error:
            return self.nats / self.error
        return copysign(inf, self.nats) if self.nats else 0.0


def margin(
    first: Losses, second: Losses, *, by_prompt: bool = False, by_hits: bool = False
) -> Margin:
    """Positive if `first` is better, on the draft positions that both have.

    Runs of one prompt are not quite independent: good enough to steer by, while whatever is
    reported is computed `by_prompt`. Hits are bounded, so unlike the cross-entropy they are not
    swamped by tokens that neither candidate could have drafted.
    """
    positions = min(first.weights.shape[1], second.weights.shape[1])
    if by_hits:
        gains = first.hits(positions) - second.hits(positions)
    else:
        gains = second.calibrated(positions) - first.calibrated(positions)
    weights = first.weights[:, :positions].sum(1)
    if by_prompt:
        gains, weights = (
            np.bincount(first.prompts, values).astype(np.float64) for values in (gains, weights)
        )
    gains, weights = gains[weights > 0], weights[weights > 0]
    if (units := len(weights)) < 2:
        return Margin(float(gains.sum() / weights.sum()) if units else 0.0, inf, units)
    mean = gains.sum() / weights.sum()
    variance = np.square(gains - mean * weights).sum() * units / (units - 1)
    return Margin(float(mean), float(np.sqrt(variance) / weights.sum()), units)

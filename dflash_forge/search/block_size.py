"""The trained block size, from where the drafts of a longer block begin to fail.

Each token is drafted from every distance, so the text's own difficulty cancels. Over the distances
that were trained, the loss grows about evenly with the distance's logarithm. At the first that
was not, it turns upwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dflash_forge.drafters.reading import Reading
from dflash_forge.search.smooth_score import Anchors, SmoothScorer

LONG_BLOCK = 20
MOST_ANCHORS, FEWEST_TOKENS, FEWEST_PROMPTS = 96, 8, 12
FIRST_TURN = 4  # the drafts before it set the slope
SURE, HINT = 3.0, 1.0  # standard errors by which the slope steepens
SMALLEST_TURN = 0.3  # in nats for each unit of the logarithm; a hardly trained drafter wavers less
STEEP = 1.4  # times the earlier slope
# A good drafter's slope steepens by itself, but each of its steps is smaller than the one before.
STEADY_STEPS = 0.9
FLAT = 0.6  # of the earlier slope; past that the drafter knows too little to show a turn

Curves = NDArray[np.float64]  # mean losses [prompts, distances]


class SizeRange(NamedTuple):
    within: range
    likeliest: int


def trained_size(
    scorer: SmoothScorer, reading: Reading, prompts: Sequence[int]
) -> SizeRange | None:
    """None if the drafts do not show it."""
    long = reading.changed(block_size=LONG_BLOCK)
    if not (turn := first_untrained(loss_by_distance(scorer, long, prompts))):
        return None
    extra = long.config.drafts_per_step + 1 - LONG_BLOCK  # 1 where the anchor's slot drafts too
    within = range(turn.within.start - extra, turn.within.stop - extra)
    return SizeRange(within, turn.likeliest - extra)


def loss_by_distance(scorer: SmoothScorer, reading: Reading, prompts: Sequence[int]) -> Curves:
    curves, drafts = [], reading.config.drafts_per_step
    for index in prompts:
        text = scorer.trace.texts[index]
        anchors = range(text.prompt_length, len(text.tokens) - 1)[:MOST_ANCHORS]
        if len(anchors) < drafts + FEWEST_TOKENS:
            continue
        (losses,) = scorer.losses_by_draft(reading, Anchors((index,), (anchors,)))
        by_token = np.stack(
            [losses[drafts - 1 - d : len(anchors) - d, d] for d in range(drafts)], 1
        )
        if len(known := by_token[np.isfinite(by_token).all(1)]) >= FEWEST_TOKENS:
            curves.append(known.mean(0))
    return np.reshape(curves, (-1, drafts))


def first_untrained(curves: Curves) -> SizeRange | None:
    """The first distance, counted from 1, that was never trained."""

    def rise(near: int, far: int) -> NDArray[np.float64]:
        return curves[:, far - 1] - curves[:, near - 1]

    def slope(near: int, far: int) -> NDArray[np.float64]:
        return rise(near, far) / log(far / near)

    if len(curves) < FEWEST_PROMPTS:
        return None
    hints = []  # a soft turn may come well before the one that is sure
    for at in range(FIRST_TURN, curves.shape[1]):
        # The first draft follows a known token, and is a case of its own.
        earlier, latest = slope(2, at - 1), slope(at - 3, at - 1)
        if earlier.mean() > SMALLEST_TURN and latest.mean() < FLAT * earlier.mean():
            break
        excess = slope(at - 1, at + 1) - earlier
        error = excess.std(ddof=1) / sqrt(len(excess))
        is_steady = rise(at - 1, at + 1).mean() >= STEADY_STEPS * rise(at - 3, at - 1).mean()
        if is_steady and excess.mean() > HINT * error:
            hints.append(at)
        if is_steady and excess.mean() > max(SURE * error, SMALLEST_TURN):
            within = range(hints[0], at + 2)
            bar = max(STEEP * earlier.mean(), earlier.mean() + SMALLEST_TURN)
            steep = (each for each in within if slope(each - 1, each).mean() > bar)
            return SizeRange(within, next(steep, within[-1]))
    return None

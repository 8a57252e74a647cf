"""Each slot of `fc` against every layer, and against the null."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import sqrt
from typing import Literal

import torch
from torch import Tensor

from dflash_forge.commands.recover.peak import EMBEDDING_TAP, TIMES_THE_NULL, Peak
from dflash_forge.core.progress import Progress
from dflash_forge.search.taps.bases import EMBEDDING, Bases
from dflash_forge.search.taps.fingerprint import SlotWeights
from dflash_forge.targets.model import NORMED

NULL_ERRORS = 8  # by which a peak must clear the null, which is noisy for a narrow target
RUNNERS_UP = 4
LEAST_LEAD = 0.05  # of the score: expected even over a layer that is all but equal
SIGN_TRIALS = 32


def read_peaks(slots: Sequence[Tensor], bases: Bases, progress: Progress) -> tuple[Peak, ...]:
    peaks = []
    for done, weight in enumerate(slots):
        progress("Reading the taps from fc", done, len(slots))
        peaks.append(_peak(SlotWeights(weight), bases))
    # A relative of the true target shares its directions, and now and then a sharp peak with them.
    among_blunt = 2 * sum(peak.is_blunt for peak in peaks) > len(peaks)
    return tuple(replace(peak, among_blunt=among_blunt) for peak in peaks)


def _peak(slot: SlotWeights, bases: Bases) -> Peak:
    depth, by_layer = bases.target.facts.num_hidden_layers, bases.by_layer

    def tap_of(layer: int) -> int:
        return {NORMED: depth - 1, EMBEDDING: EMBEDDING_TAP}.get(layer, layer)

    scores = {layer: slot.score(basis.whole) for layer, basis in by_layer.items()}
    best, *others = sorted(scores, key=lambda layer: -scores[layer])
    tap, directions = tap_of(best), by_layer[best].whole
    rivals = [layer for layer in others if tap_of(layer) != tap][:RUNNERS_UP]
    expected = slot.expected(directions, {layer: by_layer[layer].whole for layer in rivals})
    first, second = (
        tap_of(max(by_layer, key=lambda layer: slot.score(by_layer[layer].halves[half])))
        for half in (0, 1)
    )
    count = directions.shape[1]
    null = slot.null(directions)
    # Random numbers score half a chi-square with `count` degrees of freedom.
    bar = max(null, count / 2) * max(TIMES_THE_NULL, 1 + NULL_ERRORS * sqrt(2 / count))
    is_last = tap == depth - 1 and scores[best] > bar
    return Peak(
        tap=tap,
        last=_raw_or_normed(slot, by_layer[tap].whole, bases.norm_signs) if is_last else None,
        score=scores[best],
        scores=(*map(scores.__getitem__, range(depth - 1)), max(scores[depth - 1], scores[NORMED])),
        null=null,
        bar=bar,
        sharpness=_sharpness(scores[best], scores, expected),
        halves=(first, second),
        trained=slot.is_trained(),
    )


def _sharpness(top: float, scores: Mapping[int, float], expected: Mapping[int, float]) -> float:
    """Neighbours are more alike in a deep target, so a lead is judged by how large it could be."""
    if top <= 0:
        return 0.0
    return min((top - scores[at]) / max(top - expected[at], LEAST_LEAD * top) for at in expected)


def _raw_or_normed(
    slot: SlotWeights, raw: Tensor, signs: Tensor
) -> Literal["raw", "normed"] | None:
    """A basis ignores scale, so the final norm shows only in the channels that it negates.

    Negating as many other channels shows how much a wrong sign can gain by chance.
    """
    score, generator = slot.score(raw), torch.Generator().manual_seed(0)
    gain = slot.score(raw * signs[:, None]) - score
    shuffled = (signs[torch.randperm(len(signs), generator=generator)] for _ in range(SIGN_TRIALS))
    by_chance = max(slot.score(raw * each[:, None]) - score for each in shuffled)
    if abs(gain) <= max(by_chance, 1.0):
        return None
    return "normed" if gain > 0 else "raw"

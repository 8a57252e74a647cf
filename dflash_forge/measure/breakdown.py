"""Acceptance by kind of prompt, and by how much context the drafter had."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from dflash_forge.measure.statistics import Acceptance

FIRST_DEPTH = 256  # tokens; each further band is twice as long


@dataclass(frozen=True)
class Replayed:
    """The length of each step on one text."""

    kind: str
    prompt_length: int
    steps: list[int]


@dataclass(frozen=True)
class Depth:
    """The steps that had fewer than `below` tokens of context, and no fewer than `start`."""

    start: int
    below: int
    acceptance_length: float
    acceptance_interval: tuple[float, float]
    steps: int


def pooled(texts: Iterable[Replayed], drafts: int) -> Acceptance:
    return Acceptance.of(chain.from_iterable(text.steps for text in texts), drafts)


def by_kind(texts: Sequence[Replayed], drafts: int) -> dict[str, float]:
    kinds = sorted({text.kind for text in texts if text.steps})
    return {kind: pooled((t for t in texts if t.kind == kind), drafts).length for kind in kinds}


def by_depth(texts: Sequence[Replayed], drafts: int) -> tuple[Depth, ...]:
    bands: dict[int, list[int]] = defaultdict(list)
    for text in texts:
        for depth, length in zip(
            accumulate(text.steps, initial=text.prompt_length), text.steps, strict=False
        ):
            bands[max(1 << depth.bit_length(), FIRST_DEPTH)].append(length)
    measured = {below: Acceptance.of(bands[below], drafts) for below in sorted(bands)}
    return tuple(
        Depth(
            0 if below == FIRST_DEPTH else below // 2, below, each.length, each.interval, each.steps
        )
        for below, each in measured.items()
    )

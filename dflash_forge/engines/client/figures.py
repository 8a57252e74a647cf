"""An engine's counts in smoke's terms."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import TypedDict

from dflash_forge.engines.server import Counts
from dflash_forge.measure.statistics import Acceptance


class Figures(TypedDict):
    acceptance_length: float | None  # tokens committed per verify step; None without speculation
    acceptance_interval: tuple[float, float] | None
    per_position: tuple[float, ...]  # empty if the engine does not count by position
    steps: int
    acceptance_rate: float | None  # accepted drafts over all drafts, as the engine logs it


def pooled(parts: Sequence[Counts]) -> Counts:
    """Positions are kept only if every part has them."""
    positions = zip_longest(*(part.reached for part in parts), fillvalue=0)
    return Counts(
        steps=sum(part.steps for part in parts),
        accepted=sum(part.accepted for part in parts),
        drafted=sum(part.drafted for part in parts),
        reached=tuple(map(sum, positions)) if all(p.reached for p in parts if p.steps) else (),
        estimated=any(part.estimated for part in parts),
        past_end=sum(part.past_end for part in parts),
    )


def length_of(counts: Counts) -> float:
    return 1 + counts.accepted / max(counts.steps, 1)


def rate_of(counts: Counts) -> float | None:
    return (counts.accepted + counts.past_end) / counts.drafted if counts.drafted else None


def acceptance_of(counts: Counts) -> Acceptance | None:
    """None unless the engine gave a count for each position, and those add up."""
    reached = counts.reached
    if reached and sum(reached) == counts.accepted and max(reached) <= counts.steps:
        return Acceptance(counts.steps, reached)
    return None


def cautious_acceptance(counts: Counts) -> Acceptance:
    """For verdicts. Without positions, all-or-nothing steps are assumed: the widest interval."""
    width = min(max(-(-max(counts.drafted, counts.accepted) // max(counts.steps, 1)), 1), 1024)
    each, rest = divmod(counts.accepted, width)
    spread = tuple(each + (position < rest) for position in range(width))
    return acceptance_of(counts) or Acceptance(counts.steps, spread)


def drafts_per_step(counts: Counts) -> int | None:
    """Blocks shrink at the end of a reply, so without positions only an even count tells."""
    if counts.reached:
        return max(len(counts.reached), counts.drafted // max(counts.steps, 1))
    even = counts.steps and not counts.estimated and counts.drafted % counts.steps == 0
    return (counts.drafted // counts.steps or None) if even else None


def figures_json(counts: Counts | None) -> Figures:
    measured = counts if counts and counts.steps else None
    acceptance = acceptance_of(measured) if measured else None
    return Figures(
        acceptance_length=length_of(measured) if measured else None,
        acceptance_interval=acceptance.interval if acceptance else None,
        per_position=acceptance.per_position if acceptance else (),
        steps=counts.steps if counts else 0,
        acceptance_rate=rate_of(counts) if counts else None,
    )

"""One difference, and how much it matters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dflash_forge.config.field import Impact as Impact

IMPACTS: tuple[Impact, ...] = ("breaks", "acceptance", "none")


@dataclass(frozen=True)
class Difference:
    field: str
    a: Any
    b: Any
    impact: Impact
    reason: str


@dataclass(frozen=True)
class Change:
    """How one tensor's values differ. The sizes cover positions that are finite on both sides."""

    name: str
    elements: int
    changed: int
    non_finite: int  # changed positions with NaN or infinity on either side
    largest: float
    relative: float | None  # norm of the difference over the larger norm; None if it is zero
    norm_a: float
    norm_b: float


@dataclass(frozen=True)
class ValueComparison:
    compared: int
    changes: tuple[Change, ...]
    skipped: tuple[str, ...]  # stored in ways that cannot be set side by side

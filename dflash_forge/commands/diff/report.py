"""What diff returns."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.commands.diff.difference import Difference, ValueComparison
from dflash_forge.commands.report import Report


@dataclass(frozen=True)
class DiffReport(Report):
    a: str
    b: str
    a_kind: str
    b_kind: str
    differences: tuple[Difference, ...]
    must_match: tuple[Difference, ...] = ()  # against a target; `none` where a row is met
    not_compared: tuple[str, ...] = ()  # fields that matter, and that a side does not know
    chosen_because: str | None = None  # if B is the nearest reference
    values: ValueComparison | None = None  # with --values

    @property
    def ok(self) -> bool:
        return super().ok and all(entry.impact == "none" for entry in self.differences)

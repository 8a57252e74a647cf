"""What validate returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dflash_forge.commands.report import Report
from dflash_forge.engines.launch.checking import LaunchSummary
from dflash_forge.rules.engine_view import EngineView


@dataclass(frozen=True)
class Repair:
    key: str | None  # a dotted path; None for a repair of the file's syntax
    before: Any
    after: Any
    reason: str


@dataclass(frozen=True)
class ValidateReport(Report):
    """After `fix`, the findings are those of the repaired config."""

    config: str
    layout: str
    weights: str | None  # None if no weights were checked
    target: str | None  # None if no target was checked
    target_origin: str | None
    engines: tuple[EngineView, ...]  # the named one, or all
    repairs: tuple[Repair, ...]  # applied if there is a backup; otherwise on offer
    backup: str | None = None
    unchecked: tuple[str, ...] = ()  # "weights", "target"
    assumed: tuple[str, ...] = ()  # the fields that the config records as guesses
    next_command: str | None = None  # it measures what no check can show
    strict: bool = False  # a warning fails too
    launch: LaunchSummary | None = None  # what was read from --command

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(finding.severity in failing for finding in self.findings)

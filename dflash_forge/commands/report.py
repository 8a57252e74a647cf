"""What every job returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dflash_forge.findings import Finding, has_error


@dataclass(frozen=True)
class Report:
    """`to_json()` is what the command prints with --json; it exits with 1 unless `ok`."""

    findings: tuple[Finding, ...] = field(default=(), kw_only=True)

    @property
    def ok(self) -> bool:
        return not has_error(self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"findings": [finding.to_json() for finding in self.findings]}

"""What every job returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dflash_forge.core.findings import Finding, has_error
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.typed_json import JsonObject


@dataclass(frozen=True)
class Report(JsonObject):
    """`to_json()` is what the command prints with --json; it exits with 1 unless `ok`."""

    findings: tuple[Finding, ...] = field(default=(), kw_only=True)

    @property
    def ok(self) -> bool:
        return not has_error(self.findings)

    def to_json(self) -> dict[str, Any]:
        return dict(without_secrets(super().to_json()))

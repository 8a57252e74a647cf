"""What infer-config returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.commands.new_config import (
    assumed_names,
)
from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import Sourced


@dataclass(frozen=True)
class InferReport(Report):
    drafter: str
    variant: str
    target: str
    target_origin: str  # "local", "hub", "hub cache" or "bundled"
    references: tuple[str, ...]  # the published drafters that match
    config: dict[str, Any]
    fields: dict[str, Sourced]
    output: Path | None  # where the config was written, if it was

    @property
    def assumed(self) -> tuple[str, ...]:
        return assumed_names(self.fields)

    def to_json(self) -> dict[str, Any]:
        return {
            "drafter": self.drafter,
            "variant": self.variant,
            "target": self.target,
            "target_origin": self.target_origin,
            "references": list(self.references),
            "config": self.config,
            "fields": {name: field.to_json() for name, field in self.fields.items()},
            "assumed": list(self.assumed),
            "output": self.output and str(self.output),
            **super().to_json(),
        }

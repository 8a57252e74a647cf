"""What infer-config returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.commands.new_config import assumed_names
from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import Sourced
from dflash_forge.core.typed_json import json_property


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

    @json_property
    def assumed(self) -> tuple[str, ...]:
        return assumed_names(self.fields)

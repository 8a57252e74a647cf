"""What export returns."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import Any

from dflash_forge.commands.report import Report
from dflash_forge.core.typed_json import json_property
from dflash_forge.engines.faults import Requirement
from dflash_forge.export.folder import Placement


@dataclass(frozen=True)
class ExportReport(Report):
    engine: str
    layout: str
    drafter: str
    target: str
    output: str
    files: dict[str, Placement]
    config: dict[str, Any] | None  # as written; a GGUF file has metadata instead
    arguments: tuple[str, ...]  # of the launch command, unquoted
    draft_tokens: int  # the number in the launch command
    tensor_parallel: int
    tensor_parallel_sizes: tuple[int, ...]
    minimum_version: Requirement
    switched_line: str | None = None  # the user's own launch line, with its layout and variables

    @json_property
    def command(self) -> str:
        """The launch command, quoted for a POSIX shell."""
        return self.switched_line or shlex.join(self.arguments)

    def to_json(self) -> dict[str, Any]:
        """A key that was typed into the user's own line stays in it, or it would not start."""
        line = {"command": self.command, "switched_line": self.switched_line}
        return super().to_json() | line | {"arguments": list(self.arguments)}

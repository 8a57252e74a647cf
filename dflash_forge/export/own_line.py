"""The part of an export that `--command` adds: the user's launch line, switched to the drafter."""

from __future__ import annotations

from pathlib import Path

from dflash_forge.core import files
from dflash_forge.core.findings import Finding
from dflash_forge.engines.launch.checking import unread_parts
from dflash_forge.engines.launch.reading import LaunchLine
from dflash_forge.engines.launch.switching import Switched, switched, with_flags
from dflash_forge.export.launch import served_target
from dflash_forge.targets.facts import TargetFacts


def drafts_to_keep(line: LaunchLine, trained: int) -> int:
    """A count that was chosen for a DFlash drafter stays, if this one's block holds it."""
    chosen = line.speculation.drafts if line.speculation.is_dflash else None
    return chosen if chosen and 0 < chosen <= trained else trained


def switch_line(
    line: LaunchLine,
    drafter: Path,
    target: TargetFacts,
    *,
    drafts: int,
    tensor_parallel: int,
    target_gguf: files.PathLike | None,
) -> tuple[Switched, list[Finding]]:
    """Export's own options win over the line's flags."""
    result = switched(line, drafter, drafts, served_target(target)[0])
    flags: dict[str, str] = {}
    if line.syntax.tensor_parallel and tensor_parallel != (line.tensor_parallel or 1):
        flags[line.syntax.tensor_parallel] = str(tensor_parallel)
    if target_gguf is not None and line.engine.serving.layout == "gguf":
        flags[line.syntax.target] = str(files.as_path(target_gguf).absolute())
    result = with_flags(result, flags)
    return result, [*result.findings, *result.line.speculation.faults, *unread_parts(line)]

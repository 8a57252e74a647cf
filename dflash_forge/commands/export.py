"""A folder that an engine loads as it is, and the command that starts the engine with it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.commands.report import Report
from dflash_forge.core import files
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.typed_json import json_property
from dflash_forge.drafters.config_file import CONFIG_NAME
from dflash_forge.engines.engine import ENGINE_NAMES
from dflash_forge.engines.faults import Requirement
from dflash_forge.engines.parallel import parallel_sizes
from dflash_forge.engines.setup import Weights
from dflash_forge.exports.config import reading_to_export, refuse_errors, with_modules
from dflash_forge.exports.folder import CARD_NAME, GGUF_NAME, ExportFolder, FileOrigin
from dflash_forge.exports.plan import Plan, require_exportable
from dflash_forge.exports.safetensors import write_safetensors
from dflash_forge.rules.case import Case
from dflash_forge.targets.load import served_target


@dataclass(frozen=True)
class ExportReport(Report):
    engine: str
    layout: str
    drafter: str
    target: str
    output: str
    files: dict[str, FileOrigin]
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


def export(
    drafter: files.PathLike,
    output: files.PathLike,
    *,
    engine: str | None = None,
    command: str | None = None,
    target: files.PathLike | None = None,
    config: files.PathLike | None = None,
    tensor_parallel: int = 1,
    drafts: int | None = None,
    target_gguf: files.PathLike | None = None,
    copy: bool = False,
    card: bool = False,
    figures: Sequence[files.PathLike] | files.PathLike | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> ExportReport:
    """Write `output` for `engine`, whole or not at all. Raises ForgeError if it would not load.

    `target` defaults to the one that the config records, and `config` to the one beside the
    weights, or else an inferred one. `drafts` for each step defaults to a whole block.
    `command` is a launch line to switch to this drafter. It gives the engine, and is never run.
    `card` adds a model card; so does `figures`, the saved smoke or tune reports to show in it.
    """
    if engine is None and command is None:
        names = ", ".join(ENGINE_NAMES)
        fix = f"Pass --for with one of {names}, or your launch line with --command."
        raise ForgeError("usage", "No engine was named.", fix)
    folder = files.as_path(output).absolute()
    case = Case.open(drafter, target, config=config, engine=engine, command=command)
    assert case.release
    require_exportable(*case.drafter.require_weights(), case.release.engine)
    serving, facts = case.release.engine.serving, case.require_target()
    options = {
        "--target": facts.name,
        "--for": engine,
        "-o": folder,
        "--command": command,
        "--copy": copy,
        "--tp": tensor_parallel > 1 and tensor_parallel,
        "--drafts": drafts,
        "--target-gguf": target_gguf,
    }
    rerun = ["export", shell_path(drafter), *_words(options), "--force", "--config"]
    case = replace(case, drafter=case.drafter.downloaded(progress), rerun=rerun, progress=progress)

    reading, findings = reading_to_export(case)
    plan = Plan.of(case, reading, folder, drafts, tensor_parallel, target_gguf)
    findings += plan.findings
    refuse_errors(findings)
    # The export has a config of its own, so it does not matter which one llama.cpp would read.
    findings += [each for each in case.drafter.findings if each.code != "gguf-has-own-config"]
    checkpoint, is_gguf = reading.checkpoint, serving.layout == "gguf"
    written, modules = with_modules(plan.config, checkpoint.files[0].parent)
    given = [figures] if isinstance(figures, str | os.PathLike) else figures or ()
    reports, card_text = [files.as_path(each) for each in given], None
    if card or reports:
        from dflash_forge.exports.card import model_card  # it loads the hub's client

        card_text, remarks = model_card(case, plan, reports)
        findings += remarks

    named = (case.config_used.path, checkpoint.index, plan.deployment.mask_embedding, target_gguf)
    inputs = [*checkpoint.files, *modules, *reports, Path(served_target(facts)[0], CONFIG_NAME)]
    inputs += map(files.as_path, filter(None, named))
    extras = [module.name for module in modules] + [CARD_NAME] * bool(card_text)
    destination = ExportFolder(folder, extras, force=force, inputs=inputs)
    placed: dict[str, FileOrigin]
    with destination.staged() as stage:
        if is_gguf:
            from dflash_forge.exports.gguf import write_gguf  # it loads numpy and gguf

            placed, remarks = {GGUF_NAME: "written"}, write_gguf(plan, stage / GGUF_NAME, progress)
        else:
            placed, remarks = write_safetensors(plan, written, modules, stage, progress, copy)
        if card_text:
            (stage / CARD_NAME).write_text(card_text, encoding="utf-8")
            placed[CARD_NAME] = "written"
    findings += [*remarks, *destination.findings]
    if force and not is_gguf:  # files that were there before may lead the engine astray
        on_disk = Weights.found(open_checkpoint(folder), folder / CONFIG_NAME) or plan.weights
        seen = replace(plan, weights=on_disk).engine_findings()
        findings += [each for each in seen if each.code == "engine-files"]
    return ExportReport(
        engine=plan.release.engine.name,
        layout=serving.layout,
        drafter=checkpoint.source,
        target=facts.name,
        output=str(folder),
        files=placed,
        config=None if is_gguf else written,
        arguments=plan.arguments,
        draft_tokens=serving.draft_tokens(plan.deployment),
        tensor_parallel=plan.deployment.tensor_parallel,
        tensor_parallel_sizes=parallel_sizes(reading.config, facts) if serving.shards else (1,),
        minimum_version=plan.minimum_version,
        switched_line=plan.line.text if plan.line else None,
        findings=tuple(dict.fromkeys(findings)),
    )


def _words(options: Mapping[str, object]) -> Iterator[str]:
    for flag, value in options.items():
        if value:
            yield from [flag] if value is True else [flag, str(value)]

"""A folder that an engine loads as it is, and the command that starts the engine with it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.memory import Source, name_of, several
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.commands.report import Report
from dflash_forge.core import files
from dflash_forge.core.advice import flag_words, shell_path
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.jsontext import dump_json
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.typed_json import json_property
from dflash_forge.drafters.drafter import CONFIG_NAME
from dflash_forge.engines.engine import ENGINE_NAMES
from dflash_forge.engines.faults import Requirement
from dflash_forge.engines.serving import parallel_sizes, parse_schedule
from dflash_forge.engines.setup import Weights
from dflash_forge.exports.config import reading_to_export, refuse_errors, with_modules
from dflash_forge.exports.folder import CARD_NAME, ExportFolder, FileOrigin, Stage
from dflash_forge.exports.plan import Plan, require_exportable
from dflash_forge.exports.safetensors import write_weights
from dflash_forge.rules.case import Case
from dflash_forge.targets.load import TargetLike, served_target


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


class _Unstated(int):
    """A default that yields to the launch line, as the same number does not if it is given."""


_ONE_GPU = _Unstated(1)


def export(
    drafter: Source,
    output: files.PathLike,
    *,
    engine: str | None = None,
    command: str | None = None,
    target: TargetLike | None = None,
    config: Source | None = None,
    tensor_parallel: int = _ONE_GPU,
    drafts: int | None = None,
    schedule: str | None = None,
    target_gguf: files.PathLike | None = None,
    copy: bool = False,
    card: bool = False,
    figures: Sequence[files.PathLike | Report] | files.PathLike | Report | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> ExportReport:
    """Write `output` for `engine`, whole or not at all. Raises ForgeError if it would not load.

    `drafter` is a path, a hub id, a state dict or a module, and `config` a path or a dict.
    `target` defaults to the one that the config records, and `config` to the one beside the
    weights, or else an inferred one. `drafts` for each step defaults to a whole block.
    `schedule` gives vLLM's drafts for each range of batch sizes, as "1-8:15,9-32:0".
    `command` is a launch line, or its file, to switch to this drafter. It gives the engine and
    the default for `tensor_parallel`. It is never run, and the file is not written to.
    `card` adds a model card; so does `figures`, the reports of smoke or tune, or their files.
    """
    if engine is None and command is None:
        names = ", ".join(ENGINE_NAMES)
        fix = f"Pass --for with one of {names}, or your launch line with --command."
        raise ForgeError("usage", "No engine was named.", fix)
    folder = files.as_path(output).absolute()
    ranges = () if schedule is None else parse_schedule(schedule)
    case = Case.open(drafter, target, config=config, engine=engine, command=command)
    assert case.release
    require_exportable(*case.drafter.require_weights(), case.release.engine)
    if files.is_in_memory(case.require_target().name):
        message = (
            "The target was not loaded from a folder or the hub, so no engine can be given it."
        )
        raise ForgeError("target-not-given", message, "Save it, and pass that folder as `target`.")
    gpus = None if tensor_parallel is _ONE_GPU else tensor_parallel
    options = {
        "--target": case.require_target().name,
        "--for": engine,
        "-o": folder,
        "--command": command,
        "--copy": copy,
        "--tp": gpus,
        "--drafts": drafts,
        "--schedule": schedule,
        "--target-gguf": None if target_gguf is None else files.path_text(target_gguf),
    }
    rerun = ["export", shell_path(name_of(drafter)), *flag_words(options), "--force", "--config"]
    case = replace(case, drafter=case.drafter.downloaded(progress), rerun=rerun, progress=progress)

    reading, findings = reading_to_export(case)
    plan = Plan(case, reading, folder, drafts, gpus, target_gguf, ranges)
    findings += plan.findings
    refuse_errors(findings)
    # The export has a config of its own, so it does not matter which one llama.cpp would read.
    findings += [each for each in case.drafter.findings if each.code != "gguf-has-own-config"]
    written, modules = with_modules(plan.config_json, reading.checkpoint.folder)
    reports = [x.to_json() if isinstance(x, Report) else files.as_path(x) for x in several(figures)]
    saved, texts = [each for each in reports if isinstance(each, Path)], {}
    if card or reports:
        from dflash_forge.exports.card import model_card  # it loads the hub's client

        texts[CARD_NAME], remarks = model_card(case, plan, reports)
        findings += remarks

    inputs = _inputs(plan, case.config_used.path, target_gguf, *modules, *saved)
    extras = [*(module.name for module in modules), *texts]
    destination = ExportFolder(folder, extras, force=force, inputs=inputs)
    with destination.staged(progress) as stage:
        findings += _write_drafter(plan, written, modules, stage, copy=copy)
        for name, text in texts.items():
            stage.write(name, text)
    findings += destination.findings
    if force and not plan.is_gguf:  # files that were there before may lead the engine astray
        seen = plan.engine_findings(Weights.found(open_checkpoint(folder), folder / CONFIG_NAME))
        findings += [each for each in seen if each.code == "engine-files"]
    return _report(plan, folder, stage.origins, written, findings)


def _inputs(plan: Plan, *others: files.PathLike | None) -> list[Path]:
    """The files that the export must not replace."""
    checkpoint, target = plan.reading.checkpoint, Path(served_target(plan.target)[0])
    named = filter(None, (checkpoint.index, plan.mask_file, *others))
    return [*checkpoint.files, target / CONFIG_NAME, *map(files.as_path, named)]


def _write_drafter(
    plan: Plan, config: dict[str, Any], modules: list[Path], stage: Stage, *, copy: bool
) -> list[Finding]:
    if plan.is_gguf:
        from dflash_forge.exports.gguf import write_gguf  # it loads numpy and gguf

        return write_gguf(plan, stage)
    findings = write_weights(plan, stage, copy=copy)
    stage.write(CONFIG_NAME, dump_json(config))
    for file in filter(None, [plan.mask_file, *modules]):
        stage.place(file, file.name, copy=True)
    return findings


def _report(
    plan: Plan,
    folder: Path,
    origins: dict[str, FileOrigin],
    config: dict[str, Any],
    findings: list[Finding],
) -> ExportReport:
    serving = plan.engine.serving
    sizes = parallel_sizes(plan.reading.config, plan.target) if serving.shards else (1,)
    return ExportReport(
        engine=plan.engine.name,
        layout=serving.layout,
        drafter=plan.reading.checkpoint.source,
        target=plan.target.name,
        output=str(folder),
        files=origins,
        config=None if plan.is_gguf else config,
        arguments=plan.arguments,
        draft_tokens=plan.deployment.drafts + serving.count_offset,
        tensor_parallel=plan.deployment.tensor_parallel,
        tensor_parallel_sizes=sizes,
        minimum_version=plan.minimum_version,
        switched_line=plan.line.text if plan.line else None,
        findings=tuple(dict.fromkeys(findings)),
    )

"""Checking a config against its schema, its weights, its target and the engines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from dflash_forge.checkpoint.memory import Source
from dflash_forge.commands.report import Report
from dflash_forge.core import files, jsontext
from dflash_forge.core.extra import require_run_extra
from dflash_forge.core.findings import REMOVE, Finding, ForgeError, has_error, info, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.writing import Output
from dflash_forge.drafters.drafter import ConfigFile, require_config
from dflash_forge.drafters.new_config import CONFIG
from dflash_forge.drafters.registry import is_handled
from dflash_forge.engines.effective import lookup
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import NOT_JSON, Diagnosis, UncheckedRule, check, findings_alone
from dflash_forge.rules.engine_view import EngineView
from dflash_forge.rules.launch import LaunchSummary, summary_of
from dflash_forge.rules.release_cost import ReleaseCost, release_cost
from dflash_forge.rules.release_faults import fault_behind
from dflash_forge.rules.release_readings import ReleaseReading
from dflash_forge.targets.load import TargetLike

F = TypeVar("F", bound=Callable[..., Any])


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
    checked: tuple[str, ...] = ()  # the ids of the rules that ran
    unchecked_rules: tuple[UncheckedRule, ...] = ()  # the others, with the evidence that each needs
    engine_cost: ReleaseCost | None = None  # with `trace`: its text as the release drafts it
    repaired: dict[str, Any] | None = None  # with `fix`: a copy of a config that is in memory

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(finding.severity in failing for finding in self.findings)


def _weights_may_come_first(function: F) -> F:
    """As they do in every other function, though this one's first parameter is the config."""

    @wraps(function)
    def call(*given: Any, **options: Any) -> Any:
        if len(given) == 1 and "config" in options and "weights" not in options:
            return function(**options, weights=given[0])
        if len(given) + ("config" in options) > 1:
            message = "validate takes one argument by position."
            fix = "Name the others: `validate(drafter, config=config, target=target)`"
            raise ForgeError("usage", message, fix)
        return function(*given, **options)

    return cast(F, call)


@_weights_may_come_first
def validate(
    config: Source | None,
    *,
    weights: Source | None = None,
    target: TargetLike | None = None,
    engine: str | None = None,
    command: str | None = None,
    fix: bool = False,
    strict: bool = False,
    use_references: bool = True,
    trace: files.PathLike | None = None,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> ValidateReport:
    """Check a config file, a folder, a GGUF file or a hub id. Raises ForgeError on bad input.

    In memory, it takes a module, or a config as a dict with a state dict as `weights`.
    `engine` is a name, or a name and a version as in "vllm@0.20.1". `fix` applies the repairs
    that are certain, and keeps a backup. With `strict`, a warning makes the report not `ok`.
    Without `use_references`, the weights are taken to be home-trained.
    `command` is a launch line to check too. It names the engine, the target and, if `config` is
    None, the drafter. With a saved `trace` and the `run` extra, it measures what the engine's
    release costs this drafter.
    """
    source = "." if config is None and command is None else config
    try:
        case = Case.open(source, target, weights=weights, engine=engine, command=command)
    except ForgeError:
        from dflash_forge.rules.doctor_inputs import point_to_doctor  # it loads the logs' reader

        if isinstance(config, files.PATHS):
            point_to_doctor(config, "log", "launch")
        point_to_doctor(command, "log")
        raise
    file = case.drafter.require_config()
    if trace is not None and not case.release:
        message = "--trace measures what a release costs, and none is named."
        raise ForgeError("option-invalid", message, "Add --engine NAME@VERSION, or --command.")
    is_editable = file.path or files.is_in_memory(file.origin.removesuffix(".config"))
    if fix and not is_editable:
        raise ForgeError(
            "needs-local-file",
            f"{file.origin} is not a JSON file on this machine, so it cannot be repaired.",
            "Fetch the folder with `hf download`, or export the GGUF file again.",
        )
    case = replace(case, use_references=use_references).with_tables_compared()
    diagnosis, backup = check(case), None
    repairs = _repairs(file, diagnosis) if is_editable and case.require_config().is_dflash else ()
    if fix and repairs:
        case = case.cured(*diagnosis.cures)
        if file.path:
            backup = _rewrite(file.path, case.drafter.require_config().raw)
            case = case.with_config(require_config(file.path))
        diagnosis = check(case)
    typed, facts = case.require_config(), case.target
    is_handled_here = case.anatomy is not None and is_handled(case.anatomy)
    can_run = is_handled_here and facts and not has_error(_unmeasurable(case, diagnosis))
    findings = [*diagnosis.findings, *(_beyond_repair(case) if fix and is_handled_here else ())]
    cost = None
    if trace is not None and can_run:
        placing = {"gpus": gpus, "device": device, "dtype": dtype, "max_memory": max_memory}
        findings += (cost := _cost(case, trace, placing, diagnosis, progress)).findings
    elif trace is not None:
        message = "The trace was not replayed: that needs a drafter that runs, and its target."
        findings.append(
            warning("engine-cost", message, "Settle the errors; give --weights and --target.")
        )
    named = ("--engine", case.release.option) if case.release else ()
    return ValidateReport(
        config=file.origin,
        layout=typed.layout,
        weights=case.checkpoint.source if case.checkpoint else None,
        target=facts.name if facts else None,
        target_origin=facts.origin if facts else None,
        engines=diagnosis.engines,
        repairs=repairs,
        backup=str(backup) if backup else None,
        unchecked=case.lacking,
        assumed=typed.note.assumed,
        next_command=case.next_steps.smoke(*named) if can_run else None,
        strict=strict,
        launch=summary_of(case.launch) if case.launch else None,
        checked=diagnosis.checked,
        unchecked_rules=diagnosis.unchecked,
        engine_cost=cost,
        repaired=typed.file.raw if fix and not file.path else None,
        findings=tuple(findings),
    )


def _unmeasurable(case: Case, diagnosis: Diagnosis) -> list[Finding]:
    """All but those of a release's silent faults, whose cost a measurement tells."""
    faults = ((each, fault_behind(each, case.release)) for each in diagnosis.findings)
    return [each for each, fault in faults if not (fault and fault.is_silent)]


def _cost(
    case: Case,
    trace: files.PathLike,
    placing: dict[str, Any],
    diagnosis: Diagnosis,
    progress: Progress,
) -> ReleaseCost:
    require_run_extra()
    progress("Starting torch", 0, 1)
    from dflash_forge.measure.runner import Runner
    from dflash_forge.measure.texts import TextOptions
    from dflash_forge.targets.machine import PlacementOptions

    if not case.drafter.require_weights()[0].files:  # on the hub
        case = replace(case, drafter=case.drafter.downloaded(progress))
    assert case.release
    served = ReleaseReading(case, case.reading(), case.release)
    options = TextOptions("trace", trace=files.as_path(trace))
    placement = PlacementOptions.parse(**placing)
    with Runner(case.require_target(), options, placement, progress) as runner:
        runner.prepare([served.written])
        cost = release_cost(served, runner, diagnosis.findings)
    return replace(cost, findings=(*runner.findings, *cost.findings))


def _repairs(file: ConfigFile, diagnosis: Diagnosis) -> tuple[Repair, ...]:
    changes = [
        Repair(path, lookup(file.raw, path), None if value is REMOVE else value, cure.reason)
        for cure in diagnosis.cures
        for path, value in cure.keys.items()
    ]
    if not changes and not any(found.code in NOT_JSON for found in file.findings):
        return ()  # which of two duplicate keys was meant is not certain
    return (*(Repair(None, None, None, found.message) for found in file.findings), *changes)


def _rewrite(path: Path, config: dict[str, Any]) -> Path | None:
    # The user named this file, and it was just read as a drafter's config.
    try:
        output = Output(path, replace(CONFIG, matches=lambda _: True), force=True)
        output.write_text(jsontext.dump_json(config))
    except ForgeError as failure:  # its advice is to name another output, and there is none here
        fix = "Make the folder writable, or repair a copy: `dflash-forge validate` takes --weights."
        raise ForgeError.of(replace(failure.finding, fix=fix)) from None
    return output.backup


def _beyond_repair(case: Case) -> list[Finding]:
    """A new config helps only with faults of the config: not those of an engine or the target."""
    findings = findings_alone(replace(case, release=None, launch=None, notices=()))
    codes = {found.code for found in findings if found.severity == "error"}
    if not codes or "target-mismatch" in codes:
        return []
    message = "The remaining errors have no repair that is certain."
    return [info("repair-incomplete", message, case.starting_afresh)]

"""Checking a config against its schema, its weights, its target and the engines."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dflash_forge.commands.inputs import ConfigFile, require_config
from dflash_forge.commands.recovered import unused_recovered
from dflash_forge.commands.replaceable import CONFIG
from dflash_forge.commands.validate.engines import with_likely_targets
from dflash_forge.commands.validate.evidence import Evidence, config_to_check, gather
from dflash_forge.commands.validate.report import Repair, ValidateReport
from dflash_forge.config.provenance import read_note
from dflash_forge.config.schema import schema_problem
from dflash_forge.core import files, jsontext
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import Finding, ForgeError, has_error, info, warning
from dflash_forge.core.writing import Output
from dflash_forge.drafters.registry import is_handled
from dflash_forge.engines.effective import NoValue, lookup
from dflash_forge.engines.launch.checking import line_findings, summary_of
from dflash_forge.engines.launch.models import release_of, served_drafter
from dflash_forge.engines.launch.reading import read_launch_line
from dflash_forge.engines.registry import ENGINES, Release, parse_engine
from dflash_forge.engines.setup import Weights
from dflash_forge.rules.assumed import assumed_values
from dflash_forge.rules.edits import Edit, apply_edits
from dflash_forge.rules.engine_view import EngineView, view_of, with_all_engines, with_named_engine
from dflash_forge.rules.inputs import CheckInputs
from dflash_forge.rules.ranking import ranked, with_consequence
from dflash_forge.rules.rules import diagnose

_NOT_JSON = ("json-comment", "json-encoding", "json-trailing-comma")


def validate(
    config: files.PathLike | None,
    *,
    weights: files.PathLike | None = None,
    target: files.PathLike | None = None,
    engine: str | None = None,
    command: str | None = None,
    fix: bool = False,
    strict: bool = False,
    use_references: bool = True,
) -> ValidateReport:
    """Check a config file, a folder, a GGUF file or a hub id. Raises ForgeError on bad input.

    `engine` is a name, or a name and a version as in "vllm@0.20.1". `fix` applies the repairs
    that are certain, and keeps a backup. With `strict`, a warning makes the report not `ok`.
    Without `use_references`, the weights are taken to be home-trained.
    `command` is a launch line to check too. It names the engine, the target and, if `config` is
    None, the drafter.
    """
    line = None if command is None else read_launch_line(command)
    release = None if engine is None else parse_engine(engine)
    if line:
        release = release_of(line, release)
    if config is None:
        config = served_drafter(line) if line else "."
    file = config_to_check(config)
    if fix and file.path is None:
        raise ForgeError(
            "needs-local-file",
            f"{file.origin} is not a JSON file on this machine, so it cannot be repaired.",
            "Fetch the folder with `hf download`, or export the GGUF file again.",
        )
    evidence = gather(config, file, weights, target, line)
    check = partial(_check, evidence=evidence, release=release, use_references=use_references)
    report, edits = check(file)
    if fix and file.path and report.repairs:
        backup = _rewrite(file.path, apply_edits(file.raw, edits))
        repaired, _ = check(require_config(file.path))
        report = replace(repaired, repairs=report.repairs, backup=str(backup))
    findings = (*report.findings, *(_beyond_repair(file, evidence) if fix else ()))
    return replace(report, strict=strict, findings=findings)


def _rewrite(path: Path, config: dict[str, Any]) -> Path | None:
    # The user named this file, and it was just read as a drafter's config.
    try:
        output = Output(path, replace(CONFIG, matches=lambda _: True), force=True)
        output.write_text(jsontext.dump_json(config))
    except ForgeError as failure:  # its advice is to name another output, and there is none here
        fix = "Make the folder writable, or repair a copy: `dflash-forge validate` takes --weights."
        raise ForgeError(failure.finding.code, failure.finding.message, fix) from None
    return output.backup


def _check(
    file: ConfigFile, evidence: Evidence, release: Release | None, use_references: bool
) -> tuple[ValidateReport, tuple[Edit, ...]]:
    inputs = replace(
        file.examined(evidence.anatomy, evidence.target),
        engine=release.engine.name if release else None,
        use_references=use_references,
    )
    diagnosis, line = diagnose(inputs), evidence.line
    findings = [*diagnosis.findings, *_unused_recovered(file, evidence, inputs)]
    findings = list(map(with_consequence, findings))
    views: tuple[EngineView, ...] = ()
    if inputs.is_dflash:
        findings += _schema_findings(inputs, findings)
        findings += line_findings(line, inputs) if line else ()
        launch = line.launch if line else None
        weights = Weights.found(evidence.checkpoint, file.path)
        faults = {found.code for found in findings if found.severity != "info"}
        views = tuple(
            with_likely_targets(view_of(each, inputs, weights, launch), each, inputs, faults)
            for each in ([release] if release else [Release(e, e.version) for e in ENGINES])
        )
        findings = (
            with_named_engine(findings, views[0]) if release else with_all_engines(findings, views)
        )
    syntax = [replace(f, severity="error") if f.code in _NOT_JSON else f for f in file.findings]
    said = {found.message for found in diagnosis.findings}
    findings = [
        *syntax,
        *findings,
        # A rule may have given one of these a higher severity.
        *(found for found in evidence.findings if found.message not in said),
        *_damaged_note(file),
        *assumed_values(inputs),
    ]
    can_run = _can_configure(evidence) and evidence.target and not has_error(findings)
    report = ValidateReport(
        config=file.origin,
        layout=inputs.layout,
        weights=evidence.checkpoint.source if evidence.checkpoint else None,
        target=evidence.target.name if evidence.target else None,
        target_origin=evidence.target.origin if evidence.target else None,
        engines=views,
        repairs=_repairs(file, diagnosis.repairs) if file.path and inputs.is_dflash else (),
        unchecked=tuple(
            name
            for name, known in (("weights", inputs.geometry), ("target", inputs.target))
            if not known
        ),
        assumed=inputs.note.assumed,
        next_command=inputs.next_steps.smoke() if can_run else None,
        launch=summary_of(line) if line else None,
        findings=ranked(findings),
    )
    return report, diagnosis.repairs


def _can_configure(evidence: Evidence) -> bool:
    return evidence.anatomy is not None and is_handled(evidence.anatomy)


def _unused_recovered(file: ConfigFile, evidence: Evidence, inputs: CheckInputs) -> list[Finding]:
    command = ["validate"]
    if evidence.checkpoint:
        command += ["--weights", shell_path(evidence.checkpoint.source)]
    if evidence.target:
        command += ["--target", evidence.target.name]
    if inputs.engine:
        command += ["--engine", inputs.engine]
    return unused_recovered(file, evidence.checkpoint, command)


def _beyond_repair(file: ConfigFile, evidence: Evidence) -> list[Finding]:
    """A new config helps only with faults of the config: not those of an engine or the target."""
    if not _can_configure(evidence) or file.path is None:
        return []
    inputs = require_config(file.path).examined(evidence.anatomy, evidence.target)
    codes = {found.code for found in diagnose(inputs).findings if found.severity == "error"}
    if not codes or "target-mismatch" in codes:
        return []
    message = "The remaining errors have no repair that is certain."
    return [
        info("repair-incomplete", message, f"Start afresh: `{inputs.next_steps.infer_config()}`")
    ]


def _schema_findings(inputs: CheckInputs, findings: list[Finding]) -> list[Finding]:
    """The rules name the usual violations, with better advice; the schema catches the rest."""
    if inputs.layout != "z-lab" or any(found.severity != "info" for found in findings):
        return []
    problem = schema_problem(inputs.config)
    message = f"The config does not fit the schema: {problem}."
    return [warning("schema-violation", message, "Correct it.")] if problem else []


def _damaged_note(file: ConfigFile) -> list[Finding]:
    try:
        read_note(file.raw, file.origin)
    except ForgeError as failure:
        if failure.finding.code == "format-too-new":
            raise
        return [replace(failure.finding, severity="warning")]
    return []


def _repairs(file: ConfigFile, edits: tuple[Edit, ...]) -> tuple[Repair, ...]:
    syntax = [Repair(None, None, None, found.message) for found in file.findings]
    if not edits and not any(found.code in _NOT_JSON for found in file.findings):
        return ()  # which of two duplicate keys was meant is not certain
    changes = [
        Repair(
            e.path,
            lookup(file.raw, e.path),
            None if e.value is NoValue.ABSENT else e.value,
            e.reason,
        )
        for e in edits
    ]
    return (*syntax, *changes)

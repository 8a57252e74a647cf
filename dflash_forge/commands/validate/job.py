"""Checking a config against its schema, its weights, its target and the engines."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.open import WEIGHT_SUFFIXES, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.checks.edits import Edit, apply_edits
from dflash_forge.checks.engine_view import EngineView, view_of, with_all_engines, with_named_engine
from dflash_forge.checks.inputs import CheckInputs
from dflash_forge.checks.rules import diagnose
from dflash_forge.commands.inputs import CONFIG_NAME, ConfigFile, find_config, require_config
from dflash_forge.commands.replaceable import CONFIG
from dflash_forge.commands.validate.report import Repair, ValidateReport
from dflash_forge.config.provenance import read_note
from dflash_forge.config.schema import schema_problem
from dflash_forge.engines.effective import NoValue, lookup
from dflash_forge.engines.registry import ENGINES, Release, parse_engine
from dflash_forge.engines.setup import Weights
from dflash_forge.findings import Finding, ForgeError, info, warning
from dflash_forge.io import files, hub, jsontext
from dflash_forge.io.writing import Output
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target
from dflash_forge.variants.registry import dissect

_NOT_JSON = ("json-comment", "json-encoding", "json-trailing-comma")
_SEVERITY_ORDER = ("error", "warning", "info")


@dataclass(frozen=True)
class _Evidence:
    """What a config is checked against."""

    checkpoint: Checkpoint | None
    anatomy: Anatomy | None
    target: TargetFacts | None
    release: Release | None
    findings: tuple[Finding, ...]


def validate(
    config: files.PathLike,
    *,
    weights: files.PathLike | None = None,
    target: files.PathLike | None = None,
    engine: str | None = None,
    fix: bool = False,
) -> ValidateReport:
    """Check a config file, a folder, a GGUF file or a hub id. Raises ForgeError on bad input.

    `engine` is a name, or a name and a version as in "vllm@0.20.1". `fix` applies the repairs
    that are certain, and keeps a backup.
    """
    release = None if engine is None else parse_engine(engine)
    file = _find_config(config)
    if fix and file.path is None:
        raise ForgeError(
            "needs-local-file",
            f"{file.origin} is not a JSON file on this machine, so it cannot be repaired.",
            "Fetch the folder with `hf download`, or export the GGUF file again.",
        )
    evidence = _gather(config, file, weights, target, release)
    report, edits = _check(file, evidence)
    if not (fix and file.path and report.repairs):
        return report
    # The user named this file, and it was just read as a drafter's config.
    output = Output(file.path, replace(CONFIG, matches=lambda _: True), force=True)
    output.write_text(jsontext.dump_json(apply_edits(file.raw, edits)))
    repaired, _ = _check(require_config(file.path), evidence)
    return replace(repaired, repairs=report.repairs, backup=str(output.backup))


def _find_config(source: files.PathLike) -> ConfigFile:
    """A folder without a config.json may hold a GGUF file, which is its own config."""
    if found := find_config(source):
        return found
    place = hub.locate(source)
    ggufs = list(place.glob("*.gguf")) if isinstance(place, Path) else []
    return require_config(ggufs[0] if len(ggufs) == 1 else source)


def _gather(
    source: files.PathLike,
    file: ConfigFile,
    weights: files.PathLike | None,
    target: files.PathLike | None,
    release: Release | None,
) -> _Evidence:
    """What the user named must be usable. What was only found may fail, with a finding."""
    findings: list[Finding] = []
    checkpoint = anatomy = facts = None
    if place := weights if weights is not None else _weights_beside(source, file):
        try:
            checkpoint = open_checkpoint(place)
            anatomy = dissect(checkpoint)
            findings += anatomy.findings
        except ForgeError as failure:
            if weights is not None:
                raise
            checkpoint = None
            findings += _found_but_unusable(failure.finding)
    try:
        name = target if target is not None else file.recorded_target
        facts = None if name is None else load_target(name)
        findings += facts.findings if facts else ()
    except ForgeError as failure:
        if target is not None or failure.finding.code == "format-too-new":
            raise
        message = f"The recorded target could not be used. {failure.finding.message}"
        findings.append(warning("target-not-checked", message, "Name it with --target."))
    return _Evidence(checkpoint, anatomy, facts, release, tuple(findings))


def _weights_beside(source: files.PathLike, file: ConfigFile) -> files.PathLike | None:
    """Only config.json belongs to the weights beside it; another name may be any config."""
    place = hub.locate(source)
    if isinstance(place, hub.Repo) or place.name.lower().endswith(WEIGHT_SUFFIXES):
        return source
    if file.path is None:
        return file.origin
    return file.path.parent if file.path.name == CONFIG_NAME else None


def _found_but_unusable(finding: Finding) -> list[Finding]:
    if finding.code == "checkpoint-not-found":
        return []
    if finding.code in (*hub.ACCESS_FAILURES, "checkpoint-ambiguous"):
        return [warning("weights-not-checked", finding.message, "Name them with --weights.")]
    return [finding]


def _check(file: ConfigFile, evidence: _Evidence) -> tuple[ValidateReport, tuple[Edit, ...]]:
    inputs = file.examined(evidence.anatomy, evidence.target)
    diagnosis = diagnose(inputs)
    findings = list(diagnosis.findings)
    views: tuple[EngineView, ...] = ()
    if inputs.is_dflash:
        findings += _schema_findings(inputs, findings)
        weights = Weights.found(evidence.checkpoint, file.path)
        if evidence.release:
            views = (view_of(evidence.release, inputs, weights),)
            findings = with_named_engine(findings, views[0])
        else:
            views = tuple(
                view_of(Release(entry, entry.version), inputs, weights) for entry in ENGINES
            )
            findings = with_all_engines(findings, views)
    syntax = [replace(f, severity="error") if f.code in _NOT_JSON else f for f in file.findings]
    findings = [*syntax, *findings, *evidence.findings, *_assumptions(file)]
    report = ValidateReport(
        config=file.origin,
        layout=inputs.layout,
        weights=evidence.checkpoint.source if evidence.checkpoint else None,
        target=evidence.target.name if evidence.target else None,
        target_origin=evidence.target.origin if evidence.target else None,
        engines=views,
        repairs=_repairs(file, diagnosis.repairs) if file.path and inputs.is_dflash else (),
        findings=tuple(sorted(findings, key=lambda found: _SEVERITY_ORDER.index(found.severity))),
    )
    return report, diagnosis.repairs


def _schema_findings(inputs: CheckInputs, findings: list[Finding]) -> list[Finding]:
    """The rules name the usual violations, with better advice; the schema catches the rest."""
    if inputs.layout != "z-lab" or any(found.severity != "info" for found in findings):
        return []
    problem = schema_problem(inputs.config)
    message = f"The config does not fit the schema: {problem}."
    return [warning("schema-violation", message, "Correct it.")] if problem else []


def _assumptions(file: ConfigFile) -> list[Finding]:
    try:
        assumed = read_note(file.raw, file.origin).assumed
    except ForgeError as failure:
        if failure.finding.code == "format-too-new":
            raise
        return [replace(failure.finding, severity="warning")]
    message = f"The config records these values as assumed: {', '.join(assumed)}."
    fix = "Measure them with `dflash-forge recover`."
    return [info("values-assumed", message, fix)] if assumed else []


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

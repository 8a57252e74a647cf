"""dflash-forge validate"""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dflash_forge.cli import options
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import print_command, print_findings, run, show_value, styled, table
from dflash_forge.commands.validate.job import validate
from dflash_forge.commands.validate.report import ValidateReport
from dflash_forge.engines.registry import SERVING
from dflash_forge.rules.engine_view import EngineView, Setting

if TYPE_CHECKING:
    from rich.console import Console

_STATUS_STYLES = {"differs": "bold red", "default": "bold yellow", "unknown": "yellow"}
_UNREADABLE = ("config-value-invalid", "config-unloadable")


def command(
    ctx: typer.Context,
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG_OR_DIR", help="A config.json, a folder, a GGUF file or a hub id."
        ),
    ] = ".",
    weights: Annotated[
        str | None,
        typer.Option(
            "--weights",
            "-w",
            metavar="CHECKPOINT",
            help="The drafter's weights. Default: those beside config.json.",
        ),
    ] = None,
    target: options.RecordedTarget = None,
    engine: Annotated[
        str | None,
        typer.Option(
            "--engine",
            "-e",
            metavar="NAME[@VERSION]",
            help=f"Show what one of {', '.join(SERVING)} will use.",
        ),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            "--command",
            metavar="LINE",
            help="Your vLLM, SGLang or llama-server line, to be checked too. It is never run.",
        ),
    ] = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Apply the repairs that are certain; keeps a backup.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")] = False,
    no_references: Annotated[
        bool,
        typer.Option(
            "--no-references",
            help="For weights that you trained: no comparison with published ones.",
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check a config against its weights, its target and the engines.

    Example: dflash-forge validate drafter/ --target Qwen/Qwen3.6-27B --engine vllm
    """
    render = partial(_render, one_engine=engine is not None or command is not None, fix=fix)
    arguments = {name: value for name, value in ctx.params.items() if name != "no_references"}
    source = ctx.get_parameter_source("config")
    if source and source.name == "DEFAULT":  # a launch line may name the drafter
        arguments["config"] = None
    run(bind(validate, arguments | {"use_references": not no_references}), render, as_json)


def _render(out: Console, report: ValidateReport, *, one_engine: bool, fix: bool) -> None:
    target = report.target and f"{report.target} ({report.target_origin})"
    for label, text in (
        ("config ", f"{report.config} ({report.layout} layout)"),
        ("weights", report.weights or "not checked; pass --weights"),
        ("target ", target or "not checked; pass --target"),
    ):
        out.print(styled(f"{label}  ", "dim") + styled(text), soft_wrap=True)
    if report.launch:
        read = (f"{k} {v}" for k, v in asdict(report.launch).items() if v is not None)
        out.print(styled("launch   ", "dim") + styled(", ".join(read)), soft_wrap=True)
    if report.backup:
        _print_repairs(out, report)
    print_findings(out, report.findings, gap=True)
    if report.engines and one_engine:
        _print_effective(out, report.engines[0])
    elif report.engines:
        _print_engines(out, report)
    out.print()
    out.print(styled(_summary(report, fix), "bold"))
    if report.next_command:
        out.print("No check can prove the taps, the mask or RoPE right. Measure them:")
        print_command(out, f"  {report.next_command}")


def _summary(report: ValidateReport, fix: bool) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    stopped = [view.name for view in report.engines if view.stops]
    line = "No fault found in what was checked."
    if counts["error"] or counts["warning"]:
        line = f"{_counted(counts['error'], 'error')}, {_counted(counts['warning'], 'warning')}."
    elif stopped:
        line = f"No error or warning, but these engines stop on it: {', '.join(stopped)}."
    if report.unchecked:
        line += f" Not checked: the {' and the '.join(report.unchecked)}."
    if report.assumed:
        line += f" Assumed, not known: {_counted(len(report.assumed), 'value')}."
    if report.repairs and not report.backup:
        return f"{line} --fix would make {_counted(len(report.repairs), 'change')}."
    if fix and not report.backup:
        return f"{line} No repair is certain, so nothing was changed."
    return line


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _print_repairs(out: Console, report: ValidateReport) -> None:
    out.print()
    print_command(out, f"Repaired; the original is {report.backup}", "bold")
    for repair in report.repairs:
        before, after = (
            "unset" if v is None else json.dumps(v) for v in (repair.before, repair.after)
        )
        change = f"{repair.key}: {before} -> {after} ({repair.reason})"
        out.print(styled(f"  {change if repair.key else f'rewritten as JSON: {repair.reason}'}"))


def _print_engines(out: Console, report: ValidateReport) -> None:
    rows = table("engine", "what it does with this config (--engine NAME shows more)")
    rows.columns[0].no_wrap = True
    for view in report.engines:
        rows.add_row(styled(f"{view.name} {view.version}"), styled(*_outlook(view, report)))
    out.print()
    out.print(rows)


def _outlook(view: EngineView, report: ValidateReport) -> tuple[str, str]:
    if view.stops:
        return f"stops: {view.stops[0].message}", "red"
    if any(found.code in _UNREADABLE and found.severity == "error" for found in report.findings):
        return "cannot tell until the errors are mended", "yellow"
    parts = [caution.message for caution in view.cautions[:1]]
    for status, verb in (
        ("differs", "changes"),
        ("default", "fills in"),
        ("unknown", "may change"),
    ):
        if names := [name for name, row in view.effective.items() if row.status == status]:
            parts.append(f"{verb} {', '.join(names)}")
    if parts:
        return "; ".join(parts), "yellow"
    if "target" in report.unchecked:
        return "reads its keys; whether it can serve the target is not checked", ""
    return "reads it as written", "green"


def _print_effective(out: Console, view: EngineView) -> None:
    if not view.effective:
        return
    sources = list(dict.fromkeys(row.source for row in view.effective.values()))
    rows = table("field", f"{view.title} {view.version} uses", "", "rule")
    rows.columns[0].no_wrap = rows.columns[3].no_wrap = True
    for name, row in view.effective.items():
        value = "-" if row.status in ("unused", "unknown") else _show(name, row.value)
        remark = styled(_remark(name, row), _STATUS_STYLES.get(row.status, "dim"))
        rule = styled(sources.index(row.source) + 1, "dim")
        rows.add_row(styled(name), styled(value, "bold"), remark, rule)
    out.print()
    out.print(rows)
    out.print(styled(f"Rules read from {view.title} {view.rules_version}:", "dim"))
    for number, source in enumerate(sources, 1):
        print_command(out, f"  {number} {source}", "dim")


def _remark(name: str, row: Setting) -> str:
    if row.status == "stated":
        return ""
    label = {
        "differs": f"differs: the file says {_show(name, row.stated)}",
        "default": "silent default",
        "unused": "unused",
        "unknown": "cannot tell",
    }[row.status]
    return f"{label}; {row.note}" if row.note else label


def _show(name: str, value: Any) -> str:
    if name == "is_causal" and isinstance(value, list):
        runs = [(len(list(run)), "causal" if on else "non-causal") for on, run in groupby(value)]
        return ", ".join(f"{count} {word}" for count, word in runs)
    return show_value(value)

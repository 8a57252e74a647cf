"""dflash-forge infer-config"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options
from dflash_forge.cli.fields import print_fields
from dflash_forge.cli.output import console, print_command, print_findings, run, styled
from dflash_forge.commands.infer_config.job import infer_config
from dflash_forge.commands.infer_config.report import InferReport
from dflash_forge.commands.new_config import what_is_assumed
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.jsontext import dump_json
from dflash_forge.drafters.infer.overrides import parse_assignments
from dflash_forge.drafters.registry import variant_named

if TYPE_CHECKING:
    from rich.console import Console

_ORIGINS = {
    "local": "local config",
    "hub": "live config from the hub",
    "hub cache": "config from the hub cache",
    "bundled": "bundled facts",
}


def command(
    drafter: options.Drafter,
    target: options.Target,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Where to write, or - for stdout. Default: config.json beside the weights.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a field yourself. Repeatable."),
    ] = None,
    no_references: Annotated[
        bool,
        typer.Option(
            "--no-references",
            help="For weights that you trained: use conventions alone, not the published drafters.",
        ),
    ] = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a drafter's config.json, and say where each value came from.

    Example: dflash-forge infer-config drafter.safetensors --target Qwen/Qwen3.6-27B
    """
    to_stdout = output == "-"

    def job() -> InferReport:
        return infer_config(
            drafter,
            target,
            overrides=parse_assignments(assignments or ()),
            use_references=not no_references,
            write=not to_stdout,
            output=None if to_stdout else output,
            force=force,
        )

    def render(out: Console, report: InferReport) -> None:
        if to_stdout:
            sys.stdout.write(dump_json(report.config))
        _render(console(stderr=True) if to_stdout else out, report)

    run(job, render, as_json)


def _render(out: Console, report: InferReport) -> None:
    print_command(out, f"{report.drafter} is {variant_named(report.variant).title}.")
    print_command(out, f"Target: {report.target} ({_ORIGINS[report.target_origin]})")
    print_findings(out, report.findings, gap=True)
    out.print()
    print_fields(out, report.fields)
    out.print()
    if report.output:
        print_command(out, f"Wrote {report.output}", "bold green")
    out.print(styled(what_is_assumed(report.fields), "yellow"))
    steps = NextSteps(report.drafter, report.target, report.output)
    out.print("Next, measure it:")
    print_command(out, f"  {steps.smoke()}")
    out.print("If acceptance is low, find the true values:")
    print_command(out, f"  {steps.recover()}")

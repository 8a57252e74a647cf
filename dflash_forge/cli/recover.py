"""dflash-forge recover"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options, running
from dflash_forge.cli.fields import print_fields
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import (
    console,
    estimate,
    print_command,
    print_findings,
    run,
    show_value,
    styled,
    table,
)
from dflash_forge.cli.report_file import ReportOption, with_markdown
from dflash_forge.commands.recover.job import NEW_TOKENS, recover
from dflash_forge.commands.recover.report import RecoverReport
from dflash_forge.commands.recover.tap_chart import print_tap_chart
from dflash_forge.core.advice import NextSteps, shell_path
from dflash_forge.core.jsontext import dump_json

if TYPE_CHECKING:
    from rich.console import Console


def command(
    ctx: typer.Context,
    drafter: options.Drafter,
    target: options.RecordedTarget = None,
    config: Annotated[
        str | None,
        typer.Option("--config", metavar="FILE", help="Start from this config, and judge it."),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="taps", help="Read the taps from the weights, in one pass, and stop."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Where to write, or - for stdout. Default: config.json beside the weights, "
            "or config.recovered.json if that exists.",
        ),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Return the best so far by then. From 600 up, more tokens are searched too.",
        ),
    ] = None,
    prompts: options.Prompts = None,
    text: running.Text = None,
    server: running.Server = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"For each reply. Default: {NEW_TOKENS}, or all of --text."),
    ] = None,
    thinking: running.Thinking = False,
    save_trace: running.SaveTrace = None,
    trace: running.Trace = None,
    gpus: running.Gpus = None,
    device: running.Device = None,
    dtype: running.Dtype = None,
    max_memory: running.MaxMemory = None,
    report: ReportOption = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Find the true taps, mask token, RoPE and attention by measurement.

    Example: dflash-forge recover drafter.safetensors --target Qwen/Qwen3.6-27B --only taps
    """
    to_stdout = output == "-"
    destination = {"write": not to_stdout, "output": None if to_stdout else output}
    job = bind(recover, ctx.params | destination, log=True)

    def render(out: Console, result: RecoverReport) -> None:
        if to_stdout and result.config:
            sys.stdout.write(dump_json(result.config))
        _render(console(stderr=True) if to_stdout else out, result)

    inputs = (prompts, config, output, trace, save_trace)
    run(with_markdown(job, "recover", report, force=force, inputs=inputs), render, as_json)


def _render(out: Console, report: RecoverReport) -> None:
    settings = report.settings
    text = (
        f"{settings.search_prompts} prompts to search on, {settings.held_out_prompts} to confirm on"
    )
    if report.only:
        text = f"the taps were read on {settings.tap_tokens:,} tokens"
    print_command(out, f"Drafter: {report.drafter}")
    print_command(out, f"Target:  {report.target}")
    print_command(out, f"Run:     {settings.device}, {report.seconds:.0f} s; {text}")
    if report.taps:
        out.print()
        print_tap_chart(out, report.taps)
    if report.fields:
        out.print()
        open_fields = {
            n: f for n, f in report.fields.items() if f.source not in ("shape", "target")
        }
        print_fields(out, open_fields)
    if report.changes:
        out.print()
        _changes(out, report)
    _acceptance(out, report)
    print_findings(out, report.findings, gap=True)
    if report.output:
        out.print()
        print_command(out, f"Wrote {report.output}", "bold green")
        _next_steps(out, report)
    out.print()
    out.print(styled(report.answer, "bold"))


def _next_steps(out: Console, report: RecoverReport) -> None:
    steps = NextSteps(report.drafter, report.target, report.output)
    raw = " --raw-last-tap" if report.last_tap == "raw" else ""
    out.print("Next, decode with it:")
    print_command(out, f"  {steps.smoke()}{raw}")
    if report.only and report.output:
        out.print("Or measure the other values too:")
        print_command(out, f"  {steps.recover('-o', shell_path(report.output), '--force')}")


def _changes(out: Console, report: RecoverReport) -> None:
    print_command(out, f"What differs from {report.start}", "bold")
    rows = table("field", "given", "found", "cost in acceptance length", "")
    for change in report.changes:
        verdict = styled("wrong", "red") if change.wrong else styled("cannot tell", "yellow")
        shared = [styled(estimate(change.cost.value, change.cost.interval)), verdict]
        for name, value in change.given.items():
            rows.add_row(
                *map(styled, (name, show_value(value), show_value(change.found[name]))), *shared
            )
            shared = []
    out.print(rows)


def _acceptance(out: Console, report: RecoverReport) -> None:
    found, first = report.acceptance, report.start_acceptance
    if not (found and first and report.gain):
        return
    out.print()
    out.print(styled("Acceptance length on prompts that the search did not use", "bold"))
    rows = table("", "")
    start = "inferred config" if report.start == "inferred" else "given config"
    rows.add_row(styled("best found"), styled(estimate(found.length, found.interval), "bold"))
    rows.add_row(styled(start), styled(estimate(first.length, first.interval)))
    rows.add_row(styled("gain"), styled(estimate(report.gain.value, report.gain.interval)))
    out.print(rows)

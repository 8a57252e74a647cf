"""dflash-forge smoke"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options, running
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import estimate, print_command, print_findings, run, styled, table
from dflash_forge.cli.report_file import IncludePrompts, ReportOption, with_markdown
from dflash_forge.commands.smoke.job import smoke
from dflash_forge.commands.smoke.report import Comparison, SmokeReport

if TYPE_CHECKING:
    from rich.console import Console

_VERDICT_STYLES = {"healthy": "green", "weak": "yellow", "broken": "red", "inconclusive": "yellow"}
_LOSSLESS = {True: "yes", False: "NO", None: "not checked"}
_BAR_WIDTH = 40
_MOST_ROWS = 40


def command(
    ctx: typer.Context,
    drafter: options.Drafter = ".",
    target: options.RecordedTarget = None,
    config: options.Config = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="OTHER", help="Compare with another config or drafter, paired."),
    ] = None,
    prompts: options.Prompts = None,
    text: running.Text = None,
    server: running.Server = None,
    max_new_tokens: running.MaxNewTokens = None,
    temperature: running.Temperature = 0.0,
    top_p: running.TopP = 1.0,
    top_k: running.TopK = 0,
    seed: running.Seed = 0,
    thinking: running.Thinking = False,
    raw_last_tap: running.RawLastTap = False,
    min_acceptance: running.MinAcceptance = None,
    save_trace: running.SaveTrace = None,
    trace: running.Trace = None,
    gpus: running.Gpus = None,
    device: running.Device = None,
    dtype: running.Dtype = None,
    max_memory: running.MaxMemory = None,
    report: ReportOption = None,
    include_prompts: IncludePrompts = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Decode with the real target, and say whether the drafter works.

    Example: dflash-forge smoke drafter/ --target Qwen/Qwen3.6-27B --gpus 0,1
    """
    job = bind(smoke, ctx.params, log=True)
    inputs = (prompts, text, config, against, trace, save_trace)
    job = with_markdown(
        job, "smoke", report, force=force, inputs=inputs, include_prompts=include_prompts
    )
    run(job, _render, as_json)


def _render(out: Console, report: SmokeReport) -> None:
    settings = report.settings
    how = f"temperature {settings.temperature:g}" if settings.temperature else "greedy"
    source = f", replayed from {settings.trace}" if settings.trace else ""
    print_command(out, f"Drafter: {report.drafter} (config: {report.config_source})")
    print_command(out, f"Target:  {report.target}")
    print_command(
        out,
        f"Run:     {settings.device}, {settings.dtype}, {how}, block {report.block_size}, "
        f"thinking {'on' if settings.thinking else 'off'}{source}",
    )
    for section in (_prompts, _positions, _figures):
        out.print()
        section(out, report)
    if report.against:
        out.print()
        _comparison(out, report.against)
    out.print()
    print_findings(out, report.findings)
    out.print()
    out.print(styled(f"Verdict: {report.verdict}", f"bold {_VERDICT_STYLES[report.verdict]}"))


def _prompts(out: Console, report: SmokeReport) -> None:
    rows = table("prompt", "kind", "steps", "length")
    for result in report.prompts[:_MOST_ROWS]:
        steps = result.acceptance.steps
        length = f"{result.acceptance.length:.2f}" if steps else "-"
        label = result.prompt.label
        label = label if len(label) <= 52 else f"{label[:49]}..."
        rows.add_row(*map(styled, (label, result.prompt.kind, steps, length)))
    out.print(rows)
    if len(report.prompts) > _MOST_ROWS:
        out.print(f"and {len(report.prompts) - _MOST_ROWS} more, which --json lists")


def _positions(out: Console, report: SmokeReport) -> None:
    block = "#" if out.options.ascii_only else "█"
    out.print(styled("Steps that accepted each draft position", "bold"))
    for position, share in enumerate(report.acceptance.per_position, 1):
        bar = styled(block * round(share * _BAR_WIDTH), "cyan")
        out.print(styled(f"{position:>3} {share:>4.0%} ").append(bar))


def _figures(out: Console, report: SmokeReport) -> None:
    acceptance = report.acceptance
    rows = table("", "")
    length = f"{estimate(acceptance.length, acceptance.interval)} in {acceptance.steps} steps"
    rows.add_row("Acceptance length", styled(length, "bold"))
    if report.source != "target":
        rows.add_row("Replies", running.REPLIES_FROM[report.source])
    rows.add_row("Target passes", f"{report.target_passes:,}")
    rows.add_row("Lossless", _LOSSLESS[report.lossless])
    if (ours := report.tokens_per_second) and (plain := report.baseline_tokens_per_second):
        rows.add_row("Speed here", f"{ours:.1f} tokens/s, plain decoding {plain:.1f}")
    if report.speedup and report.speedup_interval:
        rows.add_row("Speed-up", estimate(report.speedup, report.speedup_interval))
    memory = (f"{size / 2**30:.1f} GiB on {name}" for name, size in report.peak_memory.items())
    rows.add_row("Peak memory", ", ".join(memory))
    out.print(rows)


def _comparison(out: Console, other: Comparison) -> None:
    print_command(out, f"Against {other.name} ({other.acceptance.length:.2f}), on the same tokens:")
    figure = estimate(other.difference.value, other.difference.interval, "+.2f")
    outcome = f"this one is {other.outcome}" if other.difference.is_clear else other.outcome
    out.print(styled(f"  {figure}: {outcome}", "bold"))

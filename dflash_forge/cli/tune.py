"""dflash-forge tune"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options, running
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import print_command, print_facts, print_findings, run, styled, table
from dflash_forge.cli.report_file import ReportOption, with_markdown
from dflash_forge.commands.tune.chart import chart_svg
from dflash_forge.commands.tune.job import USUAL_CONTEXT, tune
from dflash_forge.commands.tune.memory import Memory
from dflash_forge.commands.tune.report import Count, TuneReport
from dflash_forge.core.resumable import in_bytes

if TYPE_CHECKING:
    from rich.console import Console

_BAR_WIDTH = 16


def command(
    ctx: typer.Context,
    drafter: options.Drafter = ".",
    target: options.RecordedTarget = None,
    config: options.Config = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Time this running server, and let it write the replies."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(metavar="N", help="Requests at once, while --server is timed.")
    ] = 1,
    timings: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="JSON of probe or tune, from a server at another count. Repeatable.",
        ),
    ] = None,
    time_here: Annotated[
        bool, typer.Option("--time-here", help="Time steps on this machine, under transformers.")
    ] = False,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=f"Tokens in a request, for the memory. Default: up to {USUAL_CONTEXT}.",
        ),
    ] = None,
    tensor_parallel: Annotated[
        int, typer.Option("--tensor-parallel", "--tp", metavar="N", help="GPUs to split over.")
    ] = 1,
    engine: Annotated[
        str | None,
        typer.Option(
            "--engine",
            "--for",
            metavar="ENGINE",
            help="For the launch line. Default: the server's, or vllm.",
        ),
    ] = None,
    memory_only: Annotated[
        bool, typer.Option("--memory-only", help="Read headers only, and measure nothing.")
    ] = False,
    prompts: options.Prompts = None,
    text: running.Text = None,
    trace: running.Trace = None,
    max_new_tokens: running.MaxNewTokens = None,
    temperature: running.Temperature = 0.0,
    top_p: running.TopP = 1.0,
    top_k: running.TopK = 0,
    seed: running.Seed = 0,
    thinking: running.Thinking = False,
    raw_last_tap: running.RawLastTap = False,
    gpus: running.Gpus = None,
    device: running.Device = None,
    dtype: running.Dtype = None,
    max_memory: running.MaxMemory = None,
    report: ReportOption = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Find how many tokens to draft, the speed to expect, and the memory that it takes.

    Example: dflash-forge tune drafter/ --server localhost:8000 --timings three.json --tp 2
    """
    job, inputs = bind(tune, ctx.params, log=True), (config, prompts, text, trace, *(timings or ()))
    run(
        with_markdown(job, "tune", report, force=force, inputs=inputs, chart=chart_svg),
        _render,
        as_json,
    )


def _render(out: Console, report: TuneReport) -> None:
    print_command(out, f"Drafter: {report.drafter}")
    print_command(out, f"Target:  {report.target}")
    for source in dict.fromkeys((each.source, each.concurrency) for each in report.timings):
        timed = sorted({each.drafts for each in report.timings if each.source == source[0]})
        counts = ", ".join(map(str, timed))
        print_command(out, f"Timed:   {source[0]}, with {counts} drafts, {source[1]} at once")
    if report.counts:
        _print_counts(out, report)
    best, depths = report.recommended_drafts, report.by_depth if len(report.by_depth) > 1 else ()
    kinds = report.recommended_by_kind if len(report.recommended_by_kind) > 1 else {}
    facts = [
        ("recommended", None if best is None else f"{best} drafts" if best else "do not speculate"),
        ("by kind of prompt", ", ".join(f"{kind} {count}" for kind, count in kinds.items())),
        (
            "length by context",
            ", ".join(f"{d.acceptance_length:.2f} below {d.below:,}" for d in depths),
        ),
    ]
    print_facts(out, [*facts, *_memory(report.memory)])
    print_findings(out, report.findings, gap=True)
    if report.export_command and report.command:
        out.print()
        out.print(f"To serve {'that' if best else 'the whole block'}:")
        print_command(out, report.export_command)
        print_command(out, report.command)


def _print_counts(out: Console, report: TuneReport) -> None:
    block = "#" if out.options.ascii_only else "█"
    longest = max(count.acceptance_length for count in report.counts)
    fastest = max(count.tokens_per_second or 0 for count in report.counts)
    rows = table("drafts", "length", "", *(("speed", "") if fastest else ("pays below",)))
    for count in report.counts:
        style = "bold green" if count.drafts == report.recommended_drafts else "cyan"
        cells = [(count.drafts, ""), (f"{count.acceptance_length:.2f}", "")]
        cells.append((block * round(_BAR_WIDTH * count.acceptance_length / longest), style))
        if fastest:
            bar = block * round(_BAR_WIDTH * (count.tokens_per_second or 0) / fastest)
            cells += [(_speed(count), ""), (bar, style)]
        else:
            cells.append((f"{count.break_even_cost:.2f} plain steps a step", ""))
        rows.add_row(*(styled(*cell) for cell in cells))
    out.print()
    out.print(rows)
    if any(count.step_seconds and not count.timed for count in report.counts):
        out.print(styled("~ the cost of this count lies on the line through the timed ones", "dim"))


def _speed(count: Count) -> str:
    if count.tokens_per_second is None:
        return "-"
    ratio = f", {count.speedup:.2f}x" if count.speedup else ""
    return f"{'' if count.timed else '~'}{count.tokens_per_second:.1f} tokens/s{ratio}"


def _memory(memory: Memory) -> list[tuple[str, str | None]]:
    state, lost = memory.state_bytes_per_draft, memory.target_tokens_lost
    return [
        ("memory on each GPU", f"{in_bytes(memory.total_bytes)}, at --tp {memory.tensor_parallel}"),
        ("  weights", in_bytes(memory.weights_bytes)),
        ("  cache", f"{in_bytes(memory.cache_bytes)} for a request of {memory.context:,} tokens"),
        (
            "  target's states",
            f"{in_bytes(state)} for each of {memory.drafts} drafts, for a request"
            if state
            else None,
        ),
        (
            "  in place of",
            f"{lost:,} tokens of the target's cache"
            if lost
            else "cannot tell how much of the target's cache",
        ),
    ]

"""dflash-forge compare"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options, running
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import estimate, print_command, print_findings, run, styled, table
from dflash_forge.cli.report_file import ReportOption, with_markdown
from dflash_forge.commands.compare.job import USUAL_BUDGET, compare
from dflash_forge.commands.compare.report import CompareReport, Ranked, TargetCost

if TYPE_CHECKING:
    from rich.console import Console

    from dflash_forge.measure.statistics import PairedDifference


def command(
    ctx: typer.Context,
    drafters: Annotated[
        list[str],
        typer.Argument(
            metavar="DRAFTER...",
            help="Drafters, configs for the weights before them, or mtp for the target's own head.",
        ),
    ],
    target: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            "-t",
            metavar="TARGET",
            help="Default: the recorded one. Repeat it to see what another copy costs.",
        ),
    ] = None,
    tree: Annotated[
        str | None,
        typer.Option(metavar="8,16,32", help="Also verify as DDTree does, with these many nodes."),
    ] = None,
    budget: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            help="Take more built-in prompts, while the best is not clear, for this long.",
        ),
    ] = USUAL_BUDGET,
    min_acceptance: running.MinAcceptance = None,
    fail_on_loss: Annotated[
        bool,
        typer.Option(
            "--fail-on-loss", help="Exit with 1 if an entry is clearly worse than the first."
        ),
    ] = False,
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
    """Rank drafters, configs or checkpoints on the same tokens.

    Example: dflash-forge compare step_1000/ step_2000/ mtp --target Qwen/Qwen3.6-27B
    """
    job = bind(compare, ctx.params, log=True)
    inputs = (*drafters, prompts, text, trace, save_trace)
    run(with_markdown(job, "compare", report, force=force, inputs=inputs), _render, as_json)


def _render(out: Console, report: CompareReport) -> None:
    settings = report.settings
    how = f"temperature {settings.temperature:g}" if settings.temperature else "greedy"
    print_command(out, f"Target: {report.target}")
    print_command(
        out, f"Run:    {settings.device}, {settings.dtype}, {how}, {settings.prompts} prompts"
    )
    rows = table("drafter", "drafts", "acceptance length", "against the best")
    for place, each in enumerate(report.ranking):
        behind = _gap(each.against_best) if place else "best"
        length = estimate(each.acceptance_length, each.acceptance.interval)
        rows.add_row(*map(styled, (each.name, each.drafts_per_step, length, behind)))
    out.print()
    out.print(rows)
    _print_lengths(
        out, "By kind of prompt", {each.name: each.by_kind for each in report.ranking}, least=2
    )
    _print_lengths(
        out, "By tokens of context", {each.name: _depths(each) for each in report.ranking}, least=2
    )
    trees = {
        e.name: {f"{t.nodes} nodes": t.acceptance_length for t in e.trees}
        for e in report.ranking
        if e.trees
    }
    _print_lengths(out, "Under tree verification", trees, least=1)
    for target, costs in groupby(report.other_targets, key=lambda cost: cost.target):
        _print_other_target(out, target, costs)
    print_findings(out, report.findings, gap=True)


def _print_other_target(out: Console, target: str, costs: Iterable[TargetCost]) -> None:
    # The target gets its own line: two columns of paths leave no room for the figures.
    rows = table("drafter", "length", "against the first target")
    for cost in costs:
        change = _gap(cost.difference)
        rows.add_row(*map(styled, (cost.name, f"{cost.acceptance_length:.2f}", change)))
    out.print()
    print_command(out, f"Other target: {target}")
    out.print(rows)


def _gap(difference: PairedDifference) -> str:
    figure = estimate(difference.value, difference.interval, "+.2f")
    return figure if difference.is_clear else f"{figure}, a tie"


def _depths(ranked: Ranked) -> dict[str, float]:
    return {f"< {depth.below:,}": depth.acceptance_length for depth in ranked.by_depth}


def _print_lengths(
    out: Console, title: str, lengths: dict[str, dict[str, float]], least: int
) -> None:
    columns = list(dict.fromkeys(column for row in lengths.values() for column in row))
    if len(columns) < least:
        return
    rows = table(title, *columns)
    for name, row in lengths.items():
        rows.add_row(
            styled(name), *(f"{row[each]:.2f}" if each in row else "-" for each in columns)
        )
    out.print()
    out.print(rows)

"""dflash-forge probe"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import (
    estimate,
    print_command,
    print_facts,
    print_findings,
    run,
    styled,
    table,
)
from dflash_forge.cli.report_file import IncludePrompts, ReportOption, with_markdown
from dflash_forge.commands.probe.against import Against
from dflash_forge.commands.probe.job import DEFAULT_TIMEOUT, probe
from dflash_forge.commands.probe.report import ProbeReport
from dflash_forge.commands.text_source import NEW_TOKENS
from dflash_forge.engines.client.client import KEY_VARIABLE
from dflash_forge.engines.client.measure import Sample
from dflash_forge.engines.registry import SERVERS

if TYPE_CHECKING:
    from rich.console import Console

_MOST_PROMPTS = 20


def command(
    ctx: typer.Context,
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A running vLLM, SGLang or llama.cpp server.")
    ],
    smoke: Annotated[
        str | None,
        typer.Option(
            "--smoke", metavar="FILE", help="Output of `smoke --json` to replay and compare with."
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(
            "--config",
            "--drafter",
            metavar="DRAFTER",
            help="The served drafter or its config, to check. Default: the one the server names.",
        ),
    ] = None,
    target: options.RecordedTarget = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Output of `probe --json` to replay and compare with."),
    ] = None,
    watch: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Read the counters under real traffic; send nothing."),
    ] = None,
    prompts: options.Prompts = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"Default: as replayed, or {NEW_TOKENS}."),
    ] = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="The chat template's thinking switch."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Default: as replayed, or 0 (greedy).")
    ] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", help="When sampling.")] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="When sampling; 0 is off.")] = None,
    min_p: Annotated[float | None, typer.Option(metavar="P", help="When sampling.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="When sampling.")] = None,
    engine: Annotated[
        str | None,
        typer.Option(metavar="ENGINE", help=f"One of {', '.join(SERVERS)}. Default: detected."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the first that the server lists.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar=KEY_VARIABLE, help="Sent as a bearer token."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long one request may take.")
    ] = DEFAULT_TIMEOUT,
    report: ReportOption = None,
    include_prompts: IncludePrompts = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure the acceptance of a running server, and look for the cause if it is low.

    Example: dflash-forge probe http://localhost:8000 --config drafter/
    """
    job = bind(probe, ctx.params)
    inputs = (smoke, prompts, against, config)
    job = with_markdown(
        job, "probe", report, force=force, inputs=inputs, include_prompts=include_prompts
    )
    run(job, _render, as_json)


def _render(out: Console, report: ProbeReport) -> None:
    engine = f"{report.identity.engine} {report.identity.version or '(version unknown)'}"
    print_command(out, f"{report.url} is {engine}.", "bold")
    if report.counts and report.samples:
        _print_prompts(out, report.samples)
    if report.counts:
        print_facts(out, _summary(report).items())
    if report.against:
        out.print()
        print_command(out, f"This run against {report.against.name}", "bold")
        print_facts(out, _comparison(report.against).items())
    print_findings(out, report.findings, gap=True)


def _print_prompts(out: Console, samples: Sequence[Sample]) -> None:
    rows = table("prompt", "length", "steps")
    for sample in samples[:_MOST_PROMPTS]:
        length, steps = sample.figures["acceptance_length"], sample.figures["steps"]
        rows.add_row(*map(styled, (sample.prompt.label, f"{length:.2f}" if length else "-", steps)))
    if len(samples) > _MOST_PROMPTS:
        rows.add_row(styled(f"{len(samples) - _MOST_PROMPTS} more; see --json", "dim"))
    out.print()
    out.print(rows)


def _summary(report: ProbeReport) -> dict[str, str | None]:
    figures, smoke, rate = report.figures, report.smoke, report.figures["acceptance_rate"]
    length = estimate(figures["acceptance_length"] or 1, figures["acceptance_interval"])
    timed = f"all traffic in {report.watched.seconds:.0f} s" if report.watched else "with prefill"
    return {
        "model": report.identity.model,
        "config checked": report.checked_config,
        "acceptance length": f"{length} over {figures['steps']} steps",
        "drafts accepted": None if rate is None else f"{rate:.1%} (logged as {report.logged_as})",
        "per position": " ".join(f"{share:.2f}" for share in figures["per_position"]),
        "tokens per second": f"{report.tokens_per_second:.1f}, {timed}",
        "verdict": report.verdict,
        "smoke": f"{smoke.acceptance_length:.2f}, {smoke.verdict}" if smoke else None,
        "diagnosis": report.diagnosis,
    }


def _comparison(other: Against) -> dict[str, str]:
    rows = {"acceptance length": "not compared", "speed ratio": "not compared"}
    if other.difference is not None:
        difference = estimate(other.difference, other.difference_interval, "+.2f")
        rows["acceptance length"] = f"{difference}: {other.outcome}"
    if other.speed_ratio is not None:
        ratio = estimate(other.speed_ratio, other.speed_interval)
        rows["speed ratio"] = f"{ratio}: {other.speed_outcome}"
    return rows

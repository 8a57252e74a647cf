"""dflash-forge probe"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from dflash_forge.cli import options
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import print_command, print_facts, print_findings, run, styled, table
from dflash_forge.cli.report_file import ReportOption, with_markdown
from dflash_forge.commands.probe.job import DEFAULT_TIMEOUT, probe
from dflash_forge.commands.probe.report import ProbeReport
from dflash_forge.commands.smoke.job import NEW_TOKENS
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
    prompts: options.Prompts = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"Default: as in --smoke, or {NEW_TOKENS}."),
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option(metavar="ENGINE", help=f"One of {', '.join(SERVERS)}. Default: detected."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the first that the server lists.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="DFLASH_FORGE_API_KEY", help="Sent as a bearer token."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long one request may take.")
    ] = DEFAULT_TIMEOUT,
    report: ReportOption = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure the acceptance of a running server, and compare it with smoke's.

    Example: dflash-forge probe http://localhost:8000 --smoke smoke.json
    """
    job = bind(probe, ctx.params)
    run(with_markdown(job, "probe", report, force=force, inputs=(smoke, prompts)), _render, as_json)


def _render(out: Console, report: ProbeReport) -> None:
    figures, identity = report.to_json(), report.identity
    engine = f"{identity.engine} {identity.version or '(version unknown)'}"
    print_command(out, f"{report.url} is {engine}.", "bold")
    if report.counts:
        prompts = table("prompt", "length", "steps")
        for each in figures["prompts"][:_MOST_PROMPTS]:
            prompts.add_row(*map(styled, (each["label"], _length(each), each["steps"])))
        if len(report.samples) > _MOST_PROMPTS:
            prompts.add_row(
                styled(f"{len(report.samples) - _MOST_PROMPTS} more; see --json", "dim")
            )
        out.print()
        out.print(prompts)
        print_facts(out, _summary(report, figures).items())
    print_findings(out, report.findings, gap=True)


def _summary(report: ProbeReport, figures: dict[str, Any]) -> dict[str, str | None]:
    interval, smoke = figures["acceptance_interval"], report.smoke
    spread = f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    return {
        "model": report.identity.model,
        "acceptance length": f"{_length(figures)}{spread} over {figures['steps']} steps",
        "per position": " ".join(f"{rate:.2f}" for rate in figures["per_position"]),
        "tokens per second": f"{report.tokens_per_second:.1f}, prefill included",
        "verdict": report.verdict,
        "smoke": f"{smoke.acceptance_length:.2f}, {smoke.verdict}" if smoke else None,
        "diagnosis": report.diagnosis,
    }


def _length(figures: dict[str, Any]) -> str:
    length = figures["acceptance_length"]
    return "none" if length is None else f"{length:.2f}"

"""dflash-forge export"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import print_as_typed, print_command, print_facts, print_findings, run
from dflash_forge.commands.export.job import export
from dflash_forge.commands.export.report import ExportReport
from dflash_forge.engines.registry import SERVING

if TYPE_CHECKING:
    from rich.console import Console


def command(
    ctx: typer.Context,
    drafter: options.Drafter,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")
    ],
    engine: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="ENGINE", help=f"One of {', '.join(SERVING)}; or NAME@VERSION."
        ),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            "--command",
            metavar="LINE",
            help="Your vLLM, SGLang or llama-server line, to be switched to this drafter.",
        ),
    ] = None,
    target: options.RecordedTarget = None,
    config: options.Config = None,
    tensor_parallel: Annotated[
        int,
        typer.Option(
            "--tensor-parallel", "--tp", metavar="N", help="GPUs to split over (vllm, sglang)."
        ),
    ] = 1,
    drafts: Annotated[
        int | None,
        typer.Option("--drafts", metavar="N", help="Drafts for each step. Default: a whole block."),
    ] = None,
    target_gguf: Annotated[
        str | None,
        typer.Option("--target-gguf", metavar="FILE", help="For llama.cpp's launch command."),
    ] = None,
    copy: Annotated[
        bool, typer.Option("--copy", help="Copy the weights, never clone them.")
    ] = False,
    card: Annotated[
        bool, typer.Option("--card", help="Add a model card for the hub, as README.md.")
    ] = False,
    figures: Annotated[
        list[str] | None,
        typer.Option(
            "--figures", metavar="FILE", help="A smoke or tune --json report to show in the card."
        ),
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a folder that an engine loads, and print the command that starts it.

    Example: dflash-forge export ./drafter --target Qwen/Qwen3.6-27B --for vllm --tp 2 -o ./served
    """
    run(bind(export, ctx.params), _render, as_json)


def _render(out: Console, report: ExportReport) -> None:
    print_command(out, f"Wrote {report.output} for {report.engine}.", "bold")
    needed = report.minimum_version
    facts = [*report.files.items(), ("needs", f"{report.engine} {needed.version} or later")]
    facts.append(("because", needed.reason))
    if SERVING[report.engine].shards:
        sizes = ", ".join(map(str, report.tensor_parallel_sizes))
        facts.append(("tensor parallel", f"{report.tensor_parallel} (possible: {sizes})"))
    print_facts(out, facts)
    print_findings(out, report.findings, gap=True)
    out.print()
    for line in report.command.split("\n"):
        print_as_typed(out, line)

"""dflash-forge trace"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options, running
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import print_command, print_findings, run
from dflash_forge.commands.trace.job import trace
from dflash_forge.commands.trace.report import TraceReport
from dflash_forge.core.resumable import in_bytes

if TYPE_CHECKING:
    from rich.console import Console

_MOST_LISTED = 12


def command(
    ctx: typer.Context,
    target: options.Target,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The trace to write.")
    ],
    prompts: options.Prompts = None,
    text: running.Text = None,
    server: running.Server = None,
    states: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Let vLLM compute the states, through this folder."),
    ] = None,
    layers: Annotated[
        str | None, typer.Option(metavar="1,16,31", help="Keep only these layers. Default: all.")
    ] = None,
    max_new_tokens: running.MaxNewTokens = None,
    temperature: running.Temperature = 0.0,
    top_p: running.TopP = 1.0,
    top_k: running.TopK = 0,
    seed: running.Seed = 0,
    thinking: running.Thinking = False,
    gpus: running.Gpus = None,
    device: running.Device = None,
    dtype: running.Dtype = None,
    max_memory: running.MaxMemory = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Record the target's hidden states once, for any number of measurements.

    Example: dflash-forge trace --target Qwen/Qwen3.6-27B --server localhost:8000 -o qwen.trace
    """
    run(bind(trace, ctx.params, log=True), _render, as_json)


def _render(out: Console, report: TraceReport) -> None:
    layers = [str(layer) for layer in report.layers if layer >= 0]
    kept = ", ".join(layers) if len(layers) <= _MOST_LISTED else f"{len(layers)} of them"
    print_command(out, f"Target:  {report.target}")
    print_command(out, f"Layers:  {kept}")
    if report.output:
        print_command(
            out,
            f"Text:    {report.conversations:,} conversations, {report.tokens:,} tokens, "
            f"{report.reply_tokens:,} of them in replies {running.REPLIES_FROM[report.source]}",
        )
        if report.device:
            print_command(out, f"Passes:  {report.target_passes:,} on {report.device}")
        print_command(out, f"Wrote:   {report.output} ({in_bytes(report.size)}), to replay")
    if report.findings:
        out.print()
        print_findings(out, report.findings)
    for line in report.commands:
        out.print()
        print_command(out, line)

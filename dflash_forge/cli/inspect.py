"""dflash-forge inspect"""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.checkpoint.names import fold_layers
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.checkpoint.variants import variant_named
from dflash_forge.cli import options
from dflash_forge.cli.output import print_findings, run, show_value, styled, table
from dflash_forge.cli.progress import shown_progress
from dflash_forge.jobs.inspect import InspectReport, inspect

if TYPE_CHECKING:
    from rich.console import Console

_MOST_METADATA = 40
_LONGEST_VALUE = 200


def command(
    checkpoint: Annotated[
        str,
        typer.Argument(
            metavar="CHECKPOINT",
            help="A safetensors or GGUF file, a shard index, a folder or a hub id.",
        ),
    ],
    tensors: Annotated[
        bool, typer.Option("--tensors", help="List the tensors, with repeated layers folded.")
    ] = False,
    scan: Annotated[
        bool, typer.Option("--scan", help="Read the values: NaN, infinity, zeros, untrained.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Say what a checkpoint is, and what its shapes cannot tell.

    Example: dflash-forge inspect drafter.safetensors --tensors
    """

    def job() -> InspectReport:
        if not scan:
            return inspect(checkpoint, tensors=tensors)
        with shown_progress() as progress:
            return inspect(checkpoint, tensors=tensors, scan=True, progress=progress)

    run(job, _render, as_json)


def _render(out: Console, report: InspectReport) -> None:
    title = f"{report.checkpoint} is {variant_named(report.variant).title}."
    out.print(styled(title, "bold"), soft_wrap=True)
    out.print()
    rows = table("", "")
    for label, value in _summary(report):
        rows.add_row(styled(label, "dim"), styled(value))
    out.print(rows)
    if report.tensors:
        out.print()
        _print_tensors(out, report.tensors)
    if report.scan:
        from dflash_forge.cli.scan import render_scan

        out.print()
        render_scan(out, report.scan)
    if report.findings:
        out.print()
        print_findings(out, report.findings)


def _summary(report: InspectReport) -> list[tuple[str, str]]:
    dtypes = ", ".join(f"{count} {dtype}" for dtype, count in report.dtypes.items())
    stored = " stored elements" if report.features.get("quantization") else ""
    rows = [
        ("variant", report.variant),
        ("format", f"{report.format}, {report.size_bytes:,} bytes"),
        ("tensors", f"{report.tensor_count} ({dtypes})"),
        ("parameters", f"{report.parameters:,}{stored}"),
    ]
    sizes = {**(asdict(report.geometry) if report.geometry else {}), **report.features}
    rows += [(name, show_value(value)) for name, value in sizes.items() if value]
    for key, value in list(report.metadata.items())[:_MOST_METADATA]:
        rows.append((f"metadata {key[:40]}", _shortened(show_value(value))))
    if len(report.metadata) > _MOST_METADATA:
        rows.append(("metadata", f"{len(report.metadata) - _MOST_METADATA} more keys; see --json"))
    if report.geometry:
        rows.append(("known targets that fit", ", ".join(report.fitting_targets) or "none"))
        if report.same_shape_as:
            rows.append(("same shape as", ", ".join(report.same_shape_as)))
        rows.append(("shapes cannot tell", ", ".join(report.cannot_tell)))
    return rows


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def _print_tensors(out: Console, tensors: dict[str, Tensor]) -> None:
    """Padded by hand: a Rich table takes seconds over thousands of rows."""
    folded = [(_shortened(name), count, tensor) for name, count, tensor in fold_layers(tensors)]
    width = min(max(len(name) for name, _, _ in folded), 52)
    out.print(styled(f"{'tensor':{width}}  count  dtype  shape", "bold"), soft_wrap=True)
    for name, count, tensor in folded:
        line = f"{name:{width}}  {count:5}  {tensor.dtype:5}  {list(tensor.shape)}"
        out.print(styled(line), soft_wrap=True)

"""dflash-forge inspect"""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.checkpoint.names import fold_layers
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.cli import options
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import (
    print_command,
    print_facts,
    print_findings,
    run,
    show_value,
    styled,
    table,
)
from dflash_forge.commands.inspect.job import inspect
from dflash_forge.commands.inspect.report import InspectReport, Scan, TargetDrafters, TensorScan
from dflash_forge.core.redaction import without_secrets
from dflash_forge.drafters.registry import variant_named

if TYPE_CHECKING:
    from rich.console import Console

_MOST_METADATA = _MOST_ROWS = 40
_LONGEST_VALUE = 200


def command(
    ctx: typer.Context,
    checkpoint: Annotated[
        str,
        typer.Argument(
            metavar="CHECKPOINT",
            help="A safetensors, GGUF or PyTorch file, a shard index, a folder or a hub id.",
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
    """Say what a checkpoint is and what its shapes cannot tell, or list a target's drafters.

    Example: dflash-forge inspect drafter.safetensors --tensors
    """
    run(bind(inspect, ctx.params), _render, as_json)


def _render(out: Console, report: InspectReport) -> None:
    title = f"{report.checkpoint} is {variant_named(report.variant).title}."
    print_command(out, title, "bold")
    print_findings(out, report.findings, gap=True)
    if report.tensor_count or not report.target:
        print_facts(out, _summary(report))
    if report.target:
        out.print()
        _print_drafters(out, report.target)
    if report.tensors:
        out.print()
        _print_tensors(out, report.tensors)
    if report.scan:
        out.print()
        print_scan(out, report.scan)
    if report.next_command:
        out.print()
        out.print("Next:")
        print_command(out, f"  {report.next_command}")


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
    for key, value in list(without_secrets(report.metadata).items())[:_MOST_METADATA]:
        rows.append((f"metadata {key[:40]}", _shortened(show_value(value))))
    if len(report.metadata) > _MOST_METADATA:
        rows.append(("metadata", f"{len(report.metadata) - _MOST_METADATA} more keys; see --json"))
    if report.geometry:
        rows.append(("known targets that fit", ", ".join(report.fitting_targets) or "none"))
        if report.same_shape_as:
            rows.append(("same shape as", ", ".join(report.same_shape_as)))
        rows.append(("shapes cannot tell", ", ".join(report.cannot_tell)))
    return rows


def _print_drafters(out: Console, target: TargetDrafters) -> None:
    rows = table("published drafter", "variant", "backbone", "engines")
    for each in target.drafters:
        count = each.backbone_parameters
        size = f"{count / 1e9:.2f}B, {2 * count / 1e9:.1f} GB" if count else "not on record"
        rows.add_row(*map(styled, (each.name, each.variant, size, ", ".join(each.engines))))
    rows.columns[0].no_wrap = True
    out.print(rows if target.drafters else "No published drafter is on record for this model.")
    answer = {True: "yes", False: "no", None: "cannot tell"}[target.has_mtp_head]
    out.print(styled(f"MTP head: {answer} ({target.mtp_evidence})."))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def _print_tensors(out: Console, tensors: dict[str, Tensor]) -> None:
    """Padded by hand: a Rich table takes seconds over thousands of rows."""
    folded = [(_shortened(name), count, tensor) for name, count, tensor in fold_layers(tensors)]
    width = min(max(len(name) for name, _, _ in folded), 52)
    print_command(out, f"{'tensor':{width}}  count  dtype  shape", "bold")
    for name, count, tensor in folded:
        line = f"{name:{width}}  {count:5}  {tensor.dtype:5}  {list(tensor.shape)}"
        print_command(out, line)


def print_scan(out: Console, scan: Scan) -> None:
    outcome = f"{len(scan.suspects)} stand out" if scan.suspects else "none stands out"
    out.print(styled(f"Scanned {scan.tensors} tensors ({scan.size:,} bytes): {outcome}.", "bold"))
    if scan.suspects:
        rows = table("tensor", "found")
        for suspect in scan.suspects[:_MOST_ROWS]:
            rows.add_row(styled(suspect.name), styled(_describe(suspect)))
        if len(scan.suspects) > _MOST_ROWS:
            rows.add_row(styled(f"{len(scan.suspects) - _MOST_ROWS} more; see --json", "dim"))
        out.print(rows)
    if scan.tap_norms:
        norms = ("not finite" if norm is None else f"{norm:.4g}" for norm in scan.tap_norms)
        out.print(styled(f"Norm of each tap's slice of fc: {', '.join(norms)}"))


def _describe(scan: TensorScan) -> str:
    parts = (
        scan.nan and f"{scan.nan:,} NaN",
        scan.inf and f"{scan.inf:,} infinite",
        scan.all_zero and "all zeros",
        scan.untrained and f"as initialised: {scan.untrained}",
    )
    return ", ".join(str(part) for part in parts if part)

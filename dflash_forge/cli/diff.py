"""dflash-forge diff"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from dflash_forge.cli import options
from dflash_forge.cli.jobs import bind
from dflash_forge.cli.output import print_findings, run, show_value, styled, table
from dflash_forge.commands.diff.difference import Difference, Impact
from dflash_forge.commands.diff.fields import NOT_RATED
from dflash_forge.commands.diff.job import diff
from dflash_forge.commands.diff.report import DiffReport

if TYPE_CHECKING:
    from rich.console import Console

_IMPACTS: dict[Impact, tuple[str, str]] = {
    "breaks": ("breaks loading", "bold red"),
    "acceptance": ("changes acceptance", "bold yellow"),
    "none": ("harmless", "green"),
}
_MOST_ROWS = 200
_LONGEST_VALUE = 200


def command(
    ctx: typer.Context,
    a: Annotated[
        str | None,
        typer.Argument(
            metavar="[A]",
            help="A config, a checkpoint, a folder, a reference name, a hub id or a target. "
            "Default: ./config.json.",
        ),
    ] = None,
    b: Annotated[
        str | None,
        typer.Argument(metavar="[B]", help="The same. Default: the reference nearest to A."),
    ] = None,
    values: Annotated[
        bool, typer.Option("--values", help="Read both checkpoints and say which tensors changed.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Compare two drafters, or a drafter and its target, by meaning.

    Exits with 1 when a difference matters.

    Example: dflash-forge diff config.json z-lab/Qwen3.6-27B-DFlash
    """
    run(bind(diff, ctx.params), _render, as_json)


def _render(out: Console, report: DiffReport) -> None:
    for label, name, kind in (("A", report.a, report.a_kind), ("B", report.b, report.b_kind)):
        out.print(styled(f"{label}  ", "dim") + styled(f"{name} ({kind})"), soft_wrap=True)
    if report.chosen_because:
        out.print(styled(f"B is the nearest reference: {report.chosen_because}."))
    print_findings(out, report.findings, gap=True)
    if report.must_match:
        met = [row for row in report.must_match if row.impact == "none"]
        _print_rows(out, "must match, and does", "green", met)
    for impact, (title, style) in _IMPACTS.items():
        if report.must_match:
            title = "free to differ" if impact == "none" else "must match, but does not"
        _print_rows(out, title, style, [d for d in report.differences if d.impact == impact])
    out.print()
    if report.not_compared:
        out.print(styled(f"Not compared: {', '.join(report.not_compared)}.", "yellow"))
    if report.values:
        changed, compared = len(report.values.changes), report.values.compared
        out.print(styled(f"Values differ in {changed} of {compared} tensors."))
    elif "checkpoint" in report.a_kind and "checkpoint" in report.b_kind:
        out.print(styled("Tensor values were not read; pass --values.", "dim"))
    out.print(styled(_summary(report), "bold"))


def _summary(report: DiffReport) -> str:
    rated = [row for row in report.differences if row.reason != NOT_RATED]
    counts = Counter(row.impact for row in rated)
    totals = [f"{title}: {counts[key]}" for key, (title, _) in _IMPACTS.items() if counts[key]]
    if unrated := len(report.differences) - len(rated):
        totals.append(f"not rated: {unrated}")
    if totals:
        return f"{', '.join(totals).capitalize()}."
    if report.must_match:
        return "All that must match does. That cannot show whether the taps and the mask are right."
    if "target_layer_ids" in report.not_compared:
        return "What was compared agrees, but the taps were not compared."
    has_weights = "checkpoint" in report.a_kind and "checkpoint" in report.b_kind
    is_whole = not report.not_compared and (report.values or not has_weights)
    return "No differences." if is_whole else "What was compared agrees."


def _print_rows(out: Console, title: str, style: str, differences: Sequence[Difference]) -> None:
    if not differences:
        return
    rows = table("field", "A", "B", "why")
    for entry in differences[:_MOST_ROWS]:
        sides = (styled(show_value(value)[:_LONGEST_VALUE], "bold") for value in (entry.a, entry.b))
        rows.add_row(styled(entry.field[:_LONGEST_VALUE]), *sides, styled(entry.reason))
    out.print()
    out.print(styled(title.capitalize(), style))
    out.print(rows)
    if len(differences) > _MOST_ROWS:
        out.print(styled(f"{len(differences) - _MOST_ROWS} more; see --json.", "dim"))

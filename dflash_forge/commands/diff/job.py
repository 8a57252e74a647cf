"""Comparing two drafters, or a drafter and its target, by meaning."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.diff.against_target import free_differences, must_match
from dflash_forge.commands.diff.difference import IMPACTS, Difference
from dflash_forge.commands.diff.fields import compare_fields, faults_of, not_compared
from dflash_forge.commands.diff.nearest import nearest_reference, why_another_drafter
from dflash_forge.commands.diff.report import DiffReport
from dflash_forge.commands.diff.sides import Side, open_side, reference_side
from dflash_forge.commands.diff.tensors import compare_tensors
from dflash_forge.commands.inputs import require_config, require_local
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress, silent


def diff(
    a: files.PathLike | None = None,
    b: files.PathLike | None = None,
    *,
    values: bool = False,
    progress: Progress = silent,
) -> DiffReport:
    """Compare configs, checkpoints, reference names or hub ids. Raises ForgeError on bad input.

    Without `b`, the nearest reference is taken; without `a`, ./config.json. `values` reads the
    tensors too.
    """
    first = open_side(require_config(".").origin if a is None else a)
    reason = unrelated = None
    if b is not None:
        second = open_side(b)
    elif first.drafter:
        reference, reason = nearest_reference(first.drafter, first.recorded_target)
        second, unrelated = reference_side(reference), why_another_drafter(first, reference)
    else:
        raise _no_drafter(f"{first.name} is a target, not a drafter.")
    report = DiffReport(
        first.name,
        second.name,
        first.kind,
        second.kind,
        differences=(),
        chosen_because=reason,
        findings=tuple(dict.fromkeys((*first.findings, *second.findings))),
    )
    report = _with_fields(report, first, second)
    if unrelated and first.drafter:
        report = _as_another_drafter(report, faults_of(first.drafter), unrelated)
    if first.checkpoint and second.checkpoint:
        rows = compare_tensors(first.checkpoint, second.checkpoint, _ignored(first, second))
        report = replace(report, differences=(*report.differences, *rows))
    if values:
        report = _with_values(report, first, second, progress)
    ranked = sorted(report.differences, key=lambda entry: IMPACTS.index(entry.impact))
    findings = (*report.findings, *_taps_advice(report, first, second))
    return replace(report, differences=tuple(ranked), findings=findings)


def _as_another_drafter(report: DiffReport, faults: set[str], why: str) -> DiffReport:
    """Beside a record of some other drafter, only the config's own faults count."""
    free = f"free: {why}, so B is another drafter"
    rows = (
        row if row.field in faults else replace(row, impact="none", reason=free)
        for row in report.differences
    )
    return replace(report, differences=tuple(rows))


def _taps_advice(report: DiffReport, a: Side, b: Side) -> list[Finding]:
    rows = (row for row in report.differences if row.field == "target_layer_ids")
    if b.kind != "reference" or all(row.impact == "none" for row in rows):
        return []
    if (inputs := a.examined()) is None:
        return []
    fix = inputs.how_to_tell("target_layer_ids")
    return [info("differs-from-published", f"The taps are not those of {b.name}.", fix)]


def _with_fields(report: DiffReport, a: Side, b: Side) -> DiffReport:
    if a.drafter and b.drafter:
        return replace(
            report,
            differences=tuple(compare_fields(a.drafter, b.drafter)),
            not_compared=tuple(not_compared(a.drafter, b.drafter)),
        )
    drafter, target = a.drafter or b.drafter, a.target or b.target
    if drafter is None or target is None or "hidden_size" not in drafter.values:
        raise _no_drafter(f"Neither {a.name} nor {b.name} is a DFlash drafter.")

    def in_order(rows: list[Difference]) -> tuple[Difference, ...]:
        return tuple(row if a.drafter else replace(row, a=row.b, b=row.a) for row in rows)

    required = must_match(drafter, target)
    broken = [row for row in required if row.impact != "none"]
    differences = in_order([*broken, *free_differences(drafter, target)])
    return replace(report, differences=differences, must_match=in_order(required))


def _with_values(report: DiffReport, a: Side, b: Side, progress: Progress) -> DiffReport:
    from dflash_forge.commands.diff.values import compare_values, rate_change

    first, second = _local_weights(a), _local_weights(b)
    comparison = compare_values(first, second, progress)
    rows = [
        rate_change(change, first.tensors[change.name], second.tensors[change.name], _ignored(a, b))
        for change in comparison.changes
    ]
    findings = report.findings
    if skipped := comparison.skipped:
        message = f"{len(skipped)} tensors, such as {skipped[0]}, are quantized differently."
        fix = "Dequantize both checkpoints to compare their values."
        findings += (warning("values-not-compared", message, fix),)
    differences = (*report.differences, *rows)
    return replace(report, differences=differences, values=comparison, findings=findings)


def _local_weights(side: Side) -> Checkpoint:
    if side.checkpoint is None:
        raise ForgeError(
            "needs-local-file",
            f"--values compares weights, and {side.name} is a {side.kind} without any.",
            "Name two checkpoints on this machine.",
        )
    require_local(side.checkpoint)
    return side.checkpoint


def _ignored(*sides: Side) -> set[str]:
    return {name for side in sides if side.anatomy for name in side.anatomy.ignored}


def _no_drafter(message: str) -> ForgeError:
    return ForgeError("config-not-dflash", message, "Name a drafter's config or weights.")

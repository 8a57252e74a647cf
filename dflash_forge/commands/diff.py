"""Comparing two drafters, or a drafter and its target, by meaning."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from dflash_forge.checkpoint.memory import Source, name_of
from dflash_forge.checkpoint.naming import spelled_out
from dflash_forge.checkpoint.open import is_weights_file
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.report import Report
from dflash_forge.config.fields import Impact
from dflash_forge.core import files, hub
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.drafter import (
    Drafter,
    find_config,
    open_drafter,
    require_config,
    require_local,
)
from dflash_forge.drafters.reference import Reference, find_reference
from dflash_forge.rules.case import Case
from dflash_forge.rules.differences import (
    Difference,
    Side,
    compare_fields,
    free_differences,
    is_requantized,
    must_match,
    not_compared,
)
from dflash_forge.rules.loadable import value_types
from dflash_forge.rules.nearest_record import nearest_record
from dflash_forge.rules.provenance import how_to_tell, recovered_config
from dflash_forge.rules.tensor_differences import (
    ValueComparison,
    compare_tensors,
    compare_values,
    rate_change,
)
from dflash_forge.targets.facts import bundled_target
from dflash_forge.targets.folder import is_gguf
from dflash_forge.targets.load import load_target

_TAPS = "target_layer_ids"


@dataclass(frozen=True)
class DiffReport(Report):
    a: str
    b: str
    a_kind: str
    b_kind: str
    differences: tuple[Difference, ...]
    must_match: tuple[Difference, ...] = ()  # against a target; `none` where a row is met
    not_compared: tuple[str, ...] = ()  # fields that matter, and that a side does not know
    chosen_because: str | None = None  # if B is the nearest reference
    values: ValueComparison | None = None  # with --values

    @property
    def ok(self) -> bool:
        return super().ok and all(entry.impact == "none" for entry in self.differences)


def diff(
    a: Source | None = None,
    b: Source | None = None,
    *,
    values: bool = False,
    progress: Progress = silent,
) -> DiffReport:
    """Compare configs, checkpoints, reference names or hub ids. Raises ForgeError on bad input.

    Without `b`, the nearest reference for the same target and variant is taken; without `a`,
    ./config.json. Either may be a dict or a module. `values` reads the tensors too.
    """
    first = _open_side(require_config(".").origin if a is None else a)
    whole, reason, why = _with_weights_beside(first.case), None, None
    if b is not None:
        second = _open_side(b)
    elif first.case.target:
        raise _no_drafter(f"{first.name} is a target, not a drafter.")
    else:
        reference, reason, why = nearest_record(first, whole)
        second = _reference_side(reference)
    findings = list(dict.fromkeys((*first.findings, *second.findings)))

    if first.case.target or second.case.target:
        (rows, required), skipped = _against_target(first, second), []
    else:
        rows, required = list(compare_fields(first, second)), []
        skipped = not_compared(first, second)
    if second.reference:
        if why:
            free = f"free: A {why}, so B is another drafter"
            faults = {*first.unloadable, *first.misspelt, *first.second_values}  # these still count
            rows = [
                row if row.field in faults else replace(row, impact="none", reason=free)
                for row in rows
            ]
        if whole.config and any(row.field == _TAPS and row.impact != "none" for row in rows):
            message = f"The taps are not those of {second.name}."
            findings.append(info("differs-from-published", message, how_to_tell(whole, _TAPS)))

    anatomies = filter(None, (first.case.anatomy, second.case.anatomy))
    ignored = {name for anatomy in anatomies for name in anatomy.ignored}
    if (ours := first.case.drafter.checkpoint) and (theirs := second.case.drafter.checkpoint):
        rows += compare_tensors(ours, theirs, ignored, requantized=is_requantized(first, second))
    comparison = None
    if values:
        ours, theirs = _local_weights(first), _local_weights(second)
        comparison = compare_values(ours, theirs, progress)
        rows += (rate_change(change, ours, theirs, ignored) for change in comparison.changes)
        if names := comparison.skipped:
            message = f"{len(names)} tensors, such as {names[0]}, are quantized differently."
            fix = "Dequantize both checkpoints to compare their values."
            findings.append(warning("values-not-compared", message, fix))
    return DiffReport(
        first.name,
        second.name,
        first.kind,
        second.kind,
        differences=tuple(sorted(rows, key=lambda row: get_args(Impact).index(row.impact))),
        must_match=tuple(required),
        not_compared=tuple(skipped),
        chosen_because=reason,
        values=comparison,
        findings=tuple(findings),
    )


def _open_side(source: Source) -> Side:
    """A path wins over a name; a recorded name wins over the hub, unless it has a revision."""
    name = name_of(source)
    if not isinstance(source, files.PATHS):
        return _drafter_side(name, open_drafter(source))
    if not files.occupied(files.as_path(source)):
        if reference := find_reference(name):
            return _reference_side(reference)
        if bundled_target(name):
            return _target_side(name)
    place = hub.locate(source := spelled_out(source))
    is_file = isinstance(place, Path) and place.is_file()
    if isinstance(place, Path) and is_file and is_weights_file(place):
        drafter = open_drafter(source, read_config=is_gguf(place))
    else:
        # The config comes first, so that a target's many shards are never opened.
        drafter = Drafter(name, config=find_config(source))
        if (config := Case(drafter).config) and not (config.is_dflash or config.stated.variant):
            return _target_side(name)
        if not is_file:  # a file that is named is compared alone
            drafter = open_drafter(source)
    return _drafter_side(name, drafter)


def _drafter_side(name: str, drafter: Drafter) -> Side:
    case, findings = Case(drafter), [*drafter.findings, *_weights_failure(drafter)]
    if config := case.config:
        config.require_usable()
        # A miswritten value has a clear meaning, so it is no difference.
        findings += [replace(each, severity="warning") for each in value_types.check(case, config)]
        findings += config.file.findings
        findings += recovered_config.check(replace(case, rerun=["diff", shell_path(config.origin)]))
    return Side(name, case, findings=tuple(findings))


def _with_weights_beside(case: Case) -> Case:
    """A config that was named alone is not compared with its weights, but they show whose it is."""
    path = case.config.path if case.config and not case.drafter.checkpoint else None
    return Case(open_drafter(path)) if path else case


def _weights_failure(drafter: Drafter) -> list[Finding]:
    """Comparing tensors is how one finds what is amiss with them, so that stops nothing."""
    failure = drafter.weights_error
    if failure and not (drafter.checkpoint or drafter.config):
        raise failure
    if failure is None or failure.finding.code == "checkpoint-not-found":
        return []
    code = failure.finding.code if drafter.checkpoint else "weights-not-checked"
    return [replace(failure.finding, code=code, severity="warning")]


def _reference_side(reference: Reference) -> Side:
    seen = "its whole config" if reference.whole else "part of its config"
    message = f"{reference.name} is the bundled record of {seen}."
    has_newer = reference.origin == "published" and "@" not in reference.name
    fix = "Add @main to a hub id to read the hub's current files." if has_newer else ""
    note = info("reference-bundled", message, fix)
    return Side(reference.name, reference=reference, findings=(note,))


def _target_side(name: str) -> Side:
    target = load_target(name)
    return Side(name, Case(target=target), findings=target.findings)


def _against_target(a: Side, b: Side) -> tuple[list[Difference], list[Difference]]:
    """The differences, and a row for each value that must match."""
    side, target = (b, a.case.target) if a.case.target else (a, b.case.target)
    if target is None or "hidden_size" not in side.values:
        raise _no_drafter(f"Neither {a.name} nor {b.name} is a DFlash drafter.")
    required, free = must_match(side, target), list(free_differences(side, target))
    if side is b:
        required, free = ([replace(r, a=r.b, b=r.a) for r in rows] for rows in (required, free))
    return [*(row for row in required if row.impact != "none"), *free], required


def _local_weights(side: Side) -> Checkpoint:
    if (checkpoint := side.case.drafter.checkpoint) is None:
        raise ForgeError(
            "needs-local-file",
            f"--values compares weights, and {side.name} is a {side.kind} without any.",
            "Name two checkpoints on this machine.",
        )
    require_local(checkpoint)
    return checkpoint


def _no_drafter(message: str) -> ForgeError:
    return ForgeError("config-not-dflash", message, "Name a drafter's config or weights.")

"""Comparing two drafters, or a drafter and its target, by meaning."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dflash_forge.checkpoint.open import is_weights_file
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.report import Report
from dflash_forge.core import files, hub
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.config_file import find_config, require_config
from dflash_forge.drafters.drafter import Drafter, open_drafter, require_local
from dflash_forge.drafters.reference import Reference, all_references, find_reference
from dflash_forge.drafters.registry import variant_named
from dflash_forge.rules.case import Case
from dflash_forge.rules.differences import (
    IMPACTS,
    Description,
    Difference,
    compare_fields,
    free_differences,
    must_match,
    not_compared,
)
from dflash_forge.rules.loadable import value_types
from dflash_forge.rules.provenance import recovered_config
from dflash_forge.rules.tensor_differences import (
    ValueComparison,
    compare_tensors,
    compare_values,
    rate_change,
)
from dflash_forge.targets.bundled import bundled_target
from dflash_forge.targets.load import load_target

# For the nearest reference. The hidden size, the vocabulary and the depth name the target.
_LIKENESS = {
    "variant": 1,
    "hidden_size": 4,
    **dict.fromkeys(("vocab_size", "num_target_layers"), 2),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
    **dict.fromkeys(("head_dim", "intermediate_size", "num_taps"), 1),
}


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


@dataclass(frozen=True)
class Side:
    name: str
    kind: str  # "config", "checkpoint", "config and checkpoint", "reference" or "target"
    case: Case  # also holds the weights that lie beside a config which was named alone
    drafter: Description | None = None
    checkpoint: Checkpoint | None = None  # to compare
    findings: tuple[Finding, ...] = ()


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
    first = _open_side(require_config(".").origin if a is None else a)
    reason = unrelated = None
    if b is not None:
        second = _open_side(b)
    elif first.drafter:
        reference, reason = _nearest_reference(first.drafter, first.case.next_steps.target)
        second = _reference_side(reference)
        unrelated = _why_another_drafter(first.case, Description.of_reference(reference))
    else:
        raise _no_drafter(f"{first.name} is a target, not a drafter.")
    findings = list(dict.fromkeys((*first.findings, *second.findings)))

    required: list[Difference] = []
    skipped = []
    if first.drafter and second.drafter:
        rows = list(compare_fields(first.drafter, second.drafter))
        skipped = not_compared(first.drafter, second.drafter)
    else:
        rows, required = _against_target(first, second)
    if unrelated and first.drafter:  # beside some other drafter, only the config's own faults count
        free, faults = f"free: {unrelated}, so B is another drafter", first.drafter.faults
        rows = [r if r.field in faults else replace(r, impact="none", reason=free) for r in rows]
    other_taps = any(row.field == "target_layer_ids" and row.impact != "none" for row in rows)

    anatomies = (side.case.anatomy for side in (first, second))
    ignored = {name for anatomy in anatomies if anatomy for name in anatomy.ignored}
    if first.checkpoint and second.checkpoint:
        rows += compare_tensors(first.checkpoint, second.checkpoint, ignored)
    comparison = None
    if values:
        ours, theirs = _local_weights(first), _local_weights(second)
        comparison = compare_values(ours, theirs, progress)
        for change in comparison.changes:
            rows.append(
                rate_change(change, ours.tensors[change.name], theirs.tensors[change.name], ignored)
            )
        if names := comparison.skipped:
            message = f"{len(names)} tensors, such as {names[0]}, are quantized differently."
            fix = "Dequantize both checkpoints to compare their values."
            findings.append(warning("values-not-compared", message, fix))
    if other_taps and second.kind == "reference" and first.case.config:
        fix = first.case.how_to_tell("target_layer_ids")
        findings.append(
            info("differs-from-published", f"The taps are not those of {second.name}.", fix)
        )
    return DiffReport(
        first.name,
        second.name,
        first.kind,
        second.kind,
        differences=tuple(sorted(rows, key=lambda row: IMPACTS.index(row.impact))),
        must_match=tuple(required),
        not_compared=tuple(skipped),
        chosen_because=reason,
        values=comparison,
        findings=tuple(findings),
    )


def _open_side(source: files.PathLike) -> Side:
    """A path wins over a name; a recorded name wins over the hub, unless it has a revision."""
    name = os.fspath(source)
    if not files.occupied(files.as_path(source)):
        if reference := find_reference(name):
            return _reference_side(reference)
        if bundled_target(name):
            return _target_side(name)
    place = hub.locate(source)
    is_file = isinstance(place, Path) and place.is_file()
    is_weights = isinstance(place, Path) and is_file and is_weights_file(place)
    drafter = open_drafter(source, read_config=not is_weights)
    if is_weights and drafter.checkpoint and drafter.checkpoint.format == "gguf":
        drafter = replace(drafter, config=find_config(source, drafter.checkpoint))
    whole = Case(drafter)
    if whole.config and not whole.config.is_dflash and whole.config.spec.variant is None:
        return _target_side(name)
    if is_file and drafter.config and drafter.config.path:  # a file that is named is compared alone
        drafter = Drafter(name, config=drafter.config)
    checkpoint, findings = drafter.checkpoint, [*drafter.findings, *_weights_failure(drafter)]
    if drafter.config is None:
        described = Description.of_weights(drafter.anatomy) if drafter.anatomy else Description({})
        return Side(name, "checkpoint", whole, described, checkpoint, tuple(findings))
    case = Case(drafter, rerun=["diff", shell_path(drafter.config.origin)])
    config = case.require_config()
    config.require_usable()
    # A miswritten value has a clear meaning, so it is no difference.
    findings += [replace(each, severity="warning") for each in value_types.check(case, config)]
    findings += [*drafter.config.findings, *recovered_config.check(case)]
    kind = "config and checkpoint" if checkpoint else "config"
    return Side(name, kind, whole, Description.of_config(case), checkpoint, tuple(findings))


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
    return Side(
        reference.name, "reference", Case(), Description.of_reference(reference), None, (note,)
    )


def _target_side(name: str) -> Side:
    target = load_target(name)
    return Side(name, "target", Case(target=target), findings=target.findings)


def _against_target(a: Side, b: Side) -> tuple[list[Difference], list[Difference]]:
    """The differences, and a row for each value that must match."""
    side, target = (a, b.case.target) if a.drafter else (b, a.case.target)
    if side.drafter is None or target is None or "hidden_size" not in side.drafter.values:
        raise _no_drafter(f"Neither {a.name} nor {b.name} is a DFlash drafter.")
    required = must_match(side.case, side.drafter, target)
    free = list(free_differences(side.drafter, target))
    if side is b:
        required, free = ([replace(r, a=r.b, b=r.a) for r in rows] for rows in (required, free))
    return [*(row for row in required if row.impact != "none"), *free], required


def _nearest_reference(drafter: Description, target: str | None) -> tuple[Reference, str]:
    """The reference, and why that one. `target` is the hub id that the config records."""
    ours, variant, ranked = drafter.values, drafter.values.get("variant"), []
    for reference in all_references():
        if reference.origin == "user-checkpoint" or variant not in (
            None,
            variant_named(reference.variant).family,
        ):
            continue
        theirs = Description.of_reference(reference)
        shared = [name for name in _LIKENESS if ours.get(name) and theirs.values.get(name)]
        agreeing = [name for name in shared if ours[name] == theirs.values[name]]
        differing = [name for name in shared if name not in agreeing]
        count = sum(row.impact != "none" for row in compare_fields(drafter, theirs))
        rank = (
            target is None or target.lower() != (reference.target or "").lower(),
            len(agreeing) < len(_LIKENESS) / 2,
            sum(_LIKENESS[name] for name in differing),
            count > 0,  # a replaced revision wins only where it fits without a difference
            reference.origin != "published" or reference.name.endswith("@old"),
            -len(agreeing),
            count,
        )
        ranked.append((rank, reference, agreeing, differing))
    if not ranked:
        raise ForgeError(
            "reference-not-found",
            f"This is {variant_named(variant).title}, and none of that kind is on record.",
            "Name a second config or checkpoint to compare it with.",
        )
    (rank, best, agreeing, differing), *others = sorted(ranked, key=lambda entry: entry[0])
    reasons = [] if rank[0] else [f"it is for the recorded target, {best.target}"]
    reasons.append(f"it has the same {', '.join(agreeing) or 'nothing'}")
    if differing:
        reasons.append(f"it differs in {', '.join(differing)}")
    elif twins := [
        other.name for _, other, same, unlike in others if same == agreeing and not unlike
    ]:
        reasons.append(f"so does {', '.join(twins)}")
    return best, "; ".join(reasons)


def _why_another_drafter(case: Case, reference: Description) -> str | None:
    """Why a drafter is known not to be the recorded one, so that it is free to differ."""
    config = case.config
    geometry = config.claimed_anatomy.geometry if config else case.geometry
    if geometry is None or case.geometry not in (None, geometry):
        return None  # the config does not even fit its own weights
    if config and config.note.home_trained:
        return "A is home-trained"
    sizes = asdict(geometry).items()
    others = {name for name, size in sizes if size and reference.values.get(name, size) != size}
    if case.geometry or (config and config.note.assumed):  # infer-config reads sizes from weights
        return "A's weights have another shape" if others else None
    if "num_taps" in others:
        return "A lists another number of taps (validate checks it against the weights)"
    return None


def _local_weights(side: Side) -> Checkpoint:
    if side.checkpoint is None:
        raise ForgeError(
            "needs-local-file",
            f"--values compares weights, and {side.name} is a {side.kind} without any.",
            "Name two checkpoints on this machine.",
        )
    require_local(side.checkpoint)
    return side.checkpoint


def _no_drafter(message: str) -> ForgeError:
    return ForgeError("config-not-dflash", message, "Name a drafter's config or weights.")

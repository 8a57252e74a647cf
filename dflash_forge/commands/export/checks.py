"""The config that an export will carry, and everything that speaks against exporting it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.checks.engine_view import view_of, with_named_engine
from dflash_forge.checks.inputs import examine
from dflash_forge.checks.rules import diagnose
from dflash_forge.commands.export.complete import complete
from dflash_forge.commands.inputs import ConfigFile
from dflash_forge.config.model import DrafterSpec
from dflash_forge.config.provenance import NOTE_KEY, Note, read_note
from dflash_forge.config.zlab import write_zlab
from dflash_forge.engines.registry import SERVING, Release
from dflash_forge.engines.serving import Serving
from dflash_forge.findings import Finding, ForgeError, warning
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.variants.registry import variant_named

# Rewriting settles these by picking one spelling, so only the original shows them.
_AMBIGUITIES = (
    "block-size-conflict",
    "config-conflict",
    "rope-theta-conflict",
    "sliding-window-off",
)


def require_exportable(checkpoint: Checkpoint, anatomy: Anatomy, serving: Serving) -> None:
    if anatomy.variant not in serving.variants:
        others = [name for name, other in SERVING.items() if anatomy.variant in other.variants]
        raise ForgeError(
            "variant-unsupported",
            f"{checkpoint.source} is {variant_named(anatomy.variant).title}, "
            f"which cannot be exported for {serving.name}.",
            f"Export it for {' or '.join(others)}." if others else "Name a DFlash drafter.",
        )
    for finding in anatomy.findings:
        if finding.code == "tensor-unknown" and not serving.skips_unknown_tensors:
            raise ForgeError(
                "engine-cannot-express",
                f"{finding.message} {serving.name} would fail to load them.",
                "Save the drafter without them, or export for another engine.",
            )
    lacks_t2d = anatomy.draft_vocab_size and "t2d" not in checkpoint.tensors
    if lacks_t2d and serving.layout == "speculators":
        message = f"speculators needs t2d beside d2t, and {checkpoint.source} lacks it."
        raise ForgeError("tensor-missing", message, "Export the checkpoint that has both.")


def checked_spec(
    config: ConfigFile, anatomy: Anatomy, target: TargetFacts
) -> tuple[DrafterSpec, list[Finding]]:
    """The complete spec. Raises if the weights or the target contradict it."""
    note = Note(target.name, read_note(config.raw, config.origin).assumed)
    spec, findings = complete(config.spec, anatomy, target, config.origin)
    spec = replace(spec, extras={**spec.extras, NOTE_KEY: note.to_json()})

    def faults(raw: dict[str, Any]) -> tuple[Finding, ...]:
        return diagnose(examine(raw, config.origin, anatomy=anatomy, target=target)).findings

    findings += faults(write_zlab(spec))
    refuse_errors(findings)
    findings += [
        replace(found, severity="warning", fix="Check the value in the exported config.")
        for found in faults(config.raw)
        if found.code in _AMBIGUITIES
    ]
    if note.assumed:
        message = f"These values are assumed, not measured: {', '.join(note.assumed)}."
        findings.append(warning("values-assumed", message, "Run `dflash-forge recover` first."))
    return spec, [*config.findings, *findings]


def engine_findings(
    release: Release, config: dict[str, Any], anatomy: Anatomy, target: TargetFacts
) -> list[Finding]:
    """Read the exported config as the engine will, and report all that does not arrive."""
    view = view_of(release, examine(config, "the exported config", anatomy=anatomy, target=target))
    fix = "Measure the effect with `dflash-forge probe --smoke`, or export for another engine."
    return [
        replace(found, fix=fix) if found.code == "engine-differs" else found
        for found in with_named_engine([], view)
    ]


def refuse_errors(findings: Sequence[Finding]) -> None:
    if errors := [found for found in findings if found.severity == "error"]:
        raise ForgeError(errors[0].code, " ".join(e.message for e in errors), errors[0].fix)

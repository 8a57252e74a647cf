"""`infer-config`: from bare weights and a target to a config.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import Sourced
from dflash_forge.core import files, jsontext
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Finding, info
from dflash_forge.core.typed_json import json_property
from dflash_forge.drafters.drafter import open_drafter
from dflash_forge.drafters.inference import infer_fields
from dflash_forge.drafters.new_config import (
    assumed_names,
    build_config,
    config_output,
    config_path,
    loading_advice,
)
from dflash_forge.drafters.overrides import parse_assignments
from dflash_forge.drafters.registry import require_supported, variant_named
from dflash_forge.targets.load import load_target


@dataclass(frozen=True)
class InferReport(Report):
    drafter: str
    variant: str
    target: str
    target_origin: str  # "local", "hub", "hub cache" or "bundled"
    references: tuple[str, ...]  # the published drafters that match
    config: dict[str, Any]
    fields: dict[str, Sourced]
    output: Path | None  # where the config was written, if it was

    @json_property
    def variant_title(self) -> str:
        return variant_named(self.variant).title

    @json_property
    def assumed(self) -> tuple[str, ...]:
        return assumed_names(self.fields)


def infer_config(
    drafter: files.PathLike,
    target: files.PathLike,
    *,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    use_references: bool = True,
    write: bool = False,
    output: files.PathLike | None = None,
    force: bool = False,
) -> InferReport:
    """Work out a drafter's config, with the source of every value.

    Nothing is written unless `output` names a place, or `write` asks for the usual one: beside
    the weights. `overrides` maps flat field names to values, or lists them as "KEY=VALUE".
    Raises ForgeError on bad input.
    """
    if not isinstance(overrides, Mapping):
        overrides = parse_assignments(
            [overrides] if isinstance(overrides, str) else overrides or ()
        )
    checkpoint, anatomy = open_drafter(drafter, read_config=False).require_weights()
    require_supported(anatomy, checkpoint.source)
    facts = load_target(target)
    path = config_path(output, checkpoint) if write or output is not None else None
    inference = infer_fields(
        anatomy,
        facts,
        checkpoint.source,
        overrides=overrides,
        references=None if use_references else (),
        replacing=path,
    )
    config = build_config(
        inference.stated, inference.fields, checkpoint, facts, home_trained=not use_references
    )
    findings = [*anatomy.findings, *facts.findings, *inference.findings]
    if path:
        destination = config_output(path, checkpoint, facts, force=force)
        destination.write_text(jsontext.dump_json(config))
        findings += destination.findings
    findings += _unmeasured_taps(inference.fields, NextSteps(checkpoint.source, facts.name, path))
    return InferReport(
        drafter=checkpoint.source,
        variant=anatomy.variant,
        target=facts.name,
        target_origin=facts.origin,
        references=tuple(reference.name for reference in inference.matches.exact),
        config=config,
        fields=inference.fields,
        output=path,
        findings=(*findings, *loading_advice(checkpoint, path)),
    )


def _unmeasured_taps(fields: Mapping[str, Sourced], steps: NextSteps) -> list[Finding]:
    taps = fields["target_layer_ids"]
    if taps.source in ("user", "trainer"):
        return []
    origin = "those of the published drafter" if taps.source == "reference" else "assumed"
    message = (
        f"The taps {list(taps.value)} are {origin}. If training used others, nothing fails and "
        "almost no draft is accepted."
    )
    return [
        info("values-assumed", message, f"Read them from the weights: `{steps.recover_taps()}`")
    ]

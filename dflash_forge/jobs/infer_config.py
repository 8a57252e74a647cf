"""From bare weights and a target to a config.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge import files, jsontext
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.variants import dissect, require_supported
from dflash_forge.infer.fields import infer_fields
from dflash_forge.jobs.new_config import (
    assumed_names,
    build_config,
    config_output,
    config_path,
    loading_advice,
)
from dflash_forge.jobs.report import Report
from dflash_forge.spec.provenance import Sourced
from dflash_forge.target.load import load_target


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

    @property
    def assumed(self) -> tuple[str, ...]:
        return assumed_names(self.fields)

    def to_json(self) -> dict[str, Any]:
        return {
            "drafter": self.drafter,
            "variant": self.variant,
            "target": self.target,
            "target_origin": self.target_origin,
            "references": list(self.references),
            "config": self.config,
            "fields": {name: field.to_json() for name, field in self.fields.items()},
            "assumed": list(self.assumed),
            "output": self.output and str(self.output),
            **super().to_json(),
        }


def infer_config(
    drafter: files.PathLike,
    target: files.PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    use_references: bool = True,
    write: bool = False,
    output: files.PathLike | None = None,
    force: bool = False,
) -> InferReport:
    """Work out a drafter's config, with the source of every value.

    Nothing is written unless `output` names a place, or `write` asks for the usual one: beside
    the weights. `overrides` maps flat field names to values. Raises ForgeError on bad input.
    """
    checkpoint = open_checkpoint(drafter)
    anatomy = dissect(checkpoint)
    require_supported(anatomy, checkpoint.source)
    facts = load_target(target)
    inference = infer_fields(
        anatomy,
        facts,
        checkpoint.source,
        overrides=overrides,
        references=None if use_references else (),
    )
    config = build_config(inference.spec, inference.fields, checkpoint, facts)
    path = config_path(output, checkpoint) if write or output is not None else None
    findings = [*anatomy.findings, *facts.findings, *inference.findings]
    if path:
        destination = config_output(path, checkpoint, facts, force=force)
        destination.write_text(jsontext.dump_json(config))
        findings += destination.findings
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

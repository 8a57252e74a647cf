"""From bare weights and a target to a config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.commands.infer_config.report import InferReport
from dflash_forge.commands.new_config import (
    build_config,
    config_output,
    config_path,
    loading_advice,
)
from dflash_forge.config.provenance import Sourced
from dflash_forge.core import files, jsontext
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Finding, info
from dflash_forge.drafters.infer.fields import infer_fields
from dflash_forge.drafters.registry import dissect, require_supported
from dflash_forge.targets.load import load_target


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
        inference.spec, inference.fields, checkpoint, facts, home_trained=not use_references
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
    return [info("taps-assumed", message, f"Read them from the weights: `{steps.recover_taps()}`")]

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
from dflash_forge.infer.fields import infer_fields
from dflash_forge.io import files, jsontext
from dflash_forge.targets.load import load_target
from dflash_forge.variants.registry import dissect, require_supported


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

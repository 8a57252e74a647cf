"""`infer-config`: from bare weights and a target to a config.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.memory import Source
from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import Sourced
from dflash_forge.core import files, jsontext
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.options import cannot_use
from dflash_forge.core.typed_json import json_property
from dflash_forge.drafters.drafter import drafter_in, find_config, open_drafter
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
from dflash_forge.targets.load import TargetLike, load_target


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
    drafter: Source,
    target: TargetLike | None = None,
    *,
    config: Source | None = None,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    by_smoke: bool = False,
    use_references: bool = True,
    write: bool = False,
    output: files.PathLike | None = None,
    force: bool = False,
) -> InferReport:
    """Work out a drafter's config, with the source of every value.

    `drafter` is a path, a hub id, a state dict or a module, and `config` a path or a dict.
    Nothing is written unless `output` names a place, or `write` asks for the usual one: beside
    the weights. `overrides` maps flat field names to values, or lists them as "KEY=VALUE".
    With `config`, its other values and its spelling are kept, and nothing is inferred. `by_smoke`
    records the overrides as values that smoke found better. Raises ForgeError on bad input.
    """
    if not isinstance(overrides, Mapping):
        overrides = parse_assignments(
            [overrides] if isinstance(overrides, str) else overrides or ()
        )
    _check_options(overrides, config, by_smoke=by_smoke, use_references=use_references)
    opened = open_drafter(drafter_in(drafter), config=config, read_config=False)
    checkpoint, anatomy = opened.require_weights()
    require_supported(anatomy, checkpoint.source)
    if (target := opened.target_name if target is None else target) is None:
        fix = "Pass --target with the hub id or folder of the model that the drafter serves."
        raise ForgeError("target-not-given", "No target was given.", fix)
    facts = load_target(target)
    path = config_path(output, checkpoint) if write or output is not None else None
    references: tuple[str, ...] = ()
    if opened.config or by_smoke:
        from dflash_forge.rules.case import Case  # inference alone needs no rule
        from dflash_forge.rules.mending import mended

        raw, fields, remarks = mended(Case(opened, facts), overrides, by_smoke=by_smoke)
    else:
        if checkpoint.opening and (own := find_config(drafter)):  # a module runs under its own
            anatomy = replace(anatomy, settings={own.origin: own.raw})
        inference = infer_fields(
            anatomy,
            facts,
            checkpoint.source,
            overrides=overrides,
            references=None if use_references else (),
            replacing=path,
        )
        fields, references = inference.fields, tuple(r.name for r in inference.matches.exact)
        raw = build_config(
            inference.stated, fields, checkpoint, facts, home_trained=not use_references
        )
        steps = NextSteps(checkpoint.source, facts.name, path)
        remarks = [*inference.findings, *_unmeasured_taps(fields, steps)]
    findings = [*anatomy.findings, *facts.findings, *remarks]
    if path:
        destination = config_output(path, checkpoint, facts, force=force)
        destination.write_text(jsontext.dump_json(raw))
        findings += destination.findings
    return InferReport(
        drafter=checkpoint.source,
        variant=anatomy.variant,
        target=facts.name,
        target_origin=facts.origin,
        references=references,
        config=raw,
        fields=fields,
        output=path,
        findings=(*findings, *loading_advice(checkpoint, path)),
    )


def _check_options(
    overrides: Mapping[str, Any], config: object, *, by_smoke: bool, use_references: bool
) -> None:
    if by_smoke and not overrides:
        what, fix = "--by-smoke without --set", "Paste the whole command that smoke printed."
    elif (by_smoke or config is not None) and not use_references:
        what = "--no-references with --config or --by-smoke"
        fix = "`dflash-forge validate --no-references --fix` records weights as home-trained."
    else:
        return
    raise cannot_use(what, fix)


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

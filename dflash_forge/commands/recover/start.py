"""What recover believes before it measures: the user's config, or else what can be inferred."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import ConfigFile
from dflash_forge.commands.runnable import runnable
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.provenance import Sourced, note_if_readable
from dflash_forge.config.resolve import resolve
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.infer.fields import FROM_REFERENCE, Inference, infer_fields
from dflash_forge.drafters.loader import mask_file_token
from dflash_forge.drafters.registry import TABLE, dissect, require_supported
from dflash_forge.search.candidate import SEARCHED, Candidate
from dflash_forge.search.outcome import Start
from dflash_forge.targets.facts import TargetFacts

_CARRIED = [name for name in (*FROM_REFERENCE, *TABLE.fixed_by("saving")) if name != "dtype"]
_SCALE = "input_embedding_scale"
_UNRUNNABLE = ("shape-mismatch", "config-key-missing", "config-value-invalid")


@dataclass(frozen=True)
class StartingPoint:
    start: Start
    fields: dict[str, Sourced]
    origin: str  # of the config that the search starts from, or "inferred"
    findings: tuple[Finding, ...]


def starting_point(
    checkpoint: Checkpoint, file: ConfigFile | None, target: TargetFacts
) -> StartingPoint:
    anatomy = dissect(checkpoint)
    require_supported(anatomy, checkpoint.source)
    home_trained = bool(file and note_if_readable(file.raw).home_trained)
    inference = _infer(checkpoint, target, () if home_trained else None)
    fields, findings = dict(inference.fields), [*anatomy.findings]
    findings += [each for each in inference.findings if each.code == "quantization-config-needed"]
    given = file and _runnable(checkpoint, file, target, findings)
    inferred = resolve(inference.spec)
    spec = inferred
    if given:
        carried = _carried(given)
        spec = inferred.replace(extras=given.extras, **carried)
        for name, value in carried.items():
            if value is not None or name in fields:
                fields[name] = Sourced(value, "assumed" if name in SEARCHED else "user", "as given")
    if (token := mask_file_token(checkpoint)) is not None:
        fields["mask_token_id"] = Sourced(token, "shape", "stated in mask_embedding.pt")
        spec = spec.replace(mask_token_id=token)

    if _is_gemma(target) and spec.origins[_SCALE] == "off":
        # Engines differ where the key is absent, so whichever scale wins is written down.
        fields[_SCALE] = Sourced(1.0, "assumed", "as most trainers and engines have it")
        spec = spec.replace(input_embedding_scale=1.0)

    first = Candidate(spec)
    usual = Candidate(inferred).but(mask_token_id=spec.mask_token_id)
    other_taps = inference.fields["target_layer_ids"].alternatives
    others = (first.taking(SEARCHED, usual), *(first.but(target_layer_ids=t) for t in other_taps))
    mask = inference.fields["mask_token_id"]
    masks = (mask.value, *mask.alternatives, target.pad_token_id, *target.eos_token_ids, 0)
    in_range = tuple(row for row in masks if row is not None and 0 <= row < target.vocab_size)
    origin = file.origin if file and given else "inferred"
    return StartingPoint(
        Start(first, bool(given), others, in_range), fields, origin, tuple(findings)
    )


def _is_gemma(target: TargetFacts) -> bool:
    names = (target.model_type or "", *target.architectures)
    return any(name.lower().startswith("gemma") for name in names)


def _infer(checkpoint: Checkpoint, target: TargetFacts, references: tuple[()] | None) -> Inference:
    infer = partial(
        infer_fields, dissect(checkpoint), target, checkpoint.source, references=references
    )
    try:
        return infer()
    except ForgeError as failure:
        if failure.finding.code != "mask-undetermined":
            raise
    # The search tries every row, so any will do to begin with.
    inference = infer(overrides={"mask_token_id": 0})
    mask = Sourced(0, "assumed", "the first row; this target has no conventional mask token")
    return replace(inference, fields={**inference.fields, "mask_token_id": mask})


def _runnable(
    checkpoint: Checkpoint, file: ConfigFile, target: TargetFacts, findings: list[Finding]
) -> ResolvedConfig | None:
    """A config too broken to run is what recover is for, so it is reported and set aside."""
    try:
        given = runnable(checkpoint, file, target)
    except ForgeError as failure:
        if failure.finding.code not in _UNRUNNABLE:
            raise
        message = f"{failure.finding.message} The search starts from inferred values instead."
        fix = "`dflash-forge diff` compares it with the recovered config."
        findings.append(warning("given-config-unrunnable", message, fix))
        return None
    findings += file.findings
    findings += [each for each in given.findings if each.code == "config-fallback"]
    return given.spec


def _carried(given: ResolvedConfig) -> dict[str, Any]:
    """The user's values for all that neither the shapes nor the target fix."""
    stated = given.as_stated()
    values = {name: stated[name] for name in _CARRIED}
    values["sliding_window"] = given.sliding_window if given.slides else None
    unset = [name for name in ("hidden_act", "quantization_config") if values[name] is None]
    return {name: value for name, value in values.items() if name not in unset}

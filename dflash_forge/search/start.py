"""What is believed before a search: the user's config, or else what can be inferred."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dflash_forge.config.model import ResolvedConfig, resolve
from dflash_forge.config.provenance import Source, Sourced, note_if_readable
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.config_file import defaults_used
from dflash_forge.drafters.inference import Inference, infer_fields
from dflash_forge.drafters.loader import mask_file_token
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import TABLE, require_supported
from dflash_forge.rules.case import Case
from dflash_forge.search.rivals import MASK, SEARCHED, TAPS, taking

_SCALE = "input_embedding_scale"
_UNRUNNABLE = ("shape-mismatch", "config-key-missing", "config-value-invalid")


@dataclass(frozen=True)
class Start:
    reading: Reading
    origin: str | None  # of the user's config; None if the reading is inferred
    fields: dict[str, Sourced]
    others: tuple[Reading, ...]  # the conventions, worth one try each
    masks: tuple[int, ...]  # the most usual first
    findings: tuple[Finding, ...]


def starting_point(case: Case) -> Start:
    """From the case's config, if it has one that can run."""
    drafter, target = case.drafter, case.require_target()
    (checkpoint, anatomy), file = drafter.require_weights(), drafter.config
    require_supported(anatomy, checkpoint.source)
    inference = _infer(case, home_trained=bool(file and note_if_readable(file.raw).home_trained))
    findings = [each for each in inference.findings if each.code == "quantization-config-needed"]
    fields, origin = dict(inference.fields), None
    config = inferred = resolve(inference.spec)
    try:
        if file:
            given, origin = case.reading().config, file.origin
            findings += [*file.findings, *defaults_used(given, origin)]
            carried = _carried(given)
            config = inferred.replace(extras=given.extras, **carried)
            for name, value in carried.items():
                if value is not None or name in fields:
                    source: Source = "assumed" if name in SEARCHED else "user"
                    fields[name] = Sourced(value, source, "as given")
    except ForgeError as failure:
        # A config too broken to run is what recover is for, so it is reported and set aside.
        if failure.finding.code not in _UNRUNNABLE:
            raise
        message = f"{failure.finding.message} The search starts from inferred values instead."
        fix = "`dflash-forge diff` compares it with the recovered config."
        findings.append(warning("given-config-unrunnable", message, fix))

    if (token := mask_file_token(checkpoint)) is not None:
        fields[MASK] = Sourced(token, "shape", "stated in mask_embedding.pt")
        config = config.replace(mask_token_id=token)
    names = (target.model_type or "", *target.architectures)
    if any(name.lower().startswith("gemma") for name in names) and config.origins[_SCALE] == "off":
        # Engines differ where the key is absent, so whichever scale wins is written down.
        fields[_SCALE] = Sourced(1.0, "assumed", "as most trainers and engines have it")
        config = config.replace(input_embedding_scale=1.0)

    reading, mask = Reading(checkpoint, config), inference.fields[MASK]
    usual = taking(reading, set(SEARCHED) - {MASK}, Reading(checkpoint, inferred))
    others = [
        reading.changed(target_layer_ids=each) for each in inference.fields[TAPS].alternatives
    ]
    tokens = [mask.value, *mask.alternatives, target.pad_token_id, *target.eos_token_ids, 0]
    masks = [row for row in tokens if row is not None and 0 <= row < target.vocab_size]
    return Start(reading, origin, fields, (usual, *others), (config[MASK], *masks), (*findings,))


def _infer(case: Case, *, home_trained: bool) -> Inference:
    checkpoint, anatomy = case.drafter.require_weights()
    infer = partial(infer_fields, anatomy, case.require_target(), checkpoint.source)
    references = () if home_trained else None
    try:
        return infer(references=references)
    except ForgeError as failure:
        if failure.finding.code != "mask-undetermined":
            raise
    # The search tries every row, so any will do to begin with.
    inference = infer(references=references, overrides={MASK: 0})
    mask = Sourced(0, "assumed", "the first row; this target has no conventional mask token")
    return replace(inference, fields={**inference.fields, MASK: mask})


def _carried(given: ResolvedConfig) -> dict[str, Any]:
    """The user's values for all that neither the shapes nor the target fix."""
    stated, names = given.as_stated(), (*TABLE.fixed_by("training"), *TABLE.fixed_by("saving"))
    values = {name: stated[name] for name in names if name != "dtype"}
    values["sliding_window"] = given.sliding_window if given.slides else None
    unset = [name for name in ("hidden_act", "quantization_config") if values[name] is None]
    return {name: value for name, value in values.items() if name not in unset}

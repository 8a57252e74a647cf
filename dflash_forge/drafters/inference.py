"""Every field of a config, each with its source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.model import SLIDING, StatedConfig
from dflash_forge.config.provenance import Source, Sourced
from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.drafters.conventions import USUAL_WINDOW, conventional_mask, conventions
from dflash_forge.drafters.overrides import apply_overrides, recorded_fields
from dflash_forge.drafters.reference import Matches, Reference, matching
from dflash_forge.drafters.registry import FIELDS, TABLE, require_supported
from dflash_forge.targets.bundled import fitting_targets
from dflash_forge.targets.facts import TargetFacts, lacks_only_padding
from dflash_forge.targets.tokens import mask_objection

# What a published drafter's config can tell that its shapes and its target cannot.
FROM_REFERENCE = TABLE.fixed_by("training")

# A lookalike's target may use other positions, so these follow the user's target instead.
_FOLLOW_TARGET = ("rope_theta", "rms_norm_eps", "max_position_embeddings")


@dataclass(frozen=True)
class Inference:
    variant: str
    fields: dict[str, Sourced]
    matches: Matches
    findings: tuple[Finding, ...]

    @property
    def spec(self) -> StatedConfig:
        values = {name: field.value for name, field in self.fields.items()}
        return TABLE.stated(self.variant, **values)


def infer_fields(
    anatomy: Anatomy,
    target: TargetFacts,
    source: str = "The drafter",
    *,
    overrides: Mapping[str, Any] | None = None,
    references: Sequence[Reference] | None = None,
    replacing: files.PathLike | None = None,
) -> Inference:
    """`references` defaults to all the published drafters; pass () for conventions alone.

    `replacing` is the config that the commands in the advice are to write over.
    """
    geometry = require_fit(anatomy, target, source, may_be_padded=True)
    matches = matching(anatomy, target, references)
    recorded, findings = recorded_fields(anatomy, geometry, target)
    if recorded:  # then these are not the published weights
        matches = Matches(family=matches.family)
    steps = NextSteps(anatomy.source, target.name)
    fields = {
        **_from_target(target),
        **_from_shapes(anatomy),
        **conventions(anatomy, geometry, target),
        "sliding_window": USUAL_WINDOW,
    }
    if mask := conventional_mask(target, matches.family):
        fields["mask_token_id"] = mask
    _adopt_references(fields, matches, target)
    fields |= recorded
    findings += apply_overrides(fields, overrides or {}, anatomy, target)
    _settle_window(fields)
    if "mask_token_id" not in fields:
        raise ForgeError(
            "mask-undetermined",
            f"Every token of {target.name} is pad, bos, eos or ordinary text, "
            "so there is no conventional mask token.",
            f"Give the id N from training: `{steps.infer_config('--set', 'mask_token_id=N')}`",
        )
    findings += _caveats(fields, matches, anatomy, target, replace(steps, config=replacing))
    ordered = {name: fields[name] for name in FIELDS if name in fields}
    return Inference(anatomy.variant, ordered, matches, tuple(findings))


def _from_target(target: TargetFacts) -> dict[str, Sourced]:
    return {
        "vocab_size": Sourced(target.vocab_size, "target", "its vocabulary"),
        "num_target_layers": Sourced(target.num_hidden_layers, "target", "its depth"),
    }


def _from_shapes(anatomy: Anatomy) -> dict[str, Sourced]:
    seen = anatomy.config_values | {"has_own_lm_head": anatomy.has_lm_head or None}
    return {
        name: Sourced(value, "shape", FIELDS[name].seen_in)
        for name, value in seen.items()
        if value is not None and FIELDS[name].seen_in
    }


def _adopt_references(fields: dict[str, Sourced], matches: Matches, target: TargetFacts) -> None:
    for name in FROM_REFERENCE:
        exact = [reference for reference in matches.exact if name in reference.values]
        similar = [reference for reference in matches.lookalike if name in reference.values]
        if name in _FOLLOW_TARGET and getattr(target, name):
            similar = []
        if name == "mask_token_id":
            similar = [r for r in similar if mask_objection(target, r.values[name]) is None]
        if not (knowing := exact or similar):
            continue
        value, before = knowing[0].values[name], fields.get(name)
        if value is None and (before is None or name == "sliding_window"):
            continue
        agreed = all(reference.values[name] == value for reference in exact)
        source: Source = "reference" if exact and agreed else "assumed"
        others = [reference.values[name] for reference in knowing]
        if before and source == "assumed":
            others += [before.value, *before.alternatives]
        elif before:
            others.append(before.value)
        lenders = _names([r for r in knowing if r.values[name] == value])
        reason = "as published" if source == "reference" else f"borrowed from {lenders}"
        distinct = [x for i, x in enumerate(others) if x != value and x not in others[:i]]
        fields[name] = Sourced(value, source, reason, tuple(distinct))


def _settle_window(fields: dict[str, Sourced]) -> None:
    layer_types, window = fields["layer_types"], fields["sliding_window"]
    slides = SLIDING in (layer_types.value or ())
    if slides != (window.value is not None) and window.source == "user":
        raise ForgeError(
            "override-invalid",
            f"--set sliding_window does not fit layer_types, where {'a' if slides else 'no'} "
            "layer slides.",
            "Set both, for example --set layer_types=sliding,sliding,full.",
        )
    if not slides and window.source != "user":
        fields["sliding_window"] = replace(
            layer_types, value=None, reason="no layer slides", alternatives=()
        )


def _caveats(
    fields: dict[str, Sourced],
    matches: Matches,
    anatomy: Anatomy,
    target: TargetFacts,
    steps: NextSteps,
) -> list[Finding]:
    findings = []
    if matches.exact:
        findings.append(
            info(
                "reference-matched",
                f"Variant, geometry and target match {_names(matches.exact)}. "
                "A home-trained drafter of the same shape would match too.",
                f"If you trained these weights: `{steps.infer_config('--no-references')}`",
            )
        )
    elif matches.lookalike:
        findings.append(
            info(
                "reference-lookalike",
                f"Variant and geometry match {_names(matches.lookalike)}, but not as a published "
                "drafter of this very target, so what is borrowed counts as assumed.",
                "If the target is a copy of a published model, pass that model's hub id.",
            )
        )
    if target.tokens is None and fields["mask_token_id"].source == "assumed":
        findings.append(
            warning(
                "mask-unchecked",
                f"No tokenizer of {target.name} is at hand, so mask_token_id "
                f"{fields['mask_token_id'].value} was not checked for collisions with real tokens.",
                "Name a target folder that holds tokenizer.json, or give the id N from training: "
                f"`{steps.infer_config('--set', 'mask_token_id=N')}`",
            )
        )
    if anatomy.quantization and "quantization_config" not in fields:
        findings.append(
            warning(
                "quantization-config-needed",
                f"The weights are quantized ({anatomy.quantization}), and shapes do not tell "
                "the quantization_config that engines need to load them.",
                "Give the one that the quantizer wrote: "
                f"`{steps.infer_config('--set', 'quantization_config={...}')}`",
            )
        )
    return findings


def _names(references: Sequence[Reference]) -> str:
    return " and ".join(reference.name for reference in references)


def require_fit(
    anatomy: Anatomy, target: TargetFacts, source: str, *, may_be_padded: bool = False
) -> Geometry:
    """The geometry of a DFlash 1 or 2 drafter that fits the target; anything else is refused.

    With `may_be_padded`, the drafter's token tables may lack the target's padding rows.
    """
    require_supported(anatomy, source)
    geometry = anatomy.geometry
    assert geometry
    rows = anatomy.vocab_size or target.vocab_size
    if geometry.hidden_size != target.hidden_size:
        cause = f"hidden size {geometry.hidden_size}, but {target.name} has {target.hidden_size}"
    elif rows != target.vocab_size and not (may_be_padded and lacks_only_padding(rows, target)):
        cause = f"a vocabulary of {anatomy.vocab_size}, but {target.name} has {target.vocab_size}"
    elif (anatomy.draft_vocab_size or 0) > target.vocab_size:
        cause = f"{anatomy.draft_vocab_size} output rows, but {target.name} has {target.vocab_size}"
    elif geometry.num_taps > target.num_hidden_layers:
        cause = f"{geometry.num_taps} taps, but {target.name} has {target.num_hidden_layers} layers"
    else:
        return geometry
    fitting = fitting_targets(geometry.hidden_size, anatomy.vocab_size)
    known = f"; known targets that fit: {', '.join(fitting)}" if fitting else "; no known one fits"
    raise ForgeError(
        "target-mismatch",
        f"{source} has {cause}.",
        f"Pass the model that this drafter was trained for as --target{known}.",
    )

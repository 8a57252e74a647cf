"""Every field of a config, each with its source: shapes, the target, a record or a convention."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.model import SLIDING, StatedConfig, Taps, even_taps, spread
from dflash_forge.config.provenance import Source, Sourced
from dflash_forge.config.rope import scaling_fault
from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.drafters.overrides import apply_overrides, recorded_fields, window_refusal
from dflash_forge.drafters.reference import Matches, Reference, matching
from dflash_forge.drafters.registry import FIELDS, TABLE, require_supported, variant_named
from dflash_forge.drafters.variant import assumed
from dflash_forge.targets.facts import TargetFacts, TokenFacts, fitting_targets, lacks_only_padding
from dflash_forge.targets.tokens import MASK_NAME, RESERVED_NAME, mask_objection

_USUAL_WINDOW = assumed(2048, "the most common published window", 4096, 1024, 512)
_MOST_MASK_ALTERNATIVES = 3
# A lookalike's target may use other positions, so these follow the user's target instead.
_FOLLOW_TARGET = ("rope_theta", "rms_norm_eps", "max_position_embeddings")


@dataclass(frozen=True)
class Inference:
    variant: str
    fields: dict[str, Sourced]
    matches: Matches
    findings: tuple[Finding, ...]

    @property
    def stated(self) -> StatedConfig:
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
        "vocab_size": Sourced(target.vocab_size, "target", "its vocabulary"),
        "num_target_layers": Sourced(target.num_hidden_layers, "target", "its depth"),
        **_from_shapes(anatomy),
        **_conventions(anatomy, geometry, target),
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


def _from_shapes(anatomy: Anatomy) -> dict[str, Sourced]:
    seen = anatomy.config_values | {"has_own_lm_head": anatomy.has_lm_head or None}
    return {
        name: Sourced(value, "shape", FIELDS[name].seen_in)
        for name, value in seen.items()
        if value is not None and FIELDS[name].seen_in
    }


def _adopt_references(fields: dict[str, Sourced], matches: Matches, target: TargetFacts) -> None:
    for name in TABLE.fixed_by("training"):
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
        if before:
            others += [before.value, *(before.alternatives if source == "assumed" else ())]
        lenders = _names([r for r in knowing if r.values[name] == value])
        reason = "as published" if source == "reference" else f"borrowed from {lenders}"
        distinct = [x for i, x in enumerate(others) if x != value and x not in others[:i]]
        fields[name] = Sourced(value, source, reason, tuple(distinct))


def _settle_window(fields: dict[str, Sourced]) -> None:
    layer_types, window = fields["layer_types"], fields["sliding_window"]
    slides = SLIDING in (layer_types.value or ())
    if slides != (window.value is not None) and window.source == "user":
        raise window_refusal(slides=slides)
    if not slides and window.source != "user":
        fields["sliding_window"] = Sourced(None, layer_types.source, "no layer slides")


def _caveats(
    fields: dict[str, Sourced],
    matches: Matches,
    anatomy: Anatomy,
    target: TargetFacts,
    steps: NextSteps,
) -> Iterator[Finding]:
    mask = fields["mask_token_id"]
    if matches.exact:
        yield info(
            "reference-matched",
            f"Variant, geometry and target match {_names(matches.exact)}. "
            "A home-trained drafter of the same shape would match too.",
            f"If you trained these weights: `{steps.infer_config('--no-references')}`",
        )
    elif matches.lookalike:
        yield info(
            "reference-lookalike",
            f"Variant and geometry match {_names(matches.lookalike)}, but not as a published "
            "drafter of this very target, so what is borrowed counts as assumed.",
            "If the target is a copy of a published model, pass that model's hub id.",
        )
    if target.tokens is None and mask.source == "assumed":
        yield warning(
            "mask-unchecked",
            f"No tokenizer of {target.name} is at hand, so mask_token_id {mask.value} was not "
            "checked for collisions with real tokens.",
            "Name a target folder that holds tokenizer.json, or give the id N from training: "
            f"`{steps.infer_config('--set', 'mask_token_id=N')}`",
        )
    if anatomy.quantization and "quantization_config" not in fields:
        yield warning(
            "quantization-config-needed",
            f"The weights are quantized ({anatomy.quantization}), and shapes do not tell "
            "the quantization_config that engines need to load them.",
            "Give the one that the quantizer wrote: "
            f"`{steps.infer_config('--set', 'quantization_config={...}')}`",
        )


def _names(references: Sequence[Reference]) -> str:
    return " and ".join(reference.name for reference in references)


def _conventions(anatomy: Anatomy, geometry: Geometry, target: TargetFacts) -> dict[str, Sourced]:
    """What trainers usually choose where neither shapes nor the target decide, but for the mask."""
    own = variant_named(anatomy.variant).conventions
    found = {
        "target_layer_ids": conventional_taps(target.num_hidden_layers, geometry.num_taps),
        **(own(geometry.num_hidden_layers) if own else {}),
        "rope_theta": _like_target(target.rope_theta, 1_000_000, 10_000),
        "rope_scaling": _rope_scaling(target),
        "rms_norm_eps": _like_target(target.rms_norm_eps, 1e-6),
        "max_position_embeddings": _like_target(target.max_position_embeddings, 40960),
        "hidden_act": assumed("silu", "as in every published drafter"),
        "sliding_window": _USUAL_WINDOW,
    }
    for name in ("final_logit_softcapping", "output_multiplier"):
        if getattr(target, name):
            found[name] = assumed(getattr(target, name), "usually the target's", None)
    if anatomy.quantization_config:
        reason = "implied by the FP8 scales; not tried in an engine"
        found["quantization_config"] = assumed(anatomy.quantization_config, reason)
    return found


def _like_target(value: float | None, default: float, *others: float) -> Sourced:
    """`default` is what a trainer gets by starting from the Qwen3-8B drafter's config."""
    if value:
        return assumed(value, "usually the target's", default, *others)
    return assumed(default, "the target gives none; this is the Qwen3-8B drafter's", *others)


def _rope_scaling(target: TargetFacts) -> Sourced:
    scaling = target.rope_scaling
    if scaling is None:
        return assumed(None, "the target has none")
    if scaling_fault(scaling):
        return assumed(None, "the target's is not one that a drafter's layers can take")
    if scaling["rope_type"] == "yarn":
        return assumed(scaling, "drafters usually copy their target's YaRN", None)
    return assumed(None, f"published drafters do not copy {scaling['rope_type']} scaling", scaling)


def are_usable_taps(taps: Taps, depth: int) -> bool:
    return list(taps) == sorted(set(taps)) and taps[0] >= 0 and taps[-1] < depth


def conventional_taps(depth: int, count: int) -> Sourced:
    """`count` must not exceed `depth`."""
    rule = even_taps(depth, count)
    reason = f"z-lab's rule: {count} evenly spaced of {depth} layers"
    if not are_usable_taps(rule, depth):
        rule = spread(0, depth - 1, count)
        reason = f"spread over all {depth} layers; z-lab's rule has no room for {count}"
    others = (
        even_taps(depth, count, first=5),  # three published DFlash 2 drafters
        even_taps(depth, count + 1)[:-1],  # a trainer that drops the last of one more
    )
    usable = (taps for taps in dict.fromkeys(others) if are_usable_taps(taps, depth))
    return assumed(rule, reason, *usable)


def conventional_mask(target: TargetFacts, family: Sequence[Reference]) -> Sourced | None:
    """None if every row of the embedding is in use."""
    reasons: dict[int, str] = {}
    for token, reason in _mask_candidates(target, family):
        if mask_objection(target, token) is None:
            reasons.setdefault(token, reason)
    if not reasons:
        return None
    best, *others = reasons
    return assumed(best, reasons[best], *others[:_MOST_MASK_ALTERNATIVES])


def _mask_candidates(target: TargetFacts, family: Sequence[Reference]) -> Iterator[tuple[int, str]]:
    """Most likely first."""
    tokens = target.tokens
    if tokens:
        for token, name in tokens.added.items():
            if MASK_NAME.fullmatch(name):
                yield token, f"the tokenizer's {name}"
        if "mask" in tokens.roles:
            yield tokens.roles["mask"], "the tokenizer's mask token"
        yield tokens.length, "the first id past the tokenizer"
    for reference in family:
        if (mask := reference.values.get("mask_token_id")) is not None:
            yield mask, f"as in {reference.name}, of the same family"
    if tokens is None:
        rows = range(target.vocab_size - 1, -1, -1)
        last = next((row for row in rows if mask_objection(target, row) is None), -1)
        yield last, "the last embedding row that is not pad, bos or eos"
    elif tokens.length >= target.vocab_size:
        yield from _unused_tokens(tokens)


def _unused_tokens(tokens: TokenFacts) -> Iterator[tuple[int, str]]:
    for token, name in tokens.added.items():
        if RESERVED_NAME.search(name):
            yield token, f"no spare rows; {name} is reserved"
    unknown = tokens.roles.get("unk")
    for token, name in reversed(tokens.added.items()):
        if token != unknown:
            yield token, f"no spare rows; {name} is a special token that chats do not use"
    if unknown is not None:
        yield unknown, "no spare rows or unused tokens; this is the unknown-word token"

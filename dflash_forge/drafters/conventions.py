"""What trainers usually choose for the fields that neither shapes nor the target fix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.model import Taps, even_taps, spread
from dflash_forge.config.provenance import Sourced
from dflash_forge.config.rope import scaling_fault
from dflash_forge.drafters.reference import Reference
from dflash_forge.drafters.registry import variant_named
from dflash_forge.drafters.variant import assumed
from dflash_forge.targets.facts import TargetFacts, TokenFacts
from dflash_forge.targets.tokens import MASK_NAME, RESERVED_NAME, mask_objection

USUAL_WINDOW = Sourced(2048, "assumed", "the most common published window", (4096, 1024, 512))


def conventions(anatomy: Anatomy, geometry: Geometry, target: TargetFacts) -> dict[str, Sourced]:
    """Every such field but the mask token."""
    own = variant_named(anatomy.variant).conventions
    found = {
        "target_layer_ids": conventional_taps(target.num_hidden_layers, geometry.num_taps),
        **(own(geometry.num_hidden_layers) if own else {}),
        "rope_theta": _from_target(target.rope_theta, 1_000_000, 10_000),
        "rope_scaling": _rope_scaling(target),
        "rms_norm_eps": _from_target(target.rms_norm_eps, 1e-6),
        "max_position_embeddings": _from_target(target.max_position_embeddings, 40960),
        "hidden_act": assumed("silu", "as in every published drafter"),
    }
    for name in ("final_logit_softcapping", "output_multiplier"):
        if getattr(target, name):
            found[name] = assumed(getattr(target, name), "usually the target's", None)
    if anatomy.quantization_config:
        reason = "implied by the FP8 scales; not tried in an engine"
        found["quantization_config"] = assumed(anatomy.quantization_config, reason)
    return found


def _from_target(value: float | None, default: float, *others: float) -> Sourced:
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


def usable(taps: Taps, depth: int) -> bool:
    return list(taps) == sorted(set(taps)) and taps[0] >= 0 and taps[-1] < depth


def conventional_taps(depth: int, count: int) -> Sourced:
    """`count` must not exceed `depth`."""
    rule = even_taps(depth, count)
    reason = f"z-lab's rule: {count} evenly spaced of {depth} layers"
    if not usable(rule, depth):
        rule = spread(0, depth - 1, count)
        reason = f"spread over all {depth} layers; z-lab's rule has no room for {count}"
    others = (
        even_taps(depth, count, first=5),  # three published DFlash 2 drafters
        even_taps(depth, count + 1)[:-1],  # a trainer that drops the last of one more
    )
    alternatives = dict.fromkeys(taps for taps in others if usable(taps, depth) and taps != rule)
    return Sourced(rule, "assumed", reason, tuple(alternatives))


_MOST_ALTERNATIVES = 3


def conventional_mask(target: TargetFacts, family: Sequence[Reference]) -> Sourced | None:
    """None if every row of the embedding is in use."""
    reasons: dict[int, str] = {}
    for token, reason in _candidates(target, family):
        if mask_objection(target, token) is None:
            reasons.setdefault(token, reason)
    if not reasons:
        return None
    best, *others = reasons
    return Sourced(best, "assumed", reasons[best], tuple(others[:_MOST_ALTERNATIVES]))


def _candidates(target: TargetFacts, family: Sequence[Reference]) -> Iterator[tuple[int, str]]:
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

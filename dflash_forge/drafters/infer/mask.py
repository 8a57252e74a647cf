"""The conventional choice of a mask token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.references.records import Reference
from dflash_forge.targets.facts import TargetFacts, TokenFacts
from dflash_forge.targets.tokens import MASK_NAME, RESERVED_NAME, mask_objection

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

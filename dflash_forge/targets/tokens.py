"""Which token ids can serve as a drafter's mask."""

from __future__ import annotations

import re

from dflash_forge.targets.facts import TargetFacts

RESERVED_NAME = re.compile(r"reserved|unused|place.?holder|^\W*(extra|special)_\d+\W*$", re.I)
MASK_NAME = re.compile(r"\W+mask\W+", re.I)

# Tokens that frame a chat. Tokenizer files do not always say so, but their names do.
_CHAT_NAME = re.compile(
    r"\W+(im_(start|end)|endoftext|(begin|end)_of_(text|turn)|start_of_turn|eo[tm]_id|s|bos|eos|pad"
    r"|(start|end)_header_id|think|tool_(call|response)|user|assistant|system)\W+",
    re.I,
)


def mask_objection(target: TargetFacts, token_id: int) -> str | None:
    """Why this id cannot be the mask, to follow "mask_token_id N ..."; None if nothing is known."""
    if not 0 <= token_id < target.vocab_size:
        return f"is outside the target's embedding of {target.vocab_size} rows"
    if roles := token_roles(target, token_id):
        return f"is the target's {' and '.join(roles)} token"
    tokens = target.tokens
    if tokens is None or token_id >= tokens.length or token_id == tokens.roles.get("mask"):
        return None
    name = tokens.added.get(token_id)
    if name is None:
        return None if token_id == tokens.roles.get("unk") else "is an ordinary token of text"
    if token_id in tokens.in_template or _CHAT_NAME.fullmatch(name):
        return f"is {name}, which occurs in ordinary chats"
    if token_id in tokens.plain and not (RESERVED_NAME.search(name) or MASK_NAME.fullmatch(name)):
        return f"is {name}, an ordinary token of text"
    return None


def token_roles(target: TargetFacts, token_id: int) -> list[str]:
    """Which of pad, bos and eos this id is, by the target's config or its tokenizer."""
    by_tokenizer = target.tokens.roles if target.tokens else {}
    by_config = {
        "pad": (target.pad_token_id,),
        "bos": (target.bos_token_id,),
        "eos": target.eos_token_ids,
    }
    return [role for role, ids in by_config.items() if token_id in (*ids, by_tokenizer.get(role))]

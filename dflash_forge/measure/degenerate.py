"""Replies that are empty or a loop. Any drafter predicts a loop, so its acceptance says nothing."""

from __future__ import annotations

from collections.abc import Sequence

from dflash_forge.measure.texts import Text

FEWEST_TURNS = 4
FEWEST_TOKENS = 12  # in a loop that is not the whole reply
SHORT_REPLY = 8  # tokens; below that, "1111" may well be the answer


def has_degenerate_reply(text: Text) -> bool:
    body = text.reply[:-1]  # the last token may be the one that stops it
    if not body:
        return len(text.tokens) < text.limit and bool(text.reply)
    return len(text.reply) >= SHORT_REPLY and _ends_in_a_loop(body, FEWEST_TOKENS)


def is_degenerate(reply: str, tokens: int) -> bool:
    """Of a server's reply, reasoning included, and the tokens that it counted for it."""
    reply = reply.strip()
    if tokens < SHORT_REPLY and any(map(str.isalnum, reply)):
        return False
    return not reply or _ends_in_a_loop(reply, FEWEST_TOKENS * len(reply) // max(tokens, 1))


def _ends_in_a_loop(items: Sequence[object], fewest: int) -> bool:
    """Whether half or more is one piece over and over. Lists and code vary, and so do not count."""
    size = len(items)
    least = max(-(-size // 2), min(fewest, size))
    for period in range(1, size // FEWEST_TURNS + 1):
        start = size - max(least, FEWEST_TURNS * period)
        if all(items[at] == items[at + period] for at in range(start, size - period)):
            return True
    return False

"""Rows at the end of a target's embedding that stand for no token."""

from __future__ import annotations

from dflash_forge.targets.facts import TargetFacts

# Models round their tables up to a multiple of 64 to 1,024 rows.
_MOST_PADDING = 1024


def lacks_only_padding(vocab_size: int, target: TargetFacts) -> bool:
    """Whether a smaller vocabulary has every token of the target. Judged by size if need be."""
    if target.tokens:
        return target.tokens.length <= vocab_size < target.vocab_size
    return is_padded_size(target.vocab_size, vocab_size)


def is_padded_size(rows: int, unpadded: int) -> bool:
    return 0 < rows - unpadded <= min(_MOST_PADDING, rows // 100)

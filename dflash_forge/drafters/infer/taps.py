"""The rules by which trainers have chosen the target layers that a drafter reads."""

from __future__ import annotations

from dflash_forge.config.provenance import Sourced
from dflash_forge.config.taps import Taps, even_taps, spread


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

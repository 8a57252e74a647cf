"""The formula that engines and trainers use when a config names no taps."""

from __future__ import annotations

Taps = tuple[int, ...]


def even_taps(depth: int, count: int, first: int = 1) -> Taps:
    """z-lab's rule: evenly from layer 1 to depth - 3. Ties round to even, as Python's do."""
    if count == 1:
        return (depth // 2,)
    return spread(first, depth - 3, count)


def spread(first: int, last: int, count: int) -> Taps:
    return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))

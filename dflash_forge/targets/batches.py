"""Texts cut into the batches of a streamed pass. What long texts begin with is run only once."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MOST_PADDING = 48  # positions of one text; beyond that, another batch costs less


class Batch(NamedTuple):
    """Short texts, each in a row. Or one row: a piece that is the same in all its long texts."""

    texts: list[int]
    rows: list[list[int]]
    start: int = 0
    follows: int | None = None  # the number of the batch whose cache it goes on from


def batches_of(texts: Sequence[list[int]], positions: int, width: int) -> list[Batch]:
    """Of at most `positions` each, and at most `width` in a row."""
    longest_first = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    long = [index for index in longest_first if 2 * len(texts[index]) > width]
    batches: list[Batch] = []
    waiting = list(_pieces(texts, long, 0, width, None))
    while waiting:  # depth first and short branches first, so that few caches are held
        batches.append(piece := waiting.pop())
        end = piece.start + len(piece.rows[0])
        waiting += _pieces(texts, piece.texts, end, width, len(batches) - 1)
    pieces = len(batches)
    for index in longest_first[len(long) :]:
        rows = batches[-1].rows if len(batches) > pieces else []
        is_close = rows and len(rows[0]) - len(texts[index]) <= MOST_PADDING
        if not (is_close and (len(rows) + 1) * len(rows[0]) <= positions):
            batches.append(Batch([], []))
        batches[-1].texts.append(index)
        batches[-1].rows.append(texts[index])
    return batches


def shared_length(*texts: list[int]) -> int:
    first, last = min(texts), max(texts)  # all others lie between these
    return bisect_left(range(len(first)), True, key=lambda at: first[: at + 1] != last[: at + 1])


def _pieces(
    texts: Sequence[list[int]], indices: list[int], start: int, width: int, follows: int | None
) -> Iterator[Batch]:
    """One for each way in which these texts go on from `start`."""
    branches = defaultdict(list)
    for index in indices:
        if len(texts[index]) > start:
            branches[texts[index][start]].append(index)
    for branch in branches.values():
        rows = [texts[index][start : start + width] for index in branch]
        yield Batch(branch, [rows[0][: shared_length(*rows)]], start, follows)

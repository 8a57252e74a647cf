"""Which tensors of two checkpoints hold other values, and by how much. Streamed."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from dflash_forge.checkpoint.linears import FLOAT_DTYPES
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.checkpoint.values import can_decode, iter_bytes, iter_values
from dflash_forge.commands.diff.difference import Change, Difference, ValueComparison
from dflash_forge.core.progress import Progress, silent

# BF16 keeps 8 significant bits, so a cast moves a value by at most this share of itself.
_CAST_ERROR = 2**-8


def compare_values(a: Checkpoint, b: Checkpoint, progress: Progress = silent) -> ValueComparison:
    """Covers the tensors that have one name and shape on both sides."""
    pairs = {
        name: (tensor, b.tensors[name])
        for name, tensor in a.tensors.items()
        if name in b.tensors and tensor.shape == b.tensors[name].shape
    }
    total, done = sum(first.nbytes for first, _ in pairs.values()), 0
    changes, skipped = [], []
    for name, (first, second) in pairs.items():
        if not _same_bytes(first, second):
            if not _comparable(name, a, b):
                skipped.append(name)
            elif change := _measure(name, first, second):
                changes.append(change)
        done += first.nbytes
        progress("Comparing", done, total)
    return ValueComparison(len(pairs) - len(skipped), tuple(changes), tuple(skipped))


def rate_change(change: Change, a: Tensor, b: Tensor, ignored: Collection[str]) -> Difference:
    size = f"{change.changed:,} of {change.elements:,} values differ"
    if change.relative is not None:
        size += f", by {change.relative:.3g} of the norm and at most {change.largest:.3g}"
    if change.non_finite:
        size += f"; {change.non_finite:,} are NaN or infinite on one side"
    cast = (
        a.dtype != b.dtype
        and {a.dtype, b.dtype} <= FLOAT_DTYPES.keys()
        and not change.non_finite
        and (change.relative or 0) <= _CAST_ERROR
    )
    first, second = (f"norm {norm:.6g}" for norm in (change.norm_a, change.norm_b))
    if cast or change.name in ignored:
        why = "rounding to another float type" if cast else "used in training only"
        return Difference(change.name, first, second, "none", f"{size}: {why}")
    return Difference(change.name, first, second, "acceptance", size)


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    pieces = zip(iter_bytes(a), iter_bytes(b), strict=True)
    return a.dtype == b.dtype and all(np.array_equal(first, second) for first, second in pieces)


def _comparable(name: str, a: Checkpoint, b: Checkpoint) -> bool:
    """Scales are separate tensors, so stored values compare only within one scheme."""
    first, second = a.tensors[name], b.tensors[name]
    scales = (f"{name}_scale", f"{name}_scale_inv")
    scaled = any(scale in side.tensors for scale in scales for side in (a, b))
    decodable = can_decode(first.dtype) and can_decode(second.dtype)
    return decodable and (first.dtype == second.dtype or not scaled)


def _measure(name: str, a: Tensor, b: Tensor) -> Change | None:
    changed = non_finite = 0
    largest, squares = 0.0, np.zeros(3)
    for first, second in zip(iter_values(a), iter_values(b), strict=True):
        finite = np.isfinite(first) & np.isfinite(second)
        unequal = first != second
        if not finite.all():
            unequal &= ~(np.isnan(first) & np.isnan(second))
            non_finite += int(np.count_nonzero(unequal & ~finite))
            first, second = first[finite], second[finite]
        changed += int(np.count_nonzero(unequal))
        wide_a, wide_b = first.astype(np.float64), second.astype(np.float64)
        gap = wide_a - wide_b
        squares += [np.einsum("i,i", part, part) for part in (wide_a, wide_b, gap)]
        largest = max(largest, float(np.abs(gap).max(initial=0)))
    if not changed:
        return None
    norm_a, norm_b, distance = map(math.sqrt, squares)
    relative = distance / max(norm_a, norm_b) if distance else None
    return Change(name, a.elements, changed, non_finite, largest, relative, norm_a, norm_b)

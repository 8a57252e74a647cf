"""How the tensors of two checkpoints differ, in their shapes and in their values."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from dflash_forge.checkpoint.anatomy import FLOAT_DTYPES
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.config.fields import Impact
from dflash_forge.core.progress import Progress
from dflash_forge.rules.differences import QUANTIZED, Difference

_OF_A_PROJECTION = re.compile(r"(^fc|_proj)\.(?!bias)")
_LAYER_NUMBER = re.compile(r"(?<=^layers\.)\d+")
_OPTIONAL_TENSORS = ("embed_tokens.weight", "lm_head.weight")
# BF16 keeps 8 significant bits, so a cast moves a value by at most this share of itself.
_CAST_ERROR = 2**-8


@dataclass(frozen=True)
class Change:
    """How one tensor's values differ. The sizes cover positions that are finite on both sides."""

    name: str
    elements: int
    changed: int
    non_finite: int  # changed positions with NaN or infinity on either side
    largest: float
    relative: float | None  # norm of the difference over the larger norm; None if it is zero
    norm_a: float
    norm_b: float


@dataclass(frozen=True)
class ValueComparison:
    compared: int
    changes: tuple[Change, ...]
    skipped: tuple[str, ...]  # stored in ways that cannot be set side by side


def compare_tensors(
    a: Checkpoint, b: Checkpoint, ignored: Collection[str], *, requantized: bool
) -> Iterator[Difference]:
    """Layers that differ in the same way share one row. `ignored` are training-only tensors."""
    groups: dict[Difference, list[str]] = defaultdict(list)
    for name in sorted(a.tensors.keys() | b.tensors.keys()):
        first, second = a.tensors.get(name), b.tensors.get(name)
        if _layout(first) != _layout(second):
            impact, reason = _rate_tensor(name, first, second, ignored)
            if requantized and impact == "breaks" and _OF_A_PROJECTION.search(name):
                impact, reason = "acceptance", QUANTIZED  # a scale, or packed values
            pattern = _LAYER_NUMBER.sub("*", name)
            groups[Difference(pattern, _layout(first), _layout(second), impact, reason)] += [name]
    for row, names in groups.items():
        if len(names) == 1:
            yield replace(row, field=names[0])
        else:
            yield replace(row, reason=f"{row.reason} ({len(names)} layers)")


def _layout(tensor: Tensor | None) -> str | None:
    return f"{tensor.dtype} {list(tensor.shape)}" if tensor else None


def _rate_tensor(
    name: str, a: Tensor | None, b: Tensor | None, ignored: Collection[str]
) -> tuple[Impact, str]:
    if name in ignored:
        return "none", "used in training only"
    if a is None or b is None:
        if name in _OPTIONAL_TENSORS:
            return "acceptance", "without it the target's is used, which may hold other values"
        return "breaks", f"only {'A' if a else 'B'} has this tensor"
    if a.shape != b.shape:
        return "breaks", "no config fits both shapes"
    if a.dtype in FLOAT_DTYPES and b.dtype in FLOAT_DTYPES:
        return "none", "another float type, which is cast on loading"
    return "acceptance", QUANTIZED


def compare_values(a: Checkpoint, b: Checkpoint, progress: Progress) -> ValueComparison:
    """Covers the tensors that have one name and shape on both sides. They are streamed."""
    import numpy as np

    from dflash_forge.checkpoint.values import iter_bytes

    pairs = {
        name: (tensor, b.tensors[name])
        for name, tensor in a.tensors.items()
        if name in b.tensors and tensor.shape == b.tensors[name].shape
    }
    total, done = sum(first.nbytes for first, _ in pairs.values()), 0
    changes, skipped = [], []
    for name, (first, second) in pairs.items():
        pieces = zip(iter_bytes(first), iter_bytes(second), strict=True)
        if first.dtype != second.dtype or not all(np.array_equal(*pair) for pair in pieces):
            if not _comparable(name, a, b):
                skipped.append(name)
            elif change := _measure(name, first, second):
                changes.append(change)
        done += first.nbytes
        progress("Comparing", done, total)
    return ValueComparison(len(pairs) - len(skipped), tuple(changes), tuple(skipped))


def rate_change(
    change: Change, a: Checkpoint, b: Checkpoint, ignored: Collection[str]
) -> Difference:
    size = f"{change.changed:,} of {change.elements:,} values differ"
    if change.relative is not None:
        size += f", by {change.relative:.3g} of the norm and at most {change.largest:.3g}"
    if change.non_finite:
        size += f"; {change.non_finite:,} are NaN or infinite on one side"
    dtypes = {side.tensors[change.name].dtype for side in (a, b)}
    is_rounded = not change.non_finite and (change.relative or 0) <= _CAST_ERROR
    cast = len(dtypes & FLOAT_DTYPES.keys()) == 2 and is_rounded
    first, second = (f"norm {norm:.6g}" for norm in (change.norm_a, change.norm_b))
    if cast or change.name in ignored:
        why = "rounding to another float type" if cast else "used in training only"
        return Difference(change.name, first, second, "none", f"{size}: {why}")
    return Difference(change.name, first, second, "acceptance", size)


def _comparable(name: str, a: Checkpoint, b: Checkpoint) -> bool:
    """Scales are separate tensors, so stored values compare only within one scheme."""
    from dflash_forge.checkpoint.values import can_decode

    first, second = a.tensors[name], b.tensors[name]
    scales = (f"{name}_scale", f"{name}_scale_inv")
    scaled = any(scale in side.tensors for scale in scales for side in (a, b))
    decodable = can_decode(first.dtype) and can_decode(second.dtype)
    return decodable and (first.dtype == second.dtype or not scaled)


def _measure(name: str, a: Tensor, b: Tensor) -> Change | None:
    import numpy as np

    from dflash_forge.checkpoint.values import iter_values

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

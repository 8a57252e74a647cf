"""Differences between the tensor tables of two checkpoints."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from dflash_forge.checkpoint.linears import FLOAT_DTYPES
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.commands.diff.difference import Difference, Impact

_LAYER_NUMBER = re.compile(r"(?<=^layers\.)\d+")
_OPTIONAL = ("embed_tokens.weight", "lm_head.weight")


def compare_tensors(a: Checkpoint, b: Checkpoint, ignored: Collection[str]) -> list[Difference]:
    """Layers that differ in the same way share one row. `ignored` are training-only tensors."""
    groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name in sorted(a.tensors.keys() | b.tensors.keys()):
        first, second = a.tensors.get(name), b.tensors.get(name)
        if _layout(first) != _layout(second):
            rating = _rate(name, first, second, ignored)
            row = (_LAYER_NUMBER.sub("*", name), _layout(first), _layout(second), *rating)
            groups[row].append(name)
    return [
        Difference(
            names[0] if len(names) == 1 else pattern,
            first,
            second,
            impact,
            reason if len(names) == 1 else f"{reason} ({len(names)} layers)",
        )
        for (pattern, first, second, impact, reason), names in groups.items()
    ]


def _layout(tensor: Tensor | None) -> str | None:
    return f"{tensor.dtype} {list(tensor.shape)}" if tensor else None


def _rate(
    name: str, a: Tensor | None, b: Tensor | None, ignored: Collection[str]
) -> tuple[Impact, str]:
    if name in ignored:
        return "none", "used in training only"
    if a is None or b is None:
        if name in _OPTIONAL:
            return "acceptance", "without it the target's is used, which may hold other values"
        return "breaks", f"only {'A' if a else 'B'} has this tensor"
    if a.shape != b.shape:
        return "breaks", "no config fits both shapes"
    if a.dtype in FLOAT_DTYPES and b.dtype in FLOAT_DTYPES:
        return "none", "another float type, which is cast on loading"
    return "acceptance", "quantized differently"

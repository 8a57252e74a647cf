"""Weights that a format stores in another order than transformers holds them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dflash_forge.targets.formats.weight import Reader, Shape, Weight


class Rearranged(Weight):
    """The stored rows and columns that the indices name, in that order, then `change`d."""

    def __init__(
        self,
        stored: Weight,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
        change: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.stored, self.rows, self.columns, self.change = stored, rows, columns, change
        self.parts, self.quantized = stored.parts, stored.quantized
        self.shape = stored.shape if rows is None else (len(rows), *stored.shape[1:])

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        if self.rows is not None:
            rows = self.rows.to(rows.device)[rows]
        values = self.stored.decode(reader, rows)
        if self.columns is not None:
            values = values.index_select(-1, self.columns.to(values.device))
        return self.change(values.float()) if self.change else values

    def fitted(self, shape: Shape) -> Weight:
        if shape == self.shape:
            return self
        return Rearranged(self.stored.fitted(shape), self.rows, self.columns, self.change)


class Transposed(Weight):
    """Each expert's matrix, transposed."""

    def __init__(self, stored: Weight) -> None:
        self.stored, self.parts, self.quantized = stored, stored.parts, stored.quantized
        experts, rows, columns = stored.shape
        self.shape = (experts, columns, rows)

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        return self.stored.decode(reader, rows).mT


class Joined(Weight):
    """The rows of one matrix, then those of another."""

    def __init__(self, first: Weight, second: Weight) -> None:
        self.first, self.second = first, second
        self.parts, self.quantized = first.parts + second.parts, first.quantized or second.quantized
        self.shape = (first.shape[0] + second.shape[0], *first.shape[1:])

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        count = self.first.shape[0]
        first = self.first.decode(reader, rows.clamp(max=count - 1))
        second = self.second.decode(reader, (rows - count).clamp(min=0))
        return torch.where(rows[:, None] < count, first, second)


class GateAndUp(Weight):
    """Each expert's gate and up projections as one matrix: one after the other, or row by row."""

    def __init__(self, gate: Weight, up: Weight, *, interleaved: bool = False) -> None:
        self.halves, self.interleaved = (gate, up), interleaved
        self.parts, self.quantized = gate.parts + up.parts, gate.quantized or up.quantized
        self.shape = (gate.shape[0], gate.shape[1] + up.shape[1], *gate.shape[2:])

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        halves = [half.decode(reader, rows) for half in self.halves]
        return torch.stack(halves, dim=2 if self.interleaved else 1).flatten(1, 2)

"""One weight of a target, not yet read: which stored tensors make it, and how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.tensors import NATIVE

Shape = tuple[int, ...]

# Every other type is mapped as bytes: not every device has the 8-bit floats, nor any GGUF's blocks.
_MAPPED_AS = {**NATIVE, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool}
# Values decoded at once: within a CPU's cache, and enough to keep a GPU busy.
CPU_PIECE, GPU_PIECE = 1 << 20, 1 << 24

PRODUCT_ROWS = 256  # of a piece; with these a CPU multiplies at its full rate


class LayoutError(Exception):
    """The stored tensors are not laid out in a way that we can decode. Its text says how."""


class Reader:
    """Hands stored tensors to a decoder on one device, from memory or from their mapped files."""

    def __init__(self, device: torch.device | str, held: dict[Stored, Tensor] | None = None):
        self.device = torch.device(device)
        self._held = held or {}
        # Each mapping holds a file descriptor, and one layer's experts can be thousands of tensors.
        self._map = lru_cache(maxsize=16)(_mapped)

    def whole(self, stored: Stored) -> Tensor:
        return self.in_place(stored).to(self.device)

    def rows(self, stored: Stored, rows: Tensor, dim: int = 0) -> Tensor:
        tensor = self.in_place(stored)
        return tensor.index_select(dim, rows.to(tensor.device)).to(self.device)

    def in_place(self, stored: Stored) -> Tensor:
        return self._held[stored] if stored in self._held else self._map(stored)


def hold(parts: Iterable[Stored], device: torch.device | str) -> dict[Stored, Tensor]:
    """Copies in memory, for a `Reader` that should not go back to the files."""
    return {stored: _mapped(stored).to(device, copy=True) for stored in parts}


def _mapped(stored: Stored) -> Tensor:
    assert stored.file
    if stored.gather:  # pickled or sliced, and so no span of the file
        raw = torch.tensor(stored.gather()[stored.offset : stored.offset + stored.nbytes])
    else:
        raw = torch.from_numpy(np.memmap(stored.file, np.uint8, "c", stored.offset, stored.nbytes))
    if stored.dtype in _MAPPED_AS:
        return raw.view(_MAPPED_AS[stored.dtype]).view(stored.shape)
    return raw.view(*stored.shape[:-1], -1)


class Weight(ABC):
    """Formats are built by nesting: codes inside scales, inside a reordering, inside an adapter."""

    shape: Shape
    parts: tuple[Stored, ...]  # what it is made of; the first holds its values
    quantized: bool

    @abstractmethod
    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        """These entries of the first dimension, in a tensor of their own and of any type."""

    def fitted(self, shape: Shape) -> Weight:
        """For a format that does not keep the shape in its header: this weight, in the model's."""
        return self

    def in_place(self, reader: Reader, dtype: torch.dtype) -> Tensor | None:
        """The stored values themselves, if they need neither decoding nor moving."""
        return None

    def read_or_map(self, reader: Reader, dtype: torch.dtype) -> Tensor:
        """Filling fresh memory can take as long as the product that follows."""
        mapped = self.in_place(reader, dtype)
        return self.read(reader, dtype) if mapped is None else mapped

    def pieces(
        self, reader: Reader, rows: Tensor | None = None, fewest_rows: int = 1
    ) -> Iterator[Tensor]:
        if rows is None:
            rows = torch.arange(self.shape[0], device=reader.device)
        values = CPU_PIECE if reader.device.type == "cpu" else GPU_PIECE
        for piece in rows.split(max(values // prod(self.shape[1:]), fewest_rows)):
            yield self.decode(reader, piece)

    def read(self, reader: Reader, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        result = torch.empty(shape, dtype=dtype, device=reader.device)
        return self.read_into(result, reader, rows)

    def read_into(self, result: Tensor, reader: Reader, rows: Tensor | None = None) -> Tensor:
        start = 0
        for piece in self.pieces(reader, rows):
            result[start : start + len(piece)] = piece
            start += len(piece)
        return result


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


class LazyWeight:
    """Stands where a module's parameter stood, so transformers' own forward code runs on it.

    A product is taken piece by piece, and a look-up decodes only the rows or the expert that it
    asks for. Any other use decodes the whole weight.
    """

    def __init__(
        self,
        weight: Weight,
        dtype: torch.dtype,
        device: torch.device,
        held: dict[Stored, Tensor] | None = None,
    ) -> None:
        self._weight, self._held = weight, held or {}
        self.dtype, self.device, self.shape = dtype, device, torch.Size(weight.shape)
        self.is_meta, self.is_cpu = False, device.type == "cpu"

    def decoded(self, rows: Tensor | None = None) -> Tensor:
        return self._weight.read(Reader(self.device, self._held), self.dtype, rows)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int) or (isinstance(index, Tensor) and index.dtype == torch.int64):
            rows = torch.as_tensor(index, device=self.device)
            return self.decoded(rows.flatten()).view(*rows.shape, *self.shape[1:])
        return self.decoded()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.decoded(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        def plain(value: Any) -> Any:
            return value.decoded() if isinstance(value, cls) else value

        if function is F.embedding:
            return args[1][args[0]]
        if function is F.linear and not kwargs and isinstance(args[1], cls):
            return args[1]._product(args[0], *args[2:])
        return function(*map(plain, args), **{k: plain(v) for k, v in (kwargs or {}).items()})

    def _product(self, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        reader = Reader(self.device, self._held)
        if (whole := self._weight.in_place(reader, self.dtype)) is not None:
            return F.linear(hidden, whole, bias)
        # Each piece reads all of `hidden` again, which must not outweigh the piece itself.
        fewest = max(min(hidden.shape[:-1].numel(), PRODUCT_ROWS), 1)
        pieces = self._weight.pieces(reader, fewest_rows=fewest)
        product = torch.cat([F.linear(hidden, piece.to(self.dtype)) for piece in pieces], dim=-1)
        return product if bias is None else product + bias

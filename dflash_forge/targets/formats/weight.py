"""One weight of a target, not yet read: which stored tensors make it, and how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.tensors import NATIVE

Shape = tuple[int, ...]

# Every other type is mapped as bytes: not every device has the 8-bit floats, nor any GGUF's blocks.
_MAPPED_AS = {**NATIVE, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool}
# Values decoded at once: within a CPU's cache, and enough to keep a GPU busy.
CPU_PIECE, GPU_PIECE = 1 << 20, 1 << 24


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

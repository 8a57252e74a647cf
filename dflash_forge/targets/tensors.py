"""Stored tensors as torch tensors: read into memory of their own, or mapped for a decoder."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.checkpoint.values import iter_bytes, read_values

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
NATIVE = {**FLOATS, "I64": torch.int64, "I32": torch.int32}
# Every other type is mapped as bytes: not every device has the 8-bit floats, nor any GGUF's blocks.
_MAPPED_AS = {**NATIVE, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool}
RESIDENT_BYTES = 1 << 28  # of a mapped table that is gone through in pieces
_MAPPINGS: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # by their tensor's address


def read_tensor(stored: Stored) -> Tensor:
    """FP8 and GGUF blocks come back as float32; separate scales are not applied."""
    if stored.dtype not in NATIVE:
        return torch.from_numpy(read_values(stored))
    return read_elements(stored, 0, stored.elements).view(stored.shape)


def read_rows(stored: Stored, start: int, count: int) -> Tensor:
    width = prod(stored.shape[1:])
    return read_elements(stored, start * width, count * width).view(count, *stored.shape[1:])


def read_elements(stored: Stored, start: int, count: int) -> Tensor:
    """Without mapping the file, so that the memory is given back."""
    values = torch.empty(count, dtype=NATIVE[stored.dtype])
    span = replace(stored, offset=stored.offset + start * values.itemsize, nbytes=values.nbytes)
    left = values.view(torch.uint8).numpy()
    for piece in iter_bytes(span):
        left[: piece.size] = piece
        left = left[piece.size :]
    return values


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


def resident_pieces(table: Tensor) -> Iterator[Tensor]:
    """A large mapped table in pieces, each let go before the next is read. Any other, whole."""
    mapping = _MAPPINGS.get(table.data_ptr()) if table.is_cpu else None
    if mapping is None or table.nbytes <= RESIDENT_BYTES or not hasattr(mapping, "madvise"):
        yield table
        return
    for piece in table.split(RESIDENT_BYTES // table[0].nbytes):
        yield piece
        mapping.madvise(mmap.MADV_DONTNEED)


def uncache(parts: Iterable[Stored]) -> None:
    """Tell the system that these bytes of their files will not be read again soon."""
    for part in parts:
        if part.file and not part.gather and hasattr(os, "posix_fadvise"):
            with part.file.open("rb") as file:
                os.posix_fadvise(file.fileno(), part.offset, part.nbytes, os.POSIX_FADV_DONTNEED)


def _mapped(stored: Stored) -> Tensor:
    if stored.gather:
        raw = torch.tensor(stored.gather(stored.span))
    else:
        assert stored.file
        mapped = np.memmap(stored.file, np.uint8, "c", stored.offset, stored.nbytes)
        raw = torch.from_numpy(mapped)
        _MAPPINGS[raw.data_ptr()] = cast(mmap.mmap, mapped.base)
    if stored.dtype in _MAPPED_AS:
        return raw.view(_MAPPED_AS[stored.dtype]).view(stored.shape)
    return raw.view(*stored.shape[:-1], -1)

"""Tensors on their way out: what a header must say, and bytes that are read only when written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import BinaryIO

import numpy as np

from dflash_forge.checkpoint import values
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.checkpoint.values import Bytes, Floats, encode
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress

FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Outgoing:
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    pieces: Iterable[Bytes]  # lazy, and good for one pass


def unchanged(name: str, tensor: Tensor) -> Outgoing:
    pieces = values.iter_bytes(tensor, size=_COPY_BYTES)
    return Outgoing(name, tensor.dtype, tensor.shape, tensor.nbytes, pieces)


def converted(name: str, tensor: Tensor, dtype: str) -> Outgoing:
    """The tensor in one of the types of `FLOAT_BYTES`."""
    if tensor.dtype == dtype:
        return unchanged(name, tensor)
    pieces = (encode(piece, dtype) for piece in values.iter_values(tensor))
    return Outgoing(name, dtype, tensor.shape, tensor.elements * FLOAT_BYTES[dtype], pieces)


def fits_exactly(tensor: Tensor, dtype: str) -> bool:
    pieces = values.iter_values(tensor)
    return all(np.array_equal(values.decode(encode(each, dtype), dtype), each) for each in pieces)


def with_row(name: str, tensor: Tensor, index: int, row: Floats) -> Outgoing:
    """A matrix with one row replaced."""
    row_bytes = tensor.nbytes // tensor.shape[0]
    rows_per_piece = max(_COPY_BYTES // row_bytes, 1)

    def pieces() -> Iterator[Bytes]:
        for number, piece in enumerate(values.iter_bytes(tensor, size=rows_per_piece * row_bytes)):
            if number == index // rows_per_piece:
                piece.reshape(-1, row_bytes)[index % rows_per_piece] = encode(row, tensor.dtype)
            yield piece

    return Outgoing(name, tensor.dtype, tensor.shape, tensor.nbytes, pieces())


def deinterleaved(outgoing: Outgoing, head_dim: int, rotated: int) -> Outgoing:
    """Reorder each head of a query or key tensor from paired to half-and-half RoPE."""
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, head_dim)]

    def pieces() -> Iterator[Bytes]:
        whole = np.concatenate([piece.copy() for piece in outgoing.pieces])
        for head in whole.reshape(outgoing.shape[0] // head_dim, head_dim, -1):
            yield head[order].ravel()

    return replace(outgoing, pieces=pieces())


def vocabulary_map(tensor: Tensor, vocab_size: int, *, was_ids: bool, as_ids: bool) -> Outgoing:
    """d2t. GGUF holds the target's token ids; safetensors, each id's distance from its row."""
    rows = np.arange(prod(tensor.shape))
    ids = values.read_values(tensor).astype(np.int64) + (0 if was_ids else rows)
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < len(ids):
        raise ForgeError(
            "tensor-contradiction",
            f"{tensor.stored_name} repeats a token or points outside the target's vocabulary.",
            "In safetensors d2t must hold offsets: target id = row + d2t[row].",
        )
    stored = (ids if as_ids else ids - rows).astype("<i8").view(np.uint8)
    return Outgoing("d2t", "I64", tensor.shape, stored.size, [stored])


def write_pieces(
    stream: BinaryIO, outgoing: Sequence[Outgoing], progress: Progress, *, alignment: int = 1
) -> None:
    """Append each tensor's bytes, with zeros before and after it up to the alignment."""
    done, total = 0, sum(each.nbytes for each in outgoing)
    stream.write(bytes(-stream.tell() % alignment))
    for each in outgoing:
        for piece in each.pieces:
            stream.write(piece.data)
            done += piece.size
            progress("Writing", done, total)
        stream.write(bytes(-each.nbytes % alignment))

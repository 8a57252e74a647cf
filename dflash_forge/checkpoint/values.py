"""Tensor values, streamed in small pieces and without torch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from io import BufferedReader
from typing import cast

import numpy as np
from numpy.typing import NDArray

from dflash_forge.checkpoint.table import Tensor
from dflash_forge.findings import ForgeError
from dflash_forge.io import files

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# Small enough to stay in the processor's cache between being read and being used.
PIECE_BYTES = 1 << 19
PIECE_ELEMENTS = 1 << 17

_NUMPY_TYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "u1",
}
# Mantissa bits and exponent bias of the signed one-byte floats.
_FP8 = {"F8_E4M3": (3, 7), "F8_E5M2": (2, 15), "F8_E4M3FNUZ": (3, 8), "F8_E5M2FNUZ": (2, 16)}
_PLAIN = {*_NUMPY_TYPES, *_FP8, "BF16", "F8_E8M0"}


def can_decode(dtype: str) -> bool:
    """Whether `iter_values` reads this type."""
    return dtype in _PLAIN or _is_gguf_block(dtype)


def iter_bytes(tensor: Tensor, *, size: int = PIECE_BYTES) -> Iterator[Bytes]:
    """The stored bytes in order. Each piece is overwritten by the next: copy it to keep it."""
    if tensor.file is None:
        raise ForgeError(
            "needs-local-file",
            f"Only the header of {tensor.stored_name} was fetched, and its values are needed.",
            "Download the checkpoint (hf download REPO --local-dir DIR) and name that folder.",
        )
    buffer = np.empty(min(size, tensor.nbytes), np.uint8)
    with files.open_binary(tensor.file) as stream:
        stream.seek(tensor.offset)
        for start in range(0, tensor.nbytes, size):
            piece = buffer[: tensor.nbytes - start]
            if cast(BufferedReader, stream).readinto(piece.data) != piece.size:
                raise ForgeError(
                    "checkpoint-truncated",
                    f"{tensor.file} ends in the middle of {tensor.stored_name}.",
                    "Download or copy the file again.",
                )
            yield piece


def iter_values(tensor: Tensor, *, elements: int = PIECE_ELEMENTS) -> Iterator[Floats]:
    """The values in order, as flat float32 pieces of `elements` each (the last may be shorter).

    Tensors of one shape give pieces of the same lengths whatever their types, so two can be
    zipped. For a GGUF block type, `elements` must be whole blocks; whole rows always are.
    Scales that are stored as separate tensors are not applied.
    """
    if not can_decode(tensor.dtype):
        raise ForgeError(
            "dtype-unsupported",
            f"{tensor.stored_name} is stored as {tensor.dtype}, whose values cannot be read.",
            "Use the unquantized checkpoint.",
        )
    if tensor.elements:
        for piece in iter_bytes(tensor, size=elements * tensor.nbytes // tensor.elements):
            yield decode(piece, tensor.dtype)


def iter_rows(tensor: Tensor) -> Iterator[Floats]:
    """The values as [rows, last dimension] pieces."""
    width = max(tensor.shape[-1], 1) if tensor.shape else 1
    for piece in iter_values(tensor, elements=max(PIECE_ELEMENTS // width, 1) * width):
        yield piece.reshape(-1, width)


def read_values(tensor: Tensor) -> Floats:
    """A whole tensor in memory; for small ones."""
    pieces = list(iter_values(tensor)) or [np.empty(0, np.float32)]
    return np.concatenate(pieces).reshape(tensor.shape)


def decode(stored: Bytes, dtype: str) -> Floats:
    """Stored bytes as a new float32 array."""
    if dtype == "BF16":
        widened = stored.view("<u2").astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    if dtype.startswith("F8_"):
        return _fp8_table(dtype).take(stored)
    with np.errstate(all="ignore"):
        if dtype in _NUMPY_TYPES:
            return stored.view(_NUMPY_TYPES[dtype]).astype(np.float32)
        import gguf

        blocks = gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype])
        return np.asarray(blocks, np.float32).ravel()


@cache
def _fp8_table(dtype: str) -> Floats:
    """The value of each of the 256 bit patterns."""
    bits = np.arange(256)
    if dtype == "F8_E8M0":
        return np.where(bits == 0xFF, np.nan, np.ldexp(1.0, bits - 127)).astype(np.float32)
    mantissa_bits, bias = _FP8[dtype]
    magnitude = bits & 0x7F
    exponent, mantissa = np.divmod(magnitude, 1 << mantissa_bits)
    table = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), exponent.clip(1) - bias)
    if dtype == "F8_E4M3":
        table[magnitude == 0x7F] = np.nan
    elif dtype == "F8_E5M2":
        table[magnitude == 0x7C] = np.inf
        table[magnitude > 0x7C] = np.nan
    else:
        table[0x80] = np.nan
    return np.asarray(np.where(bits & 0x80, -table, table), np.float32)


@cache
def _is_gguf_block(dtype: str) -> bool:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType[dtype]
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True

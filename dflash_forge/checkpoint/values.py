"""Tensor values, streamed in small pieces and without torch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from io import BufferedReader
from typing import cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from dflash_forge.checkpoint.anatomy import FLOAT_DTYPES
from dflash_forge.checkpoint.table import DTYPE_BITS, Checkpoint, Tensor, truncated
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# Small enough to stay in the processor's cache between being read and being used.
PIECE_BYTES = 1 << 19
PIECE_ELEMENTS = 1 << 17
# Stored traces hold fingerprints, so these cannot change.
_FINGERPRINT_TENSORS, _FINGERPRINT_VALUES = 2048, 256

_NUMPY_TYPES: dict[str, DTypeLike] = {
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    "BOOL": "u1",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def can_decode(dtype: str) -> bool:
    """Whether `iter_values` reads this type."""
    return dtype in _NUMPY_TYPES or _is_gguf_block(dtype)


def iter_bytes(tensor: Tensor, *, size: int = PIECE_BYTES) -> Iterator[Bytes]:
    """The stored bytes in order. Each piece is overwritten by the next: copy it to keep it."""
    if tensor.gather:
        whole = tensor.gather(tensor.span)
        yield from (whole[start : start + size].copy() for start in range(0, whole.size, size))
        return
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
                raise truncated(tensor.file, f"it ends in the middle of {tensor.stored_name}")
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


def fingerprint(*checkpoints: Checkpoint | None) -> str:
    """Of a whole model: fine-tunes differ, while re-sharded or widened copies agree."""
    sampled: list[Tensor] = []
    for checkpoint in filter(None, checkpoints):
        # Other formats keep their scales as floats; a GGUF file keeps them inside its blocks.
        every, tensors = checkpoint.format == "gguf", checkpoint.tensors
        names = sorted(name for name in tensors if every or tensors[name].dtype in FLOAT_DTYPES)
        sampled += [tensors[name] for name in names[:: 1 + len(names) // _FINGERPRINT_TENSORS]]
    return sample_digest(sampled, _FINGERPRINT_VALUES, "F32")


def sample_digest(tensors: Iterable[Tensor], count: int, dtype: str) -> str:
    """Of `count` values from the middle of each: floats rounded to `dtype`, others as bytes."""
    digest = hashlib.sha256()
    for tensor in tensors:
        if is_float := tensor.dtype in FLOAT_DTYPES:
            width, taken = DTYPE_BITS[tensor.dtype] // 8, min(count, tensor.elements)
            start, size = (tensor.elements - taken) // 2 * width, taken * width
        elif tensor.dtype in ("I16", "I32", "I64"):
            continue  # indices, or packed values whose scales are sampled
        else:
            start = tensor.nbytes // 2
            size = min(count, tensor.nbytes - start)
        for piece in iter_bytes(replace(tensor, offset=tensor.offset + start, nbytes=size)):
            digest.update((encode(decode(piece, tensor.dtype), dtype) if is_float else piece).data)
    return digest.hexdigest()


def decode(stored: Bytes, dtype: str) -> Floats:
    """Stored bytes as a new float32 array."""
    with np.errstate(all="ignore"):
        if dtype in _NUMPY_TYPES:
            return stored.view(_NUMPY_TYPES[dtype]).astype(np.float32)
        import gguf

        blocks = gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype])
        return np.asarray(blocks, np.float32).ravel()


def encode(floats: Floats, dtype: str) -> Bytes:
    """Rounded to the nearest value of a float type, ties to even."""
    with np.errstate(all="ignore"):
        return floats.astype(_NUMPY_TYPES[dtype]).view(np.uint8)


@cache
def _is_gguf_block(dtype: str) -> bool:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType[dtype]
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True

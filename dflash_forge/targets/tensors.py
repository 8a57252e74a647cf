"""Stored tensors as torch tensors, read without mapping the file so that memory is given back."""

from __future__ import annotations

from math import prod

import torch

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.checkpoint.values import read_values
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
NATIVE = {**FLOATS, "I64": torch.int64, "I32": torch.int32}


def read_tensor(stored: Stored) -> torch.Tensor:
    """FP8 and GGUF blocks come back as float32; separate scales are not applied."""
    if stored.dtype not in NATIVE:
        return torch.from_numpy(read_values(stored))
    return read_elements(stored, 0, stored.elements).view(stored.shape)


def read_rows(stored: Stored, start: int, count: int) -> torch.Tensor:
    width = prod(stored.shape[1:])
    return read_elements(stored, start * width, count * width).view(count, *stored.shape[1:])


def read_elements(stored: Stored, start: int, count: int) -> torch.Tensor:
    assert stored.file
    values = torch.empty(count, dtype=NATIVE[stored.dtype])
    if stored.gather:
        first = stored.offset + start * values.itemsize
        values.view(torch.uint8).numpy()[:] = stored.gather()[first : first + values.nbytes]
        return values
    with files.open_binary(stored.file) as stream:
        stream.seek(stored.offset + start * values.itemsize)
        if stream.readinto(values.view(torch.uint8).numpy()) != values.nbytes:  # type: ignore[attr-defined]
            raise ForgeError(
                "checkpoint-truncated",
                f"{stored.file} ends in the middle of {stored.stored_name}.",
                "Download or copy the file again.",
            )
    return values

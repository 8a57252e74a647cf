"""Safetensors files that each hold one rank's slices, as torch's HuggingFaceStorageWriter and
NeMo Automodel leave them before they are consolidated."""

from __future__ import annotations

import json
import re
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from dflash_forge.checkpoint.header import DTYPE_BITS, Header, read_file_header
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.core.findings import ForgeError

if TYPE_CHECKING:
    from dflash_forge.checkpoint.values import Bytes

RANK_SHARD = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")
_CORNERS = "DCP_SHARDING_INFO"

_Slice = tuple[tuple[int, ...], Tensor]  # its corner in the whole tensor, and its values


def rank_shards_in(folder: Path) -> tuple[Path, ...]:
    return tuple(sorted(path for path in folder.iterdir() if RANK_SHARD.fullmatch(path.name)))


def read_rank_shards(paths: tuple[Path, ...]) -> Header:
    slices: dict[str, list[_Slice]] = {}
    size = 0
    for path in paths:
        header = read_file_header(path)
        size += header.size
        for corner, tensor in _slices(header, path):
            slices.setdefault(tensor.stored_name, []).append((corner, tensor))
    tensors = [_whole(parts, paths[0].parent) for parts in slices.values()]
    return Header(tensors, {}, size, "safetensors-distributed")


def _slices(header: Header, path: Path) -> list[_Slice]:
    try:
        corners = json.loads(header.metadata.get(_CORNERS, "{}"))
        found = []
        for tensor in header.tensors:
            stated = corners[tensor.stored_name]["saved_offsets"] if corners else None
            corner = tuple(map(int, stated or (0,) * len(tensor.shape)))
            if len(corner) != len(tensor.shape) or min(corner, default=0) < 0:
                raise ValueError(corner)
            found.append((corner, tensor))
        return found
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        message = f"{path} is damaged: its {_CORNERS} does not place every tensor."
        raise ForgeError("checkpoint-malformed", message, "Copy or save it again.") from None


def _whole(slices: list[_Slice], folder: Path) -> Tensor:
    first = slices[0][1]
    ends = [tuple(map(sum, zip(corner, part.shape, strict=True))) for corner, part in slices]
    shape = tuple(map(max, zip(*ends, strict=False)))
    is_alike = all((t.dtype, len(t.shape)) == (first.dtype, len(shape)) for _, t in slices)
    is_whole = sum(part.elements for _, part in slices) == prod(shape)
    if not (is_alike and is_whole and DTYPE_BITS[first.dtype] % 8 == 0):
        raise ForgeError(
            "shard-missing",
            f"The shard files in {folder} do not make up the whole of {first.stored_name}.",
            "Put the files of every rank, and of one training step, in that folder.",
        )
    nbytes = sum(part.nbytes for _, part in slices)
    gather = partial(_gather, shape, slices)
    return Tensor(first.stored_name, first.dtype, shape, first.file, 0, nbytes, gather)


def _gather(shape: tuple[int, ...], slices: list[_Slice]) -> Bytes:
    import numpy as np

    from dflash_forge.checkpoint.values import iter_bytes

    width = DTYPE_BITS[slices[0][1].dtype] // 8
    whole = np.zeros((*shape, width), np.uint8)
    for corner, part in slices:
        where = tuple(slice(at, at + n) for at, n in zip(corner, part.shape, strict=True))
        for stored in iter_bytes(part, size=max(part.nbytes, 1)):
            whole[where] = stored.reshape(*part.shape, width)
    return whole.ravel()

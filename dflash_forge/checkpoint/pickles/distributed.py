"""A folder that torch.distributed.checkpoint wrote, as a tensor table.

torch's own reader unpickles `.metadata` without protection, so it is not used. That file lists
each tensor's chunks; a chunk is a torch.save archive somewhere in one rank's file.
"""

from __future__ import annotations

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dflash_forge.checkpoint.header import Header
from dflash_forge.checkpoint.pickles import contents, loader
from dflash_forge.checkpoint.pickles.contents import Place
from dflash_forge.checkpoint.pickles.protocol import as_torch_archive
from dflash_forge.checkpoint.shards import missing_shard, stays_inside
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.core import files, limits
from dflash_forge.core.findings import ForgeError

_RECORDS = [
    f"torch.distributed.checkpoint.{name}"
    for name in (
        *("metadata.Metadata", "metadata.MetadataIndex", "metadata.StorageMeta"),
        *("metadata.TensorStorageMetadata", "metadata.BytesStorageMetadata"),
        *("metadata.ChunkStorageMetadata", "metadata.TensorProperties"),
        *("metadata._MEM_FORMAT_ENCODING", "filesystem._StorageInfo"),
    )
]
_LARGEST_SETTING = 2**16


@dataclass(frozen=True)
class _Span:
    file: Path
    offset: int
    length: int

    def load(self) -> Any:
        with files.open_binary(self.file) as stream:
            stream.seek(self.offset)
            return loader.load(io.BytesIO(stream.read(self.length)), str(self.file))


@dataclass(frozen=True)
class _Chunked:
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[tuple[tuple[int, ...], tuple[int, ...], _Span]]  # corner, shape, where


def read_distributed(path: Path) -> Header:
    """`path` is the folder's `.metadata`. No value is read."""
    origin = str(path)
    data = files.read_bytes(path, limits.LARGE_JSON_BYTES)
    if problem := files.impostor(data, origin):
        raise problem
    metadata = loader.load(as_torch_archive(data, origin), origin, records=_RECORDS)
    try:
        tensors, others = _entries(metadata.state, path)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError):
        raise loader.damaged(origin, "it does not describe a distributed checkpoint") from None
    weights, findings = contents.choose_weights(tensors, str(path.parent))
    table = [_tensor(name, chunked, path) for name, chunked in weights.items()]
    ranks = {span.file for each in tensors.values() for _, _, span in each.chunks}
    size = sum(file.stat().st_size for file in ranks if file.exists())
    settings = {path.parent.name: _settings(others)}
    return Header(table, {}, size, "pytorch-distributed", settings, tuple(findings))


def _entries(state: Any, path: Path) -> tuple[dict[Place, _Chunked], dict[Place, _Span]]:
    spans = {}
    for index, stored in state["storage_data"].items():
        name = stored.state["relative_path"]
        if not stays_inside(name):
            raise loader.damaged(str(path), f"it names {name!r}, which is outside its folder")
        if stored.state.get("transform_descriptors"):
            message = f"{path.parent} was saved through a compressing extension."
            raise ForgeError("checkpoint-unrecognised", message, "Save it without the extension.")
        key = index.state["fqn"], _counts(index.state.get("offset") or ())
        spans[key] = _Span(
            path.parent / name, *_counts((stored.state["offset"], stored.state["length"]))
        )
    tensors, others = {}, {}
    places = state.get("planner_data") or {}
    for name, entry in state["state_dict_metadata"].items():
        place = tuple(map(str, places.get(name, (name,))))
        if not entry.state:
            others[place] = spans[name, ()]
            continue
        chunks = []
        for chunk in entry.state["chunks"]:
            corner, shape = _counts(chunk.state["offsets"]), _counts(chunk.state["sizes"])
            if prod(shape):
                chunks.append((corner, shape, spans[name, corner]))
        dtype = entry.state["properties"].state[0]
        if not isinstance(dtype, torch.dtype):
            raise TypeError(dtype)
        tensors[place] = _Chunked(dtype, _counts(entry.state["size"]), chunks)
    return tensors, others


def _counts(numbers: Any) -> tuple[int, ...]:
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ValueError(numbers)
    return tuple(numbers)


def _settings(entries: dict[Place, _Span]) -> dict[str, Any]:
    values = {}
    for place, span in entries.items():
        if span.length <= _LARGEST_SETTING and not contents.is_training_state(place):
            with suppress(ForgeError):  # each is a pickle of its own, and the weights need none
                for inner, value in contents.leaves(span.load(), str(span.file)):
                    values[place + inner] = value
    return contents.settings_among(values)


def _tensor(name: str, chunked: _Chunked, path: Path) -> Tensor:
    dtype = loader.dtype_name(chunked.dtype, name, str(path.parent))
    if sum(prod(shape) for _, shape, _ in chunked.chunks) != prod(chunked.shape):
        raise loader.damaged(str(path), f"the chunks of {name} do not make up the whole of it")
    for _, shape, span in chunked.chunks:
        if not span.file.exists():
            raise missing_shard(str(path.parent), span.file.name, len(chunked.chunks))
        needed = max(span.length, prod(shape) * chunked.dtype.itemsize)
        if span.file.stat().st_size < span.offset + needed:
            raise ForgeError(
                "checkpoint-truncated",
                f"{span.file} ends in the middle of {name}.",
                "If the trainer is still writing it, wait; otherwise copy or save it again.",
            )
    nbytes = prod(chunked.shape) * chunked.dtype.itemsize
    return Tensor(name, dtype, chunked.shape, path, 0, nbytes, partial(_gather, name, chunked))


def _gather(name: str, chunked: _Chunked) -> NDArray[np.uint8]:
    whole = torch.zeros(chunked.shape, dtype=chunked.dtype)
    for corner, shape, span in chunked.chunks:
        values = span.load()
        try:
            part = whole[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]
            part.copy_(values.detach().view(part.shape))
        except (AttributeError, IndexError, ValueError, RuntimeError):
            raise loader.damaged(str(span.file), f"a chunk of {name} does not fit") from None
    return loader.as_bytes(whole)

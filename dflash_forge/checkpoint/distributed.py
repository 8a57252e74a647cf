"""A folder that torch.distributed.checkpoint wrote, as a tensor table.

torch's own reader unpickles `.metadata` without protection, so it is not used. That file lists
each tensor's chunks; a chunk is a torch.save archive somewhere in one rank's file.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import struct
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dflash_forge.checkpoint import pickles
from dflash_forge.checkpoint.folders import DISTRIBUTED_INDEX, missing_shard, stays_inside
from dflash_forge.checkpoint.pickles import Place
from dflash_forge.checkpoint.table import Checkpoint, Tensor, damaged, truncated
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
            return pickles.load(io.BytesIO(stream.read(self.length)), str(self.file))


@dataclass(frozen=True)
class _Chunked:
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[tuple[tuple[int, ...], tuple[int, ...], _Span]]  # corner, shape, where


def read_distributed(folder: Path) -> Checkpoint:
    """No value is read."""
    path = folder / DISTRIBUTED_INDEX
    if not files.occupied(path):
        raise ForgeError(
            "index-invalid",
            f"{folder} is a distributed checkpoint without its hidden {DISTRIBUTED_INDEX} file.",
            "Copy the whole folder (`cp folder/*` leaves it out), or let the trainer finish.",
        )
    origin = str(path)
    data = files.read_bytes(path, limits.LARGE_JSON_BYTES)
    if problem := files.impostor(data, origin):
        raise problem
    metadata = pickles.load(_as_torch_archive(data, origin), origin, records=_RECORDS)
    try:
        tensors, others = _entries(metadata.state, path)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError):
        raise damaged(origin, "it does not describe a distributed checkpoint") from None
    weights, findings = pickles.choose_weights(tensors, str(folder))
    table = {name: _tensor(name, chunked, path) for name, chunked in weights.items()}
    ranks = {span.file for each in tensors.values() for _, _, span in each.chunks}
    size = sum(file.stat().st_size for file in ranks if file.exists())
    settings = {folder.name: _settings(others)}
    return Checkpoint(
        str(folder), "pytorch-distributed", table, size, findings=tuple(findings), settings=settings
    )


def _entries(state: Any, path: Path) -> tuple[dict[Place, _Chunked], dict[Place, _Span]]:
    spans = {}
    for index, stored in state["storage_data"].items():
        name = stored.state["relative_path"]
        if not stays_inside(name):
            raise damaged(path, f"it names {name!r}, which is outside its folder")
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
        if span.length <= _LARGEST_SETTING and not pickles.is_training_state(place):
            with suppress(ForgeError):  # each is a pickle of its own, and the weights need none
                for inner, value in pickles.leaves(span.load(), str(span.file)):
                    values[place + inner] = value
    return pickles.settings_among(values)


def _tensor(name: str, chunked: _Chunked, path: Path) -> Tensor:
    dtype = pickles.dtype_name(chunked.dtype, name, str(path.parent))
    if sum(prod(shape) for _, shape, _ in chunked.chunks) != prod(chunked.shape):
        raise damaged(path, f"the chunks of {name} do not make up the whole of it")
    for _, shape, span in chunked.chunks:
        if not span.file.exists():
            raise missing_shard(str(path.parent), span.file.name, len(chunked.chunks))
        needed = max(span.length, prod(shape) * chunked.dtype.itemsize)
        if span.file.stat().st_size < span.offset + needed:
            raise truncated(span.file, f"it ends in the middle of {name}")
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
            raise damaged(span.file, f"a chunk of {name} does not fit") from None
    return pickles.as_bytes(whole)


def _as_torch_archive(data: bytes, origin: str) -> io.BytesIO:
    try:
        respelled = _in_protocol_2(data, origin)
    except (ValueError, IndexError, TypeError):
        raise damaged(origin, "it is not a whole pickle") from None
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", respelled)
        archive.writestr("archive/version", "3")
    stream.seek(0)
    return stream


def _in_protocol_2(data: bytes, origin: str) -> bytes:
    """The weights-only loader knows no later one. Opcodes are translated; none is carried out."""
    # Text stays a str until the end, since two of them may yet turn out to name a class.
    out: list[Any] = [pickle.PROTO + b"\x02"]
    texts: dict[int, str] = {}
    memoized = 0
    stream = io.BytesIO(data)
    for opcode, argument, start in pickletools.genops(stream):
        if opcode.name in ("SHORT_BINUNICODE", "BINUNICODE"):
            out.append(argument)
        elif opcode.name in ("BINGET", "LONG_BINGET") and argument in texts:
            out.append(texts[argument])
        elif opcode.name == "MEMOIZE":
            if isinstance(out[-1], str):
                texts[memoized] = out[-1]
            else:
                out.append(pickle.LONG_BINPUT + struct.pack("<I", memoized))
            memoized += 1
        elif opcode.name == "STACK_GLOBAL":
            out[-2:] = [pickle.GLOBAL + f"{out[-2]:.200}\n{out[-1]:.200}\n".encode()]
        elif opcode.name not in ("PROTO", "FRAME"):
            out.append(data[start : stream.tell()])
    if sum(map(len, out)) > limits.LARGE_JSON_BYTES:
        raise files.too_large(origin, limits.LARGE_JSON_BYTES)
    return b"".join(_text(part) if isinstance(part, str) else part for part in out)


def _text(text: str) -> bytes:
    encoded = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded

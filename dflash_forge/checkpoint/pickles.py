"""What trainers save with torch, as a tensor table. Only the weights-only loader opens a pickle.

That is a torch.save file, or a folder of torch.distributed.checkpoint's. In the folder, `.metadata`
lists each tensor's chunks, and a chunk is a torch.save archive somewhere in one rank's file.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dflash_forge.checkpoint.folders import DISTRIBUTED_INDEX, missing_shard, stays_inside
from dflash_forge.checkpoint.state import (
    Place,
    Record,
    as_bytes,
    choose_weights,
    dtype_name,
    is_training_state,
    leaves,
    read_state,
    settings_among,
)
from dflash_forge.checkpoint.table import Checkpoint, Slice, Tensor, damaged, joined, truncated
from dflash_forge.core import files, limits
from dflash_forge.core.findings import ForgeError

Corner = tuple[int, ...]  # where a chunk begins in its tensor

# Plain data that trainers save beside the weights: arguments, paths, a defaultdict's factory,
# numpy's random state. And the entries of a distributed checkpoint's `.metadata`.
_PLAIN_CLASSES = (
    *("argparse.Namespace", "types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *("decimal.Decimal", "fractions.Fraction", "uuid.UUID"),
    *(f"datetime.{kind}" for kind in ("datetime", "date", "time", "timedelta", "timezone")),
    *(f"builtins.{kind}" for kind in ("frozenset", "range", "slice")),
    *(f"builtins.{kind}" for kind in ("int", "float", "str", "bool", "list", "dict", "tuple")),
    *(f"pathlib{old}.{kind}Path" for old in ("", "._local") for kind in ("Posix", "Windows")),
    *("numpy.ndarray", "numpy.dtype"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("_reconstruct", "scalar")),
    *(
        f"torch.distributed.checkpoint.{name}"
        for name in (
            *("metadata.Metadata", "metadata.MetadataIndex", "metadata.StorageMeta"),
            *("metadata.TensorStorageMetadata", "metadata.BytesStorageMetadata"),
            *("metadata.ChunkStorageMetadata", "metadata.TensorProperties"),
            *("metadata._MEM_FORMAT_ENCODING", "filesystem._StorageInfo"),
        )
    ),
)
# The loader fills only plain containers, so it is given those to fill.
_CONTAINERS: list[Any] = [
    (lambda *_: {}, "collections.defaultdict"),
    (lambda *_: [], "collections.deque"),
]
_LARGEST_SETTING = 2**16
_SAVE_PLAINLY = (
    "In the environment that trained it, save the weights alone, with their settings as a plain "
    'dict: torch.save({"state_dict": model.state_dict(), "config": settings}, FILE).'
)


class _Span(NamedTuple):
    file: Path
    offset: int
    length: int

    def load(self) -> Any:
        with files.open_binary(self.file) as stream:
            stream.seek(self.offset)
            return _load(io.BytesIO(stream.read(self.length)), str(self.file))

    def read(self, dtype: torch.dtype) -> NDArray[np.uint8]:
        return as_bytes(self.load().to(dtype))


def read_pickle(path: Path) -> Checkpoint:
    return read_state(_load_file(path), str(path), path)


def read_pickle_start(start: bytes, origin: str) -> Checkpoint | None:
    """The table alone. torch.save puts it before the values; None if `start` does not hold it."""
    names = int.from_bytes(start[26:28], "little")  # a zip entry's header has 30 bytes
    begin = 30 + names + int.from_bytes(start[28:30], "little")
    is_stored = start[8:10] == b"\0\0" and start[30 : 30 + names].endswith(b"/data.pkl")
    if not is_stored or (end := start.find(b"PK\x03\x04", begin)) < 0:
        return None
    with torch.serialization.skip_data():
        checkpoint = read_state(_load(_as_torch_archive(start[begin:end]), origin), origin)
    tensors = {name: replace(each, gather=None) for name, each in checkpoint.tensors.items()}
    return replace(
        checkpoint, tensors=tensors, settings={Path(origin).name: checkpoint.settings[origin]}
    )


def read_settings(path: Path) -> dict[str, Any]:
    return settings_among(dict(leaves(_load_file(path), str(path))))


def _load(source: Path | BinaryIO, origin: str, *, mmap: bool = False) -> Any:
    stand_ins = [*_CONTAINERS, *((Record, name) for name in _PLAIN_CLASSES)]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as failure:  # a damaged pickle can raise anything
        said = str(failure)
    if "unable to mmap" in said:
        message = f"{origin} could not be mapped: it may be larger than memory and swap together."
        raise ForgeError("file-unreadable", message, "Add swap, or save the weights alone.")
    # torch's own message advises turning the protection off, so only a name is taken from it.
    cause = "it is damaged, or was not written by torch.save with its default protocol"
    if named := re.search(r"(?<=GLOBAL )\S{1,200}|DTensor|TorchScript", said):
        cause = f"it asks for {named[0]}, and loading that runs code"
    raise ForgeError(
        "checkpoint-pickle",
        f"torch's weights-only loader cannot read {origin}: {cause}.",
        _SAVE_PLAINLY if named else f"Copy it again if it is damaged. {_SAVE_PLAINLY}",
    )


def _load_file(path: Path) -> Any:
    """Tensors are mapped, so no value is read. torch's format from before 1.6 is read whole."""
    if files.read_start(path, 2) != b"PK":
        return _load(path, str(path))
    try:
        with zipfile.ZipFile(path) as archive:
            # torch maps a compressed archive too, and then gives wrong values.
            is_plain = all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        raise truncated(path, "the archive has no usable table of contents at its end") from None
    return _load(path, str(path), mmap=is_plain)


def read_distributed(folder: Path) -> Checkpoint:
    """torch's own reader unpickles `.metadata` without protection, so it is not used."""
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
    try:
        respelled = _in_protocol_2(data, origin)
    except (ValueError, IndexError, TypeError):
        raise damaged(origin, "it is not a whole pickle") from None
    metadata = _load(_as_torch_archive(respelled), origin)
    try:
        spans, entries = _spans(metadata.state, path), metadata.state["state_dict_metadata"]
        nesting = metadata.state.get("planner_data") or {}
        names = {tuple(map(str, nesting.get(name, (name,)))): name for name in entries}
        # An entry without a state is no tensor, but a pickle of its own.
        tensors = {place: name for place, name in names.items() if entries[name].state}
        others = {place: spans[name][()] for place, name in names.items() if place not in tensors}
        weights, findings = choose_weights(tensors, str(folder))
        table = {
            key: _from_chunks(key, entries[name].state, spans[name], path)
            for key, name in weights.items()
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(origin, "it does not describe a distributed checkpoint") from None
    ranks = {span.file for name in tensors.values() for span in spans[name].values()}
    size = sum(file.stat().st_size for file in ranks if file.exists())
    settings = {folder.name: _distributed_settings(others)}
    return Checkpoint(
        str(folder), "pytorch-distributed", table, size, findings=tuple(findings), settings=settings
    )


def _spans(metadata: Any, path: Path) -> dict[str, dict[Corner, _Span]]:
    """Where each chunk of each entry is stored."""
    spans: dict[str, dict[Corner, _Span]] = defaultdict(dict)
    for index, stored in metadata["storage_data"].items():
        if not stays_inside(file := stored.state["relative_path"]):
            raise damaged(path, f"it names {file!r}, which is outside its folder")
        if stored.state.get("transform_descriptors"):
            message = f"{path.parent} was saved through a compressing extension."
            raise ForgeError("checkpoint-unrecognised", message, "Save it without the extension.")
        corner = _counts(index.state.get("offset") or ())
        offset, length = _counts((stored.state["offset"], stored.state["length"]))
        spans[index.state["fqn"]][corner] = _Span(path.parent / file, offset, length)
    return spans


def _counts(numbers: Any) -> tuple[int, ...]:
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ValueError(numbers)
    return tuple(numbers)


def _distributed_settings(entries: dict[Place, _Span]) -> dict[str, Any]:
    values = {}
    for place, span in entries.items():
        if span.length <= _LARGEST_SETTING and not is_training_state(place):
            with suppress(ForgeError):  # each is a pickle of its own, and the weights need none
                for inner, value in leaves(span.load(), str(span.file)):
                    values[place + inner] = value
    return settings_among(values)


def _from_chunks(name: str, entry: Any, spans: dict[Corner, _Span], path: Path) -> Tensor:
    dtype, whole, slices = entry["properties"].state[0], _counts(entry["size"]), []
    for chunk in entry["chunks"]:
        corner, shape = _counts(chunk.state["offsets"]), _counts(chunk.state["sizes"])
        if not prod(shape):
            continue
        file, offset, length = span = spans[corner]
        if not file.exists():
            raise missing_shard(str(path.parent), file.name, len(entry["chunks"]))
        if file.stat().st_size < offset + max(length, prod(shape) * dtype.itemsize):
            raise truncated(file, f"it ends in the middle of {name}")
        slices.append(Slice(corner, shape, partial(span.read, dtype)))
    if sum(prod(part.shape) for part in slices) != prod(whole):
        raise damaged(path, f"the chunks of {name} do not make up the whole of it")
    return joined(name, dtype_name(dtype, name, str(path.parent)), whole, slices, path)


def _as_torch_archive(pickled: bytes) -> io.BytesIO:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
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

"""The safetensors header: a strict reader, and a writer for files that are streamed.

The safetensors library reads only whole local files, does not say what is wrong with a bad one,
and writes only from memory. The tests check that it and this reader accept the same files.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from math import prod
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from dflash_forge.checkpoint.table import (
    DTYPE_BITS,
    Checkpoint,
    Slice,
    Tensor,
    check_tensor_count,
    damaged,
    joined,
    truncated,
)
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.findings import ForgeError

if TYPE_CHECKING:
    from dflash_forge.checkpoint.table import Bytes

FIRST_READ = 2**16  # holds any drafter's whole header, so the hub is asked once

_LENGTH_BYTES = 8
_ONCE_ONLY = ("dtype", "shape", "data_offsets", "__metadata__")
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_CORNERS = "DCP_SHARDING_INFO"


def read_safetensors(path: Path) -> Checkpoint:
    return parse_header(lambda n: (files.read_start(path, n), path.stat().st_size), str(path), path)


def read_hub_safetensors(repo: hub.Repo, name: str) -> Checkpoint | None:
    """None if the repo does not have the file."""
    read_start = cache(partial(hub.read_start, repo, name))
    return parse_header(read_start, f"{repo}/{name}") if read_start(FIRST_READ) else None


def parse_header(
    read_start: Callable[[int], hub.Start | None], origin: str, file: Path | None = None
) -> Checkpoint:
    start, size = read_start(FIRST_READ) or (b"", 0)
    data_start = _LENGTH_BYTES + _header_length(start, origin)
    if len(start) < data_start and (size is None or size >= data_start):
        start, size = read_start(data_start) or (b"", 0)
    if len(start) < data_start:
        raise truncated(origin, f"at least {data_start - (size or len(start)):,} bytes are missing")
    entries = _parse_entries(start[_LENGTH_BYTES:data_start], origin)
    if (metadata := entries.pop("__metadata__", None)) is None:
        metadata = {}
    if not (isinstance(metadata, dict) and all(type(text) is str for text in metadata.values())):
        raise damaged(origin, "its metadata holds something other than text")
    check_tensor_count(len(entries), origin)
    tensors = {name: _tensor(name, at, data_start, origin, file) for name, at in entries.items()}
    end = _check_layout(tensors.values(), data_start, origin)
    if size is not None and size < end:
        raise truncated(origin, f"{end - size:,} of its {end:,} bytes are missing")
    if size is not None and size > end:
        raise damaged(origin, f"{size - end:,} stray bytes follow its last tensor")
    return Checkpoint(origin, "safetensors", tensors, end, metadata, (file,) if file else ())


def write_header(
    stream: BinaryIO, tensors: Mapping[str, tuple[str, Sequence[int]]], metadata: dict[str, str]
) -> dict[str, range]:
    """Start a file of these tensors, each a dtype and a shape. Gives where their bytes belong."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    spans, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + prod(shape) * DTYPE_BITS[dtype] // 8
        spans[name] = begin, end
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": spans[name]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    return {name: range(start + begin, start + end) for name, (begin, end) in spans.items()}


def is_pickle(start: bytes) -> bool:
    """A real header's length can begin with a pickle's bytes, but an object follows it."""
    return start.startswith(_PICKLE_STARTS) and not start[_LENGTH_BYTES:].lstrip().startswith(b"{")


def _header_length(start: bytes, origin: str) -> int:
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    opens_object = start[_LENGTH_BYTES:].lstrip().startswith(b"{")
    if length <= limits.HEADER_BYTES and opens_object:
        return length
    if problem := files.impostor(start, origin):
        raise problem
    if is_pickle(start):
        raise ForgeError(
            "checkpoint-pickle",
            f"{origin} is a PyTorch pickle, which is not read under that name.",
            "Give the path of a copy named *.pt; `hf download` fetches one from the hub.",
        )
    if len(start) <= _LENGTH_BYTES:
        raise truncated(origin, "nearly all of it is missing")
    if opens_object:
        raise files.past_limit(f"{origin} claims a header past the format's limit of 100 MB.")
    raise ForgeError(
        "checkpoint-unrecognised",
        f"{origin} is not a safetensors, GGUF or PyTorch file: it starts with {start[:24]!r}.",
        "Name the weights file or its folder; if this is it, download it again.",
    )


def _parse_entries(raw: bytes, origin: str) -> dict[str, Any]:
    """Python's JSON is looser than the format's; the hooks close the gap."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            # Of two tensors with one name the later counts, as long as both are well formed.
            for name, value in pairs:
                if value is not built[name] and not isinstance(value, str):
                    _fields(name, value, origin)
            if any(sum(name == key for name, _ in pairs) > 1 for key in _ONCE_ONLY):
                raise damaged(origin, "its header gives a key twice")
        return built

    try:
        text = raw.decode()
        jsontext.check_value_count(text, origin)
        entries: dict[str, Any] = json.loads(
            text,
            object_pairs_hook=build_object,
            parse_int=lambda digits: -0.0 if digits == "-0" else int(digits),
            parse_float=jsontext.finite_number,
            parse_constant=jsontext.finite_number,
        )
        if "\\u" in text:  # half a surrogate pair
            json.dumps(entries, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise damaged(origin, "its header is not valid JSON") from None
    return entries


def _fields(name: str, entry: Any, origin: str) -> tuple[str, list[int], int, int]:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**64 for number in (begin, end, *shape)
        ):
            if dtype not in DTYPE_BITS:
                raise damaged(origin, f"tensor {name} has the unknown dtype {dtype}")
            return dtype, shape, begin, end
    raise damaged(origin, f"tensor {name} has no usable dtype, shape and offsets")


def _tensor(name: str, entry: Any, data_start: int, origin: str, file: Path | None) -> Tensor:
    dtype, shape, begin, end = _fields(name, entry, origin)
    bits = DTYPE_BITS[dtype]
    for length in shape:
        bits = min(bits * length, 2**70)  # the cap keeps a hostile shape cheap to multiply
    if bits != 8 * (end - begin):
        raise damaged(origin, f"the size of tensor {name} does not fit its shape and dtype")
    return Tensor(name, dtype, tuple(shape), file, data_start + begin, end - begin)


def _check_layout(tensors: Iterable[Tensor], data_start: int, origin: str) -> int:
    """Check that the tensors tile the data section, and give its end."""
    end, previous = data_start, ""
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset < end:
            raise damaged(origin, f"tensors {previous} and {tensor.stored_name} overlap")
        if tensor.offset > end:
            raise damaged(origin, f"there is a gap before tensor {tensor.stored_name}")
        end, previous = end + tensor.nbytes, tensor.stored_name
    return end


def read_rank_shards(paths: tuple[Path, ...]) -> Checkpoint:
    """Files that each hold one rank's slices, as torch's HuggingFaceStorageWriter leaves them."""
    folder, parts = paths[0].parent, [read_safetensors(path) for path in paths]
    slices: dict[str, list[Slice]] = {}
    types: dict[str, set[tuple[str, int]]] = {}
    for part in parts:
        for name, corner in _corners(part).items():
            stored = part.tensors[name]
            slices.setdefault(name, []).append(Slice(corner, stored.shape, partial(_read, stored)))
            types.setdefault(name, set()).add((stored.dtype, len(stored.shape)))
    tensors = {}
    for name, pieces in slices.items():
        ends = [map(add, piece.corner, piece.shape) for piece in pieces]
        shape = tuple(map(max, zip(*ends, strict=False)))
        (dtype, _), *other_types = types[name]
        is_whole = sum(prod(piece.shape) for piece in pieces) == prod(shape)
        if other_types or not is_whole or DTYPE_BITS[dtype] % 8:
            raise ForgeError(
                "shard-missing",
                f"The shard files in {folder} do not make up the whole of {name}.",
                "Put the files of every rank, and of one training step, in that folder.",
            )
        tensors[name] = joined(name, dtype, shape, pieces, paths[0])
    size = sum(part.size for part in parts)
    return Checkpoint(str(folder), "safetensors-distributed", tensors, size, files=paths)


def _corners(part: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Where each of a rank's slices begins in the whole tensor."""
    corners = {name: (0,) * len(tensor.shape) for name, tensor in part.tensors.items()}
    try:
        stated = json.loads(part.metadata.get(_CORNERS, "{}"))
        for name, zero in corners.items() if stated else ():
            corners[name] = corner = tuple(map(int, stated[name]["saved_offsets"] or zero))
            if len(corner) != len(zero) or min(corner, default=0) < 0:
                raise ValueError(corner)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise damaged(part.source, f"its {_CORNERS} does not place every tensor") from None
    return corners


def _read(stored: Tensor) -> Bytes:
    from dflash_forge.checkpoint.values import iter_bytes

    (whole,) = iter_bytes(stored, size=stored.nbytes)
    return whole

"""The safetensors header: a strict reader, and a writer for files that are streamed.

The safetensors library reads only whole local files, does not say what is wrong with a bad one,
and writes only from memory. The tests check that it and this reader accept the same files.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from dflash_forge.checkpoint.table import Tensor
from dflash_forge.core import files, jsontext, limits
from dflash_forge.core.findings import Finding, ForgeError

DTYPE_BITS = {
    name: bits
    for bits, names in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for name in names.split()
}

FIRST_READ = 2**16  # holds any drafter's whole header, so the hub is asked once

_LENGTH_BYTES = 8
_ONCE_ONLY = ("dtype", "shape", "data_offsets", "__metadata__")
_REDOWNLOAD = "Download or save it again."
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class Header:
    tensors: list[Tensor]
    metadata: dict[str, str]
    size: int
    format: str = "safetensors"
    settings: dict[str, Any] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    is_state_dict: bool = False


def read_file_header(path: Path) -> Header:
    with files.open_binary(path) as stream:

        def read_start(size: int) -> bytes:
            stream.seek(0)
            return stream.read(size)

        return parse_header(read_start, path.stat().st_size, str(path), path)


def parse_header(
    read_start: Callable[[int], bytes], size: int | None, origin: str, file: Path | None = None
) -> Header:
    """`read_start(n)` gives the file's first n bytes. `size` is None if a server withheld it."""
    start = read_start(FIRST_READ)
    data_start = _LENGTH_BYTES + _header_length(start, origin)
    if len(start) < data_start and (size is None or size >= data_start):
        start = read_start(data_start)
    if len(start) < data_start:
        raise _truncated(origin, f"at least {data_start - (size or len(start)):,}")
    entries = _parse_entries(start[_LENGTH_BYTES:data_start], origin)
    metadata = _metadata(entries.pop("__metadata__", None), origin)
    if len(entries) > limits.TENSORS:
        raise too_many_tensors(origin)
    tensors = [_tensor(name, entry, data_start, origin, file) for name, entry in entries.items()]
    end = _check_layout(tensors, data_start, origin)
    if size is not None and size < end:
        raise _truncated(origin, f"{end - size:,} of its {end:,}")
    if size is not None and size > end:
        raise _malformed(origin, f"{size - end:,} stray bytes follow its last tensor")
    return Header(tensors, metadata, end)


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


def too_many_tensors(origin: str) -> ForgeError:
    return ForgeError(
        "limit-exceeded",
        f"{origin} lists more than {limits.TENSORS:,} tensors.",
        "Check that it is the drafter, which has about a hundred.",
    )


def is_pickle(start: bytes) -> bool:
    """A real header's length can begin with a pickle's bytes, but an object follows it."""
    return start.startswith(_PICKLE_STARTS) and not start[_LENGTH_BYTES:].lstrip().startswith(b"{")


def pickle_refused(origin: str) -> ForgeError:
    return ForgeError(
        "checkpoint-pickle",
        f"{origin} is a PyTorch pickle, which is read only from disk, and not under a "
        ".safetensors name.",
        "Give the path of a copy whose name ends in .pt; `hf download` fetches one from the hub.",
    )


def _header_length(start: bytes, origin: str) -> int:
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    opens_object = start[_LENGTH_BYTES:].lstrip().startswith(b"{")
    if length <= limits.HEADER_BYTES and opens_object:
        return length
    if problem := files.impostor(start, origin):
        raise problem
    if is_pickle(start):
        raise pickle_refused(origin)
    if len(start) <= _LENGTH_BYTES:
        raise _truncated(origin, "nearly all of its")
    if opens_object:
        raise ForgeError(
            "limit-exceeded",
            f"{origin} claims a header of {length:,} bytes, past the format's limit of 100 MB.",
            f"The file is damaged. {_REDOWNLOAD}",
        )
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
                raise _malformed(origin, "its header gives a key twice")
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
        raise _malformed(origin, "its header is not valid JSON") from None
    return entries


def _metadata(metadata: Any, origin: str) -> dict[str, str]:
    if metadata is None:
        return {}
    if isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values()):
        return metadata
    raise _malformed(origin, "its metadata holds something other than text")


def _fields(name: str, entry: Any, origin: str) -> tuple[str, list[int], int, int]:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**64 for number in (begin, end, *shape)
        ):
            if dtype not in DTYPE_BITS:
                raise _malformed(origin, f"tensor {name} has the unknown dtype {dtype}")
            return dtype, shape, begin, end
    raise _malformed(origin, f"tensor {name} has no usable dtype, shape and offsets")


def _tensor(name: str, entry: Any, data_start: int, origin: str, file: Path | None) -> Tensor:
    dtype, shape, begin, end = _fields(name, entry, origin)
    bits = DTYPE_BITS[dtype]
    for length in shape:
        bits = min(bits * length, 2**70)  # the cap keeps a hostile shape cheap to multiply
    if bits != 8 * (end - begin):
        raise _malformed(origin, f"the size of tensor {name} does not fit its shape and dtype")
    return Tensor(name, dtype, tuple(shape), file, data_start + begin, end - begin)


def _check_layout(tensors: list[Tensor], data_start: int, origin: str) -> int:
    """Check that the tensors tile the data section, and give its end."""
    end, previous = data_start, ""
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset < end:
            raise _malformed(origin, f"tensors {previous} and {tensor.stored_name} overlap")
        if tensor.offset > end:
            raise _malformed(origin, f"there is a gap before tensor {tensor.stored_name}")
        end, previous = end + tensor.nbytes, tensor.stored_name
    return end


def _truncated(origin: str, amount: str) -> ForgeError:
    return ForgeError(
        "checkpoint-truncated",
        f"{origin} is truncated: {amount} bytes are missing.",
        "Resume the download, or download it again.",
    )


def _malformed(origin: str, cause: str) -> ForgeError:
    return ForgeError("checkpoint-malformed", f"{origin} is damaged: {cause}.", _REDOWNLOAD)

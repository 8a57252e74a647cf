"""The header of a GGUF file.

`gguf.GGUFReader` builds several arrays for every token of the embedded tokenizer, which takes
seconds, and believes any count that a file states. This reader steps over long arrays and checks
each count against the bytes that are left.
"""

from __future__ import annotations

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.gguf_names import zlab_name
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.findings import ForgeError
from dflash_forge.io import files, limits

MAGIC = b"GGUF"
MAX_KEYS = 10_000
MAX_STRINGS = 5_000_000  # over all arrays; a large tokenizer has under a million
LONGEST_KEPT_ARRAY = 256  # a longer one is reported as {"length": n}

_FLOAT32, _BOOL, _STRING, _ARRAY = 6, 7, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 10: "Q", 11: "q", 12: "d"}
_FIXED_WIDTH = {**_NUMBERS, _FLOAT32: "f", _BOOL: "?"}
_LENGTH = struct.Struct("<Q")
# Name and bytes per value of the types that are not block-quantized, by ggml's type number.
_PLAIN_TYPES = {
    0: ("F32", 4),
    1: ("F16", 2),
    24: ("I8", 1),
    25: ("I16", 2),
    26: ("I32", 4),
    27: ("I64", 8),
    28: ("F64", 8),
    30: ("BF16", 2),
}
_FETCH_AGAIN = "Download or convert the file again."


def read_gguf(path: Path) -> Checkpoint:
    """Tensors under their z-lab names with torch-order shapes, and the metadata by GGUF key."""
    with files.open_binary(path) as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            raise _malformed(path, "it does not start with the letters GGUF")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _read(_Cursor(path, content))


class _Cursor:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self.path, self.content, self.position = path, content, len(MAGIC)
        self.strings_left = MAX_STRINGS

    def skip(self, count: int) -> int:
        """Move on by `count` bytes, and return where they began."""
        start, self.position = self.position, self.position + count
        if self.position > len(self.content):
            raise _truncated(self.path, "its header runs past the end of the file")
        if self.position > limits.HEADER_BYTES:
            raise _too_large(self.path, f"a header of more than {limits.HEADER_BYTES:,} bytes")
        return start

    def numbers(self, layout: str, count: int = 1) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(f"<{layout}") * count)
        return struct.unpack_from(f"<{layout * count}", self.content, start)

    def text(self) -> str:
        start = self.skip(*self.numbers("Q"))
        return self.content[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            return self._array(*self.numbers("IQ"))
        if kind not in _FIXED_WIDTH:
            raise _malformed(self.path, f"a metadata value has the unknown type {kind}")
        (number,) = self.numbers(_FIXED_WIDTH[kind])
        if not math.isfinite(number):
            return str(number)  # JSON has no spelling for it
        return _shortest_decimal(number) if kind == _FLOAT32 else number

    def _array(self, kind: int, count: int) -> Any:
        if kind != _STRING and kind not in _FIXED_WIDTH:
            raise _malformed(self.path, f"a metadata array holds the unsupported type {kind}")
        if count <= LONGEST_KEPT_ARRAY:
            return [self.value(kind) for _ in range(count)]
        if kind == _STRING:
            self._skip_strings(count)
        else:
            self.skip(struct.calcsize(f"<{_FIXED_WIDTH[kind]}") * count)
        return {"length": count}

    def _skip_strings(self, count: int) -> None:
        self.strings_left -= count
        if self.strings_left < 0:
            raise _too_large(self.path, f"more than {MAX_STRINGS:,} strings in its metadata")
        end, content, length_at = self.position, self.content, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(content, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self.skip(end - self.position)


def _read(cursor: _Cursor) -> Checkpoint:
    path, size = cursor.path, len(cursor.content)
    (version,) = cursor.numbers("I")
    if version not in (2, 3):
        found = "a big-endian" if version and not version & 0xFFFF else f"a version {version}"
        raise ForgeError(
            "gguf-unsupported",
            f"{path} is {found} GGUF file; little-endian versions 2 and 3 can be read.",
            "Convert the drafter again, or use its safetensors checkpoint.",
        )
    tensor_count, key_count = cursor.numbers("QQ")
    if tensor_count > limits.TENSORS or key_count > MAX_KEYS:
        raise _too_large(path, f"more than {limits.TENSORS:,} tensors or {MAX_KEYS:,} keys")
    metadata = _read_metadata(cursor, key_count)
    entries = [_read_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise _malformed(path, "general.alignment is not a power of two")
    data_start = -(-cursor.position // alignment) * alignment
    tensors: dict[str, Tensor] = {}
    for name, dtype, shape, offset, nbytes in entries:
        if offset % alignment:
            raise _malformed(path, f"{name} does not start on a multiple of {alignment} bytes")
        if data_start + offset + nbytes > size:
            raise _truncated(path, f"{name} runs past the end of the file")
        tensor = Tensor(name, dtype, shape, path, data_start + offset, nbytes)
        if tensors.setdefault(zlab_name(name), tensor) is not tensor:
            raise _malformed(path, f"it lists the tensor {name} twice")
    for first, second in pairwise(sorted(tensors.values(), key=lambda t: (t.offset, t.nbytes))):
        if first.offset + first.nbytes > second.offset:
            raise _malformed(path, f"{first.stored_name} and {second.stored_name} overlap")
    return Checkpoint(str(path), "gguf", tensors, size, metadata, (path,))


def _read_metadata(cursor: _Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(count):
        key = _read_name(cursor)
        if key in metadata:
            raise _malformed(cursor.path, f"it lists the key {key} twice")
        metadata[key] = cursor.value(*cursor.numbers("I"))
    if metadata.get("split.count", 1) not in (0, 1):
        raise ForgeError(
            "gguf-unsupported",
            f"{cursor.path} is one part of a split GGUF file.",
            "Join the parts with llama-gguf-split --merge.",
        )
    return metadata


def _read_name(cursor: _Cursor) -> str:
    name = cursor.text()
    if not 0 < len(name) <= 1024:
        raise _malformed(cursor.path, f"a key or tensor name is {len(name):,} characters long")
    return name


def _read_entry(cursor: _Cursor) -> tuple[str, str, tuple[int, ...], int, int]:
    name = _read_name(cursor)
    (rank,) = cursor.numbers("I")
    if rank > 4:
        raise _malformed(cursor.path, f"{name} has {rank} dimensions, and the format allows 4")
    shape = cursor.numbers("Q", rank)[::-1]
    kind, offset = cursor.numbers("IQ")
    dtype, block_values, block_bytes = _tensor_type(cursor.path, name, kind)
    if (shape[-1] if shape else 1) % block_values:
        raise _malformed(cursor.path, f"the rows of {name} are not whole {dtype} blocks")
    return name, dtype, shape, offset, math.prod(shape) // block_values * block_bytes


def _tensor_type(path: Path, name: str, kind: int) -> tuple[str, int, int]:
    """The type's name, and the values and bytes in one of its blocks."""
    if kind in _PLAIN_TYPES:
        return _PLAIN_TYPES[kind][0], 1, _PLAIN_TYPES[kind][1]
    import gguf

    if kind not in gguf.GGML_QUANT_SIZES:
        raise ForgeError(
            "gguf-unsupported",
            f"{path} stores {name} as ggml type {kind}, which the gguf package does not know.",
            "Run pip install --upgrade gguf. If that does not help, the file is damaged.",
        )
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return gguf.GGMLQuantizationType(kind).name, block_values, block_bytes


def _shortest_decimal(number: float) -> float:
    """The decimal that was rounded to this float32: 1e-05, not 9.999999747e-06."""
    stored = struct.pack("<f", number)
    for digits in range(1, 10):
        decimal = float(f"{number:.{digits}g}")
        if abs(decimal) < 3.4e38 and struct.pack("<f", decimal) == stored:
            return decimal
    return number


def _malformed(path: Path, cause: str) -> ForgeError:
    return ForgeError("gguf-malformed", f"{path} is not a valid GGUF file: {cause}.", _FETCH_AGAIN)


def _truncated(path: Path, cause: str) -> ForgeError:
    return ForgeError("checkpoint-truncated", f"{path} is cut short: {cause}.", _FETCH_AGAIN)


def _too_large(path: Path, what: str) -> ForgeError:
    message = f"{path} claims {what}, far more than any drafter has."
    return ForgeError("limit-exceeded", message, _FETCH_AGAIN)

"""The header of a GGUF file, and llama.cpp's names for a drafter's tensors.

`gguf.GGUFReader` builds several arrays for every token of the embedded tokenizer, which takes
seconds, and believes any count that a file states. This reader steps over long arrays and checks
each count against the bytes that are left.
"""

from __future__ import annotations

import math
import mmap
import re
import struct
from collections.abc import Collection, Container, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint, Tensor, check_tensor_count, damaged, truncated
from dflash_forge.core import files, hub, limits
from dflash_forge.core.findings import ForgeError

MAGIC = b"GGUF"
FORK_ARCHITECTURE = "dflash-draft"  # some forks put the target's family before it
MAX_KEYS = 10_000
MAX_STRINGS = 5_000_000  # over all arrays; a large tokenizer has under a million
HUB_FIRST_READ = 2**24  # holds a vocabulary of 250,000 tokens and its merges
LONGEST_KEPT_ARRAY = 256  # a longer one is reported as {"length": n}

_FLOAT32, _BOOL, _STRING, _ARRAY = 6, 7, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 10: "Q", 11: "q", 12: "d"}
_FIXED_WIDTH = {**_NUMBERS, _FLOAT32: "f", _BOOL: "?"}
_LENGTH = struct.Struct("<Q")
# By ggml's type number: the name, and the values and bytes in a block. These are the types that
# need no import of the gguf package, and those that are newer than its latest release.
_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    30: ("BF16", 1, 2),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}

_GGUF_MODULES = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "candidate_selector.hidden_projection": "selector_hidden",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
_TO_GGUF = {
    **{
        f"{ours}.{kind}": f"{theirs}.{kind}"
        for ours, theirs in _GGUF_MODULES.items()
        for kind in ("weight", "bias")
    },
    "d2t": "d2t",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "self_attn.attention_sink_bias": "attn_sinks.weight",
    "attention_conv.base_kernel": "attn_conv_base",
    "mlp_conv.base_kernel": "ffn_conv_base",
}
_ALIASES = {
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "hidden_norm.weight",
}
_FROM_GGUF = {theirs: ours for ours, theirs in _TO_GGUF.items()}
_FROM_GGUF["attn_norm_2.weight"] = "hidden_norm.weight"  # marks an EAGLE-3 layer
_FROM_GGUF |= {  # the forks' names
    "dflash_fc.weight": "fc.weight",
    "dflash.fc.weight": "fc.weight",
    "dflash_hidden_norm.weight": "hidden_norm.weight",
    "dflash.hidden_norm.weight": "hidden_norm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
}


def read_gguf(path: Path) -> Checkpoint:
    """Tensors under their z-lab names with torch-order shapes, and the metadata by GGUF key."""
    return with_zlab_names(read_gguf_part(path))


def with_zlab_names(checkpoint: Checkpoint) -> Checkpoint:
    path = checkpoint.source
    if checkpoint.metadata.get("split.count", 1) not in (0, 1):
        raise ForgeError(
            "gguf-unsupported",
            f"{path} is one part of a split GGUF file.",
            "Join the parts with llama-gguf-split --merge.",
        )
    names = {name: zlab_name(name) for name in checkpoint.tensors}
    if "blk.0.ffn_norm.weight" in names:  # the forks' name for it then means a further norm
        names |= {name: name for name in names if name.endswith(".post_attention_norm.weight")}
    tensors = {names[name]: tensor for name, tensor in checkpoint.tensors.items()}
    for name, tensor in checkpoint.tensors.items():
        if (other := tensors[names[name]]) is not tensor:
            raise damaged(path, f"it lists one tensor twice, as {name} and {other.stored_name}")
    return replace(checkpoint, tensors=tensors)


def read_gguf_part(path: Path, whole: Collection[str] = ()) -> Checkpoint:
    """One file of any model, under its own tensor names. Arrays named in `whole` are not cut."""
    with files.open_binary(path) as stream:
        _require_magic(path, stream.read(512))
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _read(_Cursor(path, content), len(content), whole)


def read_hub_gguf_part(repo: hub.Repo, name: str, whole: Collection[str]) -> Checkpoint | None:
    """Nothing states a header's length, so a long one takes a second request."""
    origin = f"{repo}/{name}"

    def read(count: int) -> Checkpoint | None:
        if (start := hub.read_start(repo, name, count)) is None:
            return None
        content, size = start
        _require_magic(origin, content)
        return _read(_Cursor(origin, content), size or len(content), whole)

    try:
        return read(HUB_FIRST_READ)
    except ForgeError as failure:
        if failure.finding.code != "checkpoint-truncated":
            raise
    return read(limits.HEADER_BYTES)


def _require_magic(path: Path | str, start: bytes) -> None:
    if not start.startswith(MAGIC):
        cause = "it does not start with the letters GGUF"
        raise files.impostor(start, str(path)) or damaged(path, cause)


class _Cursor:
    def __init__(self, path: Path | str, content: mmap.mmap | bytes) -> None:
        self.path, self.content, self.position = path, content, len(MAGIC)
        self.strings_left = MAX_STRINGS

    def skip(self, count: int) -> int:
        """Move on by `count` bytes, and return where they began."""
        start, self.position = self.position, self.position + count
        if self.position > len(self.content):
            raise truncated(self.path, "its header runs past the end of the file")
        if self.position > limits.HEADER_BYTES:
            raise files.too_large(f"The header of {self.path}", limits.HEADER_BYTES)
        return start

    def numbers(self, layout: str, count: int = 1) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(f"<{layout}") * count)
        return struct.unpack_from(f"<{layout * count}", self.content, start)

    def text(self) -> str:
        start = self.skip(*self.numbers("Q"))
        return self.content[start : self.position].decode(errors="replace")

    def name(self, taken: Container[str]) -> str:
        if not 0 < len(name := self.text()) <= 1024:
            raise damaged(self.path, f"a key or tensor name is {len(name):,} characters long")
        if name in taken:
            raise damaged(self.path, f"it lists {name} twice")
        return name

    def value(self, kind: int, *, whole: bool = False) -> Any:
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            return self._array(*self.numbers("IQ"), whole=whole)
        if kind not in _FIXED_WIDTH:
            raise damaged(self.path, f"a metadata value has the unknown type {kind}")
        (number,) = self.numbers(_FIXED_WIDTH[kind])
        if not math.isfinite(number):
            return str(number)  # JSON has no spelling for it
        return _shortest_decimal(number) if kind == _FLOAT32 else number

    def _array(self, kind: int, count: int, *, whole: bool) -> Any:
        if kind != _STRING and kind not in _FIXED_WIDTH:
            raise damaged(self.path, f"a metadata array holds the unsupported type {kind}")
        if count <= LONGEST_KEPT_ARRAY:
            return [self.value(kind) for _ in range(count)]
        start = self.position
        if kind == _STRING:
            self._skip_strings(count)
            return self._strings(start, count) if whole else {"length": count}
        self.skip(struct.calcsize(f"<{_FIXED_WIDTH[kind]}") * count)
        if whole and count <= MAX_STRINGS:
            return list(struct.unpack_from(f"<{count}{_FIXED_WIDTH[kind]}", self.content, start))
        return {"length": count}

    def _strings(self, end: int, count: int) -> list[str]:
        """Those that were just skipped, and so are known to lie within the file."""
        strings, content, length_at = [], self.content, _LENGTH.unpack_from
        for _ in range(count):
            start, end = end + 8, end + 8 + length_at(content, end)[0]
            strings.append(content[start:end].decode(errors="replace"))
        return strings

    def _skip_strings(self, count: int) -> None:
        self.strings_left -= count
        if self.strings_left < 0:
            raise files.past_limit(f"{self.path} claims more than {MAX_STRINGS:,} strings.")
        end, content, length_at = self.position, self.content, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(content, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self.skip(end - self.position)


def _read(cursor: _Cursor, size: int, whole: Collection[str]) -> Checkpoint:
    path = cursor.path
    file = path if isinstance(path, Path) else None
    (version,) = cursor.numbers("I")
    if version not in (2, 3):
        found = "a big-endian" if version and not version & 0xFFFF else f"a version {version}"
        raise ForgeError(
            "gguf-unsupported",
            f"{path} is {found} GGUF file; little-endian versions 2 and 3 can be read.",
            "Convert it again, or use its safetensors checkpoint.",
        )
    tensor_count, key_count = cursor.numbers("QQ")
    check_tensor_count(tensor_count, path)
    if key_count > MAX_KEYS:
        raise files.past_limit(f"{path} claims more than {MAX_KEYS:,} keys.")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.name(taken=metadata)
        metadata[key] = cursor.value(*cursor.numbers("I"), whole=key in whole)
    tensors: dict[str, Tensor] = {}
    for _ in range(tensor_count):
        name = cursor.name(taken=tensors)
        tensors[name] = _read_tensor(cursor, name, file)

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise damaged(path, "general.alignment is not a power of two")
    data_start = -(-cursor.position // alignment) * alignment
    for name, tensor in tensors.items():
        if tensor.offset % alignment:
            raise damaged(path, f"{name} does not start on a multiple of {alignment} bytes")
        if data_start + tensor.offset + tensor.nbytes > size:
            raise truncated(path, f"{name} runs past the end of the file")
        tensors[name] = replace(tensor, offset=data_start + tensor.offset)
    for first, second in pairwise(sorted(tensors.values(), key=lambda t: (t.offset, t.nbytes))):
        if first.offset + first.nbytes > second.offset:
            raise damaged(path, f"{first.stored_name} and {second.stored_name} overlap")
    return Checkpoint(str(path), "gguf", tensors, size, metadata, (file,) if file else ())


def _read_tensor(cursor: _Cursor, name: str, file: Path | None) -> Tensor:
    """Its offset counts from the end of the header, which is not known yet."""
    (rank,) = cursor.numbers("I")
    if rank > 4:
        raise damaged(cursor.path, f"{name} has {rank} dimensions, and the format allows 4")
    shape = cursor.numbers("Q", rank)[::-1]
    kind, offset = cursor.numbers("IQ")
    dtype, block_values, block_bytes = _TYPES.get(kind) or _block_type(cursor.path, name, kind)
    if (shape[-1] if shape else 1) % block_values:
        raise damaged(cursor.path, f"the rows of {name} are not whole {dtype} blocks")
    return Tensor(name, dtype, shape, file, offset, math.prod(shape) // block_values * block_bytes)


def _block_type(path: Path | str, name: str, kind: int) -> tuple[str, int, int]:
    """The type's name, and the values and bytes in one of its blocks."""
    import gguf

    if kind not in gguf.GGML_QUANT_SIZES:
        raise ForgeError(
            "gguf-unsupported",
            f"{path} stores {name} as ggml type {kind}, which the gguf package does not know. "
            "Forks of llama.cpp have types of their own, and upstream refuses those.",
            "Use the fork that quantized it, or another quantization. If the type is a new one "
            "of upstream's, run pip install --upgrade gguf.",
        )
    return gguf.GGMLQuantizationType(kind).name, *gguf.GGML_QUANT_SIZES[kind]


def _shortest_decimal(number: float) -> float:
    """The decimal that was rounded to this float32: 1e-05, not 9.999999747e-06."""
    stored = struct.pack("<f", number)
    for digits in range(1, 10):
        decimal = float(f"{number:.{digits}g}")
        if abs(decimal) < 3.4e38 and struct.pack("<f", decimal) == stored:
            return decimal
    return number


def is_fork_layout(metadata: Mapping[str, Any]) -> bool:
    return str(metadata.get("general.architecture")).endswith(FORK_ARCHITECTURE)


def gguf_name(name: str) -> str | None:
    """llama.cpp's name for a z-lab tensor; None if it has no place for it."""
    return _translate(_ALIASES.get(name, name), _TO_GGUF, "layers", "blk")


def zlab_name(name: str) -> str:
    """z-lab's name for a GGUF tensor; an unknown one keeps its own."""
    return _translate(name, _FROM_GGUF, "blk", "layers") or name


def _translate(name: str, table: dict[str, str], old_layers: str, new_layers: str) -> str | None:
    layer = re.fullmatch(rf"{old_layers}\.([0-9]+)\.(.+)", name)
    if layer is None:
        return table.get(name)
    return f"{new_layers}.{layer[1]}.{table[layer[2]]}" if layer[2] in table else None

"""A safetensors checkpoint's tensors, gathered into the weights that they encode.

Each format has a `_take` function. If a tensor holds a weight's values in that format, it takes
that tensor and its companions out of `stored`, and gives the weight with its name.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.weight import (
    LayoutError,
    Plain,
    Rearranged,
    Scaled,
    Shape,
    Transposed,
    Weight,
    look_up,
    scalar,
    unpack,
)
from dflash_forge.targets.quantization import GGML_BLOCKS, Quantization
from dflash_forge.targets.tensors import Reader

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CODEBOOK_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def gather_weights(tensors: Iterable[Stored], quantization: Quantization) -> dict[str, Weight]:
    """Read from the tensors, not from the config's lists of modules, whose names may be stale."""
    stored = {tensor.stored_name: tensor for tensor in tensors}
    weights: dict[str, Weight] = {}
    for name in list(stored):
        for take in (_take_gptq, _take_bitsandbytes, _take_scaled, _take_ggml):
            if name in stored and (found := take(name, stored, quantization)):
                weights[found[0]] = found[1]
    return {name: Plain(tensor) for name, tensor in stored.items()} | weights


def _take_scaled(
    name: str, stored: dict[str, Stored], quantization: Quantization
) -> tuple[str, Weight] | None:
    """FP8, compressed-tensors, ModelOpt and MXFP4: numbers in a weight's layout, and scales."""
    if name.endswith("_blocks") and (scales := name.replace("_blocks", "_scales")) in stored:
        return name.removesuffix("_blocks"), _gpt_oss(stored.pop(name), stored.pop(scales))
    weight, module = name.removesuffix("_packed"), name.rpartition(".")[0]
    # ModelOpt leaves the experts of gpt-oss and Llama 4 stacked as [experts, in, out].
    is_stack = f"{name}_weight_scale" in stored
    stem = f"{name}_weight" if is_stack else weight
    scales_names = (f"{stem}_scale", f"{weight}_scale_inv", f"{module}.scale")
    found = next((each for each in scales_names if each in stored and each != name), None)
    if found is None or not Plain(stored[name]).quantized or "_scale" in name.rpartition(".")[2]:
        return None
    numbers = stored.pop(name)
    if len(numbers.shape) < 2:
        raise LayoutError(f"{name} has a scale, but is no matrix")
    if is_stack and len(stored[found].shape) == 2:
        raise LayoutError(f"{found} may be by row or by column")
    scale = _scale(stored.pop(found), len(numbers.shape))
    values: Weight = Plain(numbers)
    if numbers.dtype == "U8":
        values = _Float4(numbers, dim=-2 if is_stack else -1)
    zero: Weight | int = 0
    if numbers.dtype == "I32":
        values = _packed_integers(module, numbers, scale, quantization)
        zero = 1 << (values.bits - 1)
    if zeros := stored.pop(f"{weight}_zero_point", None):
        zero = _zero_points(zeros, values, scale)
    groups = stored.pop(f"{weight}_g_idx", None)
    result = Scaled(values, scale, quantization.block_sizes, zero=zero, column_groups=groups)
    if overall := stored.pop(f"{stem}_scale_2", None):  # ModelOpt's
        result = Scaled(result, scalar(overall, len(result.shape)))
    elif overall := stored.pop(f"{weight}_global_scale", None):  # compressed-tensors'
        result = Scaled(result, _scale(overall, len(result.shape)), divide=True)
    elif isinstance(values, _Float4) and scale.stored.dtype == "F8_E4M3":
        raise LayoutError(f"the NVFP4 weight {name} has no weight_scale_2 or weight_global_scale")
    if smoothing := stored.pop(f"{module}.pre_quant_scale", None):  # of the input, so by column
        result = Scaled(result, Plain(smoothing, (1, smoothing.elements)))
    stored.pop(f"{weight}_shape", None)
    return weight, result


def _take_ggml(
    name: str, stored: dict[str, Stored], quantization: Quantization
) -> tuple[str, Weight] | None:
    """ModelOpt's [rows, blocks, bytes], where each block holds its own scales."""
    shape = stored[name].shape
    is_blocks = quantization.method == "modelopt" and stored[name].dtype == "U8" and len(shape) == 3
    if not (is_blocks and name.endswith(".weight") and (kind := GGML_BLOCKS.get(shape[-1]))):
        return None
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    from dflash_forge.targets.formats.gguf import gguf_numbers

    width = shape[1] * GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]
    return name, gguf_numbers(replace(stored.pop(name), dtype=kind, shape=(shape[0], width)))


def _scale(stored: Stored, dimensions: int) -> Plain:
    if stored.dtype == "U8":  # the MX formats store a power of two as its exponent
        stored = replace(stored, dtype="F8_E8M0")
    shape = stored.shape
    if dimensions == 2 and len(shape) == 4:  # ModelOpt's blocks: [rows, 1, columns, 1]
        shape = shape[::2]
    return Plain(stored, shape + (1,) * (dimensions - len(shape)))


def _packed_integers(
    module: str, words: Stored, scale: Weight, quantization: Quantization
) -> _PackedIntegers:
    """The header does not say how wide the integers are, and a config may mix widths."""

    def names_it(target: str) -> bool:
        if target.startswith("re:"):
            return bool(re.match(target.removeprefix("re:"), module))
        return target == module

    groups = sorted(quantization.integers, key=lambda group: not any(map(names_it, group.targets)))
    for group in groups:
        columns = words.shape[-1] * 32 // group.bits
        if group.size is None or scale.shape[-1] == -(-columns // group.size):
            return _PackedIntegers(words, group.bits)
    raise LayoutError(f"no group of its quantization_config fits {words.stored_name}")


def _zero_points(stored: Stored, values: Weight, scale: Weight) -> Weight:
    if not isinstance(values, _PackedIntegers):
        return Plain(stored, scale.shape)
    if stored.dtype != "I32" or len(scale.shape) != 2:
        raise LayoutError(f"the zero points {stored.stored_name} are not packed as its weight is")
    return _PackedRows(stored, values.bits, dim=0)


def _gpt_oss(blocks: Stored, scales: Stored) -> Weight:
    """Stored as [experts, out, blocks, 16 bytes]; transformers holds [experts, in, out]."""
    rows = replace(blocks, shape=(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1]))
    return Transposed(Scaled(_Float4(rows), _scale(scales, len(rows.shape))))


class _Float4(Weight):
    """Two E2M1 numbers to a byte, the first in the low half: NVFP4 and MXFP4."""

    def __init__(self, stored: Stored, dim: int = -1) -> None:
        shape = list(stored.shape)
        shape[dim] *= 2
        super().__init__(tuple(shape), stored)
        self.dim = dim

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        pairs = look_up(_float4_pairs(reader.device), reader.rows(self.parts[0], rows))
        return pairs.movedim(-1, self.dim).flatten(self.dim - 1, self.dim)


@cache
def _float4_pairs(device: torch.device) -> Tensor:
    values, octets = torch.tensor([*_E2M1, *(-value for value in _E2M1)]), torch.arange(256)
    return torch.stack([values[octets & 15], values[octets >> 4]], dim=1).to(device)


class _PackedIntegers(Weight):
    """Each row is a stream of unsigned integers in 32-bit words, lowest bits first."""

    def __init__(self, stored: Stored, bits: int) -> None:
        super().__init__((*stored.shape[:-1], stored.shape[-1] * 32 // bits), stored)
        self.bits = bits

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        return unpack(reader.rows(self.parts[0], rows), self.bits)


class _Columns(Weight):
    """A stored matrix, transposed. With `bits`, each column is such a stream."""

    def __init__(self, stored: Stored, bits: int | None = None) -> None:
        height, width = stored.shape
        super().__init__((width, height * 32 // bits if bits else height), stored)
        self.bits = bits

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        columns = reader.rows(self.parts[0], rows, dim=1).T.contiguous()
        return unpack(columns, self.bits) if self.bits else columns


class _PackedRows(Weight):
    """Streams that run across the rows, along `dim` of the stored matrix. `offset` is added.

    AWQ interleaves a word's eight rows: the even ones in its low half, the odd ones in its high.
    """

    def __init__(
        self, stored: Stored, bits: int, *, dim: int, offset: int = 0, interleaved: bool = False
    ) -> None:
        super().__init__((stored.shape[dim] * 32 // bits, stored.shape[1 - dim]), stored)
        self.bits, self.dim, self.offset, self.interleaved = bits, dim, offset, interleaved

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        def words(at: Tensor) -> Tensor:
            last = self.parts[0].shape[self.dim] - 1
            return reader.rows(self.parts[0], at.clamp(max=last), self.dim).movedim(self.dim, 1)

        if self.interleaved:
            rows = rows // 8 * 8 + rows % 2 * 4 + rows % 8 // 2
        starts = rows * self.bits
        values = words(starts // 32)
        if 32 % self.bits:  # an integer may go on in the next word
            values = values.long() & 0xFFFFFFFF | words(starts // 32 + 1).long() << 32
        octets = (values >> (starts % 32).int()).to(torch.uint8) + self.offset
        return (octets & ((1 << self.bits) - 1)).T.contiguous()


def _take_gptq(
    name: str, stored: dict[str, Stored], quantization: Quantization
) -> tuple[str, Weight] | None:
    """GPTQ and AWQ: packed integers stored [in, out], with a scale and a zero for each group.

    Shapes tell the two formats apart, and give the width, which may differ by module.
    """
    module, _, leaf = name.rpartition(".")
    if leaf != "qweight":
        return None
    words, zeros, scales, groups = (
        stored.pop(f"{module}.{part}", None) for part in ("qweight", "qzeros", "scales", "g_idx")
    )
    if not (words and zeros and scales) or {len(x.shape) for x in (words, zeros, scales)} != {2}:
        raise LayoutError(f"{name} lacks the qzeros and scales matrices of GPTQ and AWQ")
    count, outputs = scales.shape
    bits = zeros.shape[1] * 32 // max(outputs, 1)
    values: Weight
    if words.shape[1] == outputs and 2 <= bits <= 8:
        if quantization.zero_offset is None:
            raise LayoutError(f"its config does not tell how the zero points of {name} are stored")
        values = _Columns(words, bits)
        zero = _PackedRows(zeros, bits, dim=1, offset=quantization.zero_offset)
    else:
        values, zero = (_PackedRows(each, 4, dim=1, interleaved=True) for each in (words, zeros))
    if words.dtype != "I32" or values.shape[0] != outputs or zero.shape != (outputs, count):
        raise LayoutError(f"{name} is packed neither as GPTQ nor as AWQ's GEMM layout")
    sizes = quantization.block_sizes
    weight = Scaled(values, _Columns(scales), sizes, zero=zero, column_groups=groups)
    return f"{module}.weight", weight


class _Codebook(Weight):
    """Stored flat, two codes to a byte, the first in the high half. Scales may be coded too."""

    def __init__(self, codes: Stored, state: Stored, tables: dict[str, Stored]) -> None:
        self.codes, self.state, self.tables = codes, state, tables
        super().__init__((codes.nbytes * 2,), codes, *tables.values())
        self.quantized = True  # the codes may be stored under a float type

    def fitted(self, shape: Shape) -> Weight:
        if len(shape) != 2 or prod(shape) != prod(self.shape) or shape[1] % 2:
            return self
        matrix = copy(self)
        matrix.shape = shape
        return matrix

    @cached_property
    def _settings(self) -> Any:
        return json.loads(Reader("cpu").whole(self.state).numpy().tobytes())

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        stored = reader.in_place(self.codes).flatten().view(torch.uint8).view(self.shape[0], -1)
        octets = stored[rows.to(stored.device)].to(reader.device)
        table = {name: reader.whole(part) for name, part in self.tables.items()}
        values = look_up(table["quant_map"], torch.stack([octets >> 4, octets & 15], dim=-1))
        pairs = torch.arange(0, self.shape[1], 2, device=reader.device)
        blocks = (rows[:, None] * self.shape[1] + pairs) // self._settings["blocksize"]
        scales = table["absmax"][blocks]
        if "nested_absmax" in table:
            outer = table["nested_absmax"][blocks // self._settings["nested_blocksize"]]
            scales = look_up(table["nested_quant_map"], scales) * outer
            scales += self._settings["nested_offset"]
        return (values * scales[..., None]).flatten(1)


def _take_bitsandbytes(
    name: str, stored: dict[str, Stored], quantization: Quantization
) -> tuple[str, Weight] | None:
    """NF4 and FP4 codebooks, and 8-bit rows. QLoRA adapters name such a base."""
    module, _, leaf = name.rpartition(".")
    if leaf == "weight" and f"{module}.SCB" in stored:
        stored.pop(f"{module}.weight_format", None)
        largest = Rearranged(scalar(stored.pop(f"{module}.SCB"), 2), change=lambda x: x / 127)
        return name, Scaled(Plain(stored.pop(name)), largest)
    for kind in ("nf4", "fp4"):
        if state := stored.pop(f"{name}.quant_state.bitsandbytes__{kind}", None):
            present = [part for part in _CODEBOOK_PARTS if f"{name}.{part}" in stored]
            tables = {part: stored.pop(f"{name}.{part}") for part in present}
            if present not in (list(_CODEBOOK_PARTS), list(_CODEBOOK_PARTS[:2])):
                raise LayoutError(f"{name} lacks its absmax or its quant_map")
            return name, _Codebook(stored.pop(name), state, tables)
    return None

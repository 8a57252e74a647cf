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
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.numbers import (
    Float4,
    PackedIntegers,
    Plain,
    Scaled,
    look_up,
    scalar,
    unpack,
)
from dflash_forge.targets.formats.weight import (
    LayoutError,
    Reader,
    Rearranged,
    Shape,
    Transposed,
    Weight,
)
from dflash_forge.targets.quantization import Quantization

_CODEBOOK_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def gather_weights(tensors: Iterable[Stored], quantization: Quantization) -> dict[str, Weight]:
    """Read from the tensors, not from the config's lists of modules, whose names may be stale."""
    stored = {tensor.stored_name: tensor for tensor in tensors}
    weights: dict[str, Weight] = {}
    for name in list(stored):
        for take in (_take_gptq, _take_bitsandbytes, _take_scaled):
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
    scales_names = (f"{weight}_scale", f"{weight}_scale_inv", f"{module}.scale")
    found = next((each for each in scales_names if each in stored and each != name), None)
    if found is None or not Plain(stored[name]).quantized or "_scale" in name.rpartition(".")[2]:
        return None
    numbers = stored.pop(name)
    if len(numbers.shape) < 2:
        raise LayoutError(f"{name} has a scale, but is no matrix")
    scale = _scale(stored.pop(found), len(numbers.shape))
    values: Weight = Float4(numbers) if numbers.dtype == "U8" else Plain(numbers)
    zero: Weight | int = 0
    if numbers.dtype == "I32":
        values = _packed_integers(module, numbers, scale, quantization)
        zero = 1 << (values.bits - 1)
    if zeros := stored.pop(f"{weight}_zero_point", None):
        zero = _zero_points(zeros, values, scale)
    groups = stored.pop(f"{weight}_g_idx", None)
    result = Scaled(values, scale, quantization.block_sizes, zero=zero, column_groups=groups)
    if overall := stored.pop(f"{weight}_scale_2", None):  # ModelOpt's
        result = Scaled(result, scalar(overall, len(result.shape)))
    elif overall := stored.pop(f"{weight}_global_scale", None):  # compressed-tensors'
        result = Scaled(result, scalar(overall, len(result.shape)), divide=True)
    elif isinstance(values, Float4) and scale.stored.dtype == "F8_E4M3":
        raise LayoutError(f"the NVFP4 weight {name} has no weight_scale_2 or weight_global_scale")
    if smoothing := stored.pop(f"{module}.pre_quant_scale", None):  # of the input, so by column
        result = Scaled(result, Plain(smoothing, (1, smoothing.elements)))
    stored.pop(f"{weight}_shape", None)
    return weight, result


def _scale(stored: Stored, dimensions: int) -> Plain:
    if stored.dtype == "U8":  # the MX formats store a power of two as its exponent
        stored = replace(stored, dtype="F8_E8M0")
    shape = stored.shape
    if dimensions == 2 and len(shape) == 4:  # ModelOpt's blocks: [rows, 1, columns, 1]
        shape = shape[::2]
    return Plain(stored, shape + (1,) * (dimensions - len(shape)))


def _packed_integers(
    module: str, words: Stored, scale: Weight, quantization: Quantization
) -> PackedIntegers:
    """The header does not say how wide the integers are, and a config may mix widths."""

    def names_it(target: str) -> bool:
        if target.startswith("re:"):
            return bool(re.match(target.removeprefix("re:"), module))
        return target == module

    groups = sorted(quantization.integers, key=lambda group: not any(map(names_it, group.targets)))
    for group in groups:
        columns = words.shape[-1] * 32 // group.bits
        if group.size is None or scale.shape[-1] == -(-columns // group.size):
            return PackedIntegers(words, group.bits, (*words.shape[:-1], columns))
    raise LayoutError(f"no group of its quantization_config fits {words.stored_name}")


def _zero_points(stored: Stored, values: Weight, scale: Weight) -> Weight:
    if not isinstance(values, PackedIntegers):
        return Plain(stored, scale.shape)
    if stored.dtype != "I32" or len(scale.shape) != 2:
        raise LayoutError(f"the zero points {stored.stored_name} are not packed as its weight is")
    return PackedIntegers(stored, values.bits, scale.shape, dim=0)


def _gpt_oss(blocks: Stored, scales: Stored) -> Weight:
    """Stored as [experts, out, blocks, 16 bytes]; transformers holds [experts, in, out]."""
    rows = replace(blocks, shape=(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1]))
    return Transposed(Scaled(Float4(rows), _scale(scales, len(rows.shape))))


class _Columns(Weight):
    """A stored matrix, transposed. With `bits`, each column is a packed stream of integers."""

    quantized = True

    def __init__(self, stored: Stored, bits: int | None = None) -> None:
        self.parts, self.bits = (stored,), bits
        height, width = stored.shape
        self.shape = (width, height * 32 // bits if bits else height)

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        columns = reader.rows(self.parts[0], rows, dim=1).T.contiguous()
        return unpack(columns, self.bits) if self.bits else columns


class _GptqZeros(Weight):
    """Packed along the rows. The original format stores each zero minus one."""

    quantized = True

    def __init__(self, stored: Stored, bits: int, offset: int) -> None:
        self.parts, self.bits, self.offset = (stored,), bits, offset
        self.shape = (stored.shape[1] * 32 // bits, stored.shape[0])

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        starts, last = rows * self.bits, self.parts[0].shape[1] - 1
        low, high = (
            reader.rows(self.parts[0], word, dim=1).long() & 0xFFFFFFFF
            for word in (starts // 32, (starts // 32 + 1).clamp(max=last))
        )
        zeros = ((low | high << 32) >> starts % 32) + self.offset
        return (zeros & ((1 << self.bits) - 1)).T


class _AwqColumns(Weight):
    """Eight 4-bit columns to a word: the even ones in its low half, the odd ones in its high."""

    quantized = True

    def __init__(self, stored: Stored) -> None:
        self.parts, self.shape = (stored,), (stored.shape[1] * 8, stored.shape[0])

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        words = reader.rows(self.parts[0], rows // 8, dim=1)
        shifts = (rows % 8 // 2 * 4 + rows % 2 * 16).int()
        return (words >> shifts & 15).to(torch.uint8).T.contiguous()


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
    zero: Weight
    if words.shape[1] == outputs and 2 <= bits <= 8:
        values, zero = _Columns(words, bits), _GptqZeros(zeros, bits, quantization.zero_offset)
    else:
        values, zero = _AwqColumns(words), _AwqColumns(zeros)
    if words.dtype != "I32" or values.shape[0] != outputs or zero.shape != (outputs, count):
        raise LayoutError(f"{name} is packed neither as GPTQ nor as AWQ's GEMM layout")
    sizes = quantization.block_sizes
    return f"{module}.weight", Scaled(
        values, _Columns(scales), sizes, zero=zero, column_groups=groups
    )


class _Codebook(Weight):
    """Stored flat, two codes to a byte, the first in the high half. Scales may be coded too."""

    quantized = True

    def __init__(self, codes: Stored, state: Stored, tables: dict[str, Stored]) -> None:
        self.codes, self.state, self.tables = codes, state, tables
        self.parts, self.shape = (codes, *tables.values()), (codes.nbytes * 2,)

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

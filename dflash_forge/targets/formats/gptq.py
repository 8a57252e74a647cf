"""GPTQ and AWQ: packed integers stored [in, out], with a scale and a zero for each group."""

from __future__ import annotations

import torch
from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.numbers import unpack
from dflash_forge.targets.formats.scaled import Scaled
from dflash_forge.targets.formats.weight import LayoutError, Reader, Weight
from dflash_forge.targets.quantization import Quantization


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


def take_gptq(
    name: str, stored: dict[str, Stored], quantization: Quantization
) -> tuple[str, Weight] | None:
    """Shapes tell the two formats apart, and give the width, which may differ by module."""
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

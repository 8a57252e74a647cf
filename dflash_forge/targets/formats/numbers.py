"""Stored numbers, and their scales: floats of any width, and packed integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import prod

import torch
from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.weight import LayoutError, Reader, Shape, Weight
from dflash_forge.targets.tensors import FLOATS

_BYTE_FLOATS = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Plain(Weight):
    """One number to an element. `shape` views the stored ones differently."""

    def __init__(self, stored: Stored, shape: Shape | None = None) -> None:
        self.stored = stored if shape is None else replace(stored, shape=shape)
        self.shape, self.parts = self.stored.shape, (self.stored,)
        self.quantized = stored.dtype not in (*FLOATS, "I64", "BOOL")

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        values = reader.rows(self.stored, rows)
        if self.stored.dtype in _BYTE_FLOATS:
            return look_up(_byte_floats(self.stored.dtype, reader.device), values)
        return values

    def in_place(self, reader: Reader, dtype: torch.dtype) -> Tensor | None:
        if reader.device.type != "cpu" or FLOATS.get(self.stored.dtype) != dtype:
            return None
        return reader.in_place(self.stored)

    def read_into(self, result: Tensor, reader: Reader, rows: Tensor | None = None) -> Tensor:
        if rows is None and not self.quantized:
            return result.copy_(reader.in_place(self.stored))
        return super().read_into(result, reader, rows)

    def fitted(self, shape: Shape) -> Weight:
        """GGUF leaves out dimensions of size one."""
        same = [size for size in shape if size != 1] == [size for size in self.shape if size != 1]
        return Plain(self.stored, shape) if same and shape != self.shape else self


class Float4(Weight):
    """Two E2M1 numbers to a byte, the first in the low half: NVFP4 and MXFP4."""

    quantized = True

    def __init__(self, stored: Stored) -> None:
        self.parts, self.shape = (stored,), (*stored.shape[:-1], 2 * stored.shape[-1])

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        return look_up(_float4_pairs(reader.device), reader.rows(self.parts[0], rows)).flatten(-2)


class PackedIntegers(Weight):
    """Unsigned integers of `bits` bits, packed along `dim` into 32-bit words, lowest bits first."""

    quantized = True

    def __init__(self, stored: Stored, bits: int, shape: Shape, dim: int = -1) -> None:
        self.parts, self.bits, self.shape, self.dim = (stored,), bits, shape, dim

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        if self.dim == 0:
            words = reader.whole(self.parts[0]).T
            return unpack(words, self.bits).T[rows]
        return unpack(reader.rows(self.parts[0], rows), self.bits)[..., : self.shape[-1]]


def unpack(words: Tensor, bits: int) -> Tensor:
    """The little-endian bit stream along the last dimension, cut into bytes of `bits` bits."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([octets >> at & mask for at in range(0, 8, bits)], -1).flatten(-2)
    starts = torch.arange(octets.shape[-1] * 8 // bits, device=words.device) * bits
    following = (starts // 8 + 1).clamp(max=octets.shape[-1] - 1)
    pairs = octets[..., starts // 8].int() | octets[..., following].int() << 8
    return (pairs >> (starts % 8).int() & mask).to(torch.uint8)


def look_up(table: Tensor, octets: Tensor) -> Tensor:
    return table.index_select(0, octets.flatten().int()).view(*octets.shape, *table.shape[1:])


def scalar(stored: Stored, dimensions: int) -> Plain:
    """One number, or one for each entry of the first dimension, shaped to scale a weight."""
    return Plain(stored, (prod(stored.shape),) + (1,) * (dimensions - 1))


@cache
def _byte_floats(dtype: str, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(_BYTE_FLOATS[dtype]).float().to(device)


@cache
def _float4_pairs(device: torch.device) -> Tensor:
    values, octets = torch.tensor([*_E2M1, *(-value for value in _E2M1)]), torch.arange(256)
    return torch.stack([values[octets & 15], values[octets >> 4]], dim=1).to(device)


class Scaled(Weight):
    """`(values - zero) * scale`, where one scale and one zero serve a block of values."""

    def __init__(
        self,
        values: Weight,
        scale: Weight,
        block_sizes: Sequence[int] = (),
        *,
        zero: Weight | int = 0,
        column_groups: Stored | None = None,
        divide: bool = False,
    ) -> None:
        self.values, self.scale, self.zero = values, scale, zero
        self.column_groups, self.divide = column_groups, divide
        self.shape, self.quantized = values.shape, values.quantized
        self.parts = (*values.parts, *scale.parts)
        if isinstance(zero, Weight):
            self.parts += zero.parts
        if column_groups:
            self.parts += (column_groups,)
        self.block = _block(values.shape, scale, block_sizes)

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        values, blocks = self.values.decode(reader, rows).float(), rows // self.block[0]
        if self.column_groups is None and self.shape[-1] % self.block[-1] == 0:
            values = values.unflatten(-1, (-1, self.block[-1]))
        else:
            values = values[..., None]
        if isinstance(self.zero, Weight):
            values -= self._spread(self.zero, reader, blocks)
        elif self.zero:
            values -= self.zero
        scale = self._spread(self.scale, reader, blocks)
        return (values.div_(scale) if self.divide else values.mul_(scale)).flatten(-2)

    def _spread(self, by_block: Weight, reader: Reader, blocks: Tensor) -> Tensor:
        """Whole blocks along the last dimension are left to broadcasting."""
        spread = by_block.decode(reader, blocks).float()
        for dim in range(1, len(self.shape)):
            is_last = dim == len(self.shape) - 1
            if is_last and self.column_groups:
                spread = spread.index_select(dim, reader.whole(self.column_groups))
            elif not is_last or self.shape[dim] % self.block[dim]:
                spread = spread.repeat_interleave(self.block[dim], dim)
                spread = spread.narrow(dim, 0, self.shape[dim])
        return spread[..., None]


def _block(shape: Shape, scale: Weight, stated: Sequence[int]) -> Shape:
    """The last block may be partial, so a size that the config states comes before division."""
    block = []
    for size, count in zip(shape, scale.shape, strict=False):
        fitting = [
            each
            for each in (*stated, count and size // count)
            if each and -(-size // each) == count
        ]
        block += [size] if count == 1 else fitting[:1]
    if len(block) != len(shape) or len(scale.shape) != len(shape):
        name = scale.parts[0].stored_name
        raise LayoutError(f"{name} {list(scale.shape)} does not tile a weight of {list(shape)}")
    return tuple(block)

"""One weight of a target, not yet read: which stored tensors make it, and how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.cpu import widened_linear
from dflash_forge.targets.tensors import FLOATS, Reader

Shape = tuple[int, ...]

_BYTE_FLOATS = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_UNQUANTIZED = (*FLOATS, "I64", "BOOL")
# Values decoded at once: within a CPU's cache, and enough to keep a GPU busy.
CPU_PIECE, GPU_PIECE = 1 << 20, 1 << 24

PRODUCT_ROWS = 256  # of a piece; with these a CPU multiplies at its full rate


class LayoutError(Exception):
    """The stored tensors are not laid out in a way that we can decode. Its text says how."""


class Weight(ABC):
    """Formats are built by nesting: codes inside scales, inside a reordering, inside an adapter."""

    def __init__(self, shape: Shape, *sources: Weight | Stored | None) -> None:
        """`sources` are what it is made of. The first holds its values."""
        self.shape, self.quantized = shape, False
        parts: list[Stored] = []
        for source in filter(None, sources):
            if isinstance(source, Weight):
                parts += source.parts
                self.quantized |= source.quantized
            else:
                parts.append(source)
                self.quantized |= source.dtype not in _UNQUANTIZED
        self.parts: tuple[Stored, ...] = tuple(parts)

    @abstractmethod
    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        """These entries of the first dimension, in a tensor of their own and of any type."""

    def fitted(self, shape: Shape) -> Weight:
        """For a format that does not keep the shape in its header: this weight, in the model's."""
        return self

    def in_place(self, reader: Reader, dtype: torch.dtype) -> Tensor | None:
        """The stored values themselves, if they need neither decoding nor moving."""
        return None

    def read_or_map(self, reader: Reader, dtype: torch.dtype) -> Tensor:
        """Filling fresh memory can take as long as the product that follows."""
        mapped = self.in_place(reader, dtype)
        return self.read(reader, dtype) if mapped is None else mapped

    def pieces(
        self, reader: Reader, rows: Tensor | None = None, fewest_rows: int = 1
    ) -> Iterator[Tensor]:
        if rows is None:
            rows = torch.arange(self.shape[0], device=reader.device)
        values = CPU_PIECE if reader.device.type == "cpu" else GPU_PIECE
        for piece in rows.split(max(values // prod(self.shape[1:]), fewest_rows)):
            yield self.decode(reader, piece)

    def read(self, reader: Reader, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        result = torch.empty(shape, dtype=dtype, device=reader.device)
        start = 0
        for piece in self.pieces(reader, rows):
            result[start : start + len(piece)] = piece
            start += len(piece)
        return result


class Plain(Weight):
    """One number to an element. `shape` views the stored ones differently."""

    def __init__(self, stored: Stored, shape: Shape | None = None) -> None:
        self.stored = stored if shape is None else replace(stored, shape=shape)
        super().__init__(self.stored.shape, self.stored)

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        values = reader.rows(self.stored, rows)
        if self.stored.dtype in _BYTE_FLOATS:
            return look_up(_byte_floats(self.stored.dtype, reader.device), values)
        return values

    def in_place(self, reader: Reader, dtype: torch.dtype) -> Tensor | None:
        if reader.device.type != "cpu" or FLOATS.get(self.stored.dtype) != dtype:
            return None
        return reader.in_place(self.stored)

    def read(self, reader: Reader, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        if rows is not None or self.quantized:
            return super().read(reader, dtype, rows)
        result = torch.empty(self.shape, dtype=dtype, device=reader.device)
        return result.copy_(reader.in_place(self.stored))

    def fitted(self, shape: Shape) -> Weight:
        """GGUF leaves out dimensions of size one."""
        same = [size for size in shape if size != 1] == [size for size in self.shape if size != 1]
        return Plain(self.stored, shape) if same and shape != self.shape else self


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
        zeros = zero if isinstance(zero, Weight) else None
        super().__init__(values.shape, values, scale, zeros, column_groups)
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

    def fitted(self, shape: Shape) -> Weight:
        """AutoRound may pad each row to whole groups."""
        padding = self.shape[-1] - shape[-1]
        is_padded = self.shape[:-1] == shape[:-1] and 0 < padding < self.block[-1] < shape[-1]
        return Rearranged(self, columns=torch.arange(shape[-1])) if is_padded else self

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


class Rearranged(Weight):
    """The stored rows and columns that the indices name, in that order, then `change`d."""

    def __init__(
        self,
        stored: Weight,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
        change: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.stored, self.rows, self.columns, self.change = stored, rows, columns, change
        shape = stored.shape if rows is None else (len(rows), *stored.shape[1:])
        super().__init__(shape if columns is None else (*shape[:-1], len(columns)), stored)

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        if self.rows is not None:
            rows = self.rows.to(rows.device)[rows]
        values = self.stored.decode(reader, rows)
        if self.columns is not None:
            values = values.index_select(-1, self.columns.to(values.device))
        return self.change(values.float()) if self.change else values

    def fitted(self, shape: Shape) -> Weight:
        if shape == self.shape:
            return self
        return Rearranged(self.stored.fitted(shape), self.rows, self.columns, self.change)


class Transposed(Weight):
    """Each expert's matrix, transposed."""

    def __init__(self, stored: Weight) -> None:
        experts, rows, columns = stored.shape
        super().__init__((experts, columns, rows), stored)
        self.stored = stored

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        return self.stored.decode(reader, rows).mT


class GateAndUp(Weight):
    """Each expert's gate and up projections as one matrix: one after the other, or row by row."""

    def __init__(self, gate: Weight, up: Weight, *, interleaved: bool = False) -> None:
        self.halves, self.interleaved = (gate, up), interleaved
        super().__init__((gate.shape[0], gate.shape[1] + up.shape[1], *gate.shape[2:]), gate, up)

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        halves = [half.decode(reader, rows) for half in self.halves]
        return torch.stack(halves, dim=2 if self.interleaved else 1).flatten(1, 2)


class LazyWeight:
    """Stands where a module's parameter stood, so transformers' own forward code runs on it.

    A product is taken piece by piece, and a look-up decodes only the rows or the expert that it
    asks for. Any other use decodes the whole weight.
    """

    def __init__(
        self,
        weight: Weight,
        dtype: torch.dtype,
        device: torch.device,
        held: dict[Stored, Tensor] | None = None,
    ) -> None:
        self._weight, self._held = weight, held or {}
        self.dtype, self.device, self.shape = dtype, device, torch.Size(weight.shape)
        self.is_meta, self.is_cpu = False, device.type == "cpu"

    def decoded(self, rows: Tensor | None = None) -> Tensor:
        return self._weight.read(Reader(self.device, self._held), self.dtype, rows)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int) or (isinstance(index, Tensor) and index.dtype == torch.int64):
            rows = torch.as_tensor(index, device=self.device)
            return self.decoded(rows.flatten()).view(*rows.shape, *self.shape[1:])
        return self.decoded()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.decoded(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        def plain(value: Any) -> Any:
            return value.decoded() if isinstance(value, cls) else value

        if function is F.embedding:
            return args[1][args[0]]
        if function is F.linear and not kwargs and isinstance(args[1], cls):
            return args[1]._product(args[0], *args[2:])
        return function(*map(plain, args), **{k: plain(v) for k, v in (kwargs or {}).items()})

    def _product(self, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        reader = Reader(self.device, self._held)
        if (whole := self._weight.in_place(reader, self.dtype)) is not None:
            return F.linear(hidden, whole, bias)
        narrow = self._weight.in_place(reader, torch.bfloat16)
        if narrow is not None and self.dtype == torch.float32:
            return widened_linear(hidden, narrow, bias)
        # Each piece reads all of `hidden` again, which must not outweigh the piece itself.
        fewest = max(min(hidden.shape[:-1].numel(), PRODUCT_ROWS), 1)
        pieces = self._weight.pieces(reader, fewest_rows=fewest)
        product = torch.cat([F.linear(hidden, piece.to(self.dtype)) for piece in pieces], dim=-1)
        return product if bias is None else product + bias

"""FP8, compressed-tensors, ModelOpt and MXFP4: numbers in a weight's own layout, times scales."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.numbers import Float4, PackedIntegers, Plain, scalar
from dflash_forge.targets.formats.rearranged import Transposed
from dflash_forge.targets.formats.weight import LayoutError, Reader, Shape, Weight
from dflash_forge.targets.quantization import Quantization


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


def take_scaled(
    name: str, stored: dict[str, Stored], quantization: Quantization
) -> tuple[str, Weight] | None:
    """If `name` holds quantized numbers that have scales, take them all out of `stored`."""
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

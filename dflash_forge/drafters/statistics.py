"""What a tensor's values show, from one streamed read of them."""

from __future__ import annotations

from math import sqrt

import numpy as np

from dflash_forge.checkpoint import values
from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.checkpoint.values import Floats
from dflash_forge.core.progress import Progress

# Bytes per value and the lowest bit pattern that is not finite, for sign-and-magnitude floats.
_BIT_LAYOUTS = {
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F32": (4, 0x7F80_0000),
    "F64": (8, 0x7FF0_0000_0000_0000),
    "F8_E4M3": (1, 0x7F),
    "F8_E5M2": (1, 0x7C),
}
_INTEGERS = {"I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"}
# transformers' `initializer_range`, and the std that random test checkpoints are given.
_NORMAL_STDS = (0.02, 1.0)
_FEWEST_VALUES = 1024
_STANDARD_ERRORS = 4.5
_ROUNDING = 0.002  # what storing in FP8 or BF16 does to a standard deviation, at most


def oddities(name: str, tensor: Tensor) -> tuple[int, int, bool, str | None]:
    """The counts of NaN and of infinity, whether all is zero, and an untouched initialiser."""
    nan = inf = 0
    nonzero = False
    if tensor.dtype in _BIT_LAYOUTS:
        width, lowest_special = _BIT_LAYOUTS[tensor.dtype]
        for piece in values.iter_bytes(tensor):
            peak = _peak_bits(piece, width)
            nonzero = nonzero or peak > 0
            if peak >= lowest_special:
                decoded = values.decode(piece, tensor.dtype)
                nan, inf = nan + int(np.isnan(decoded).sum()), inf + int(np.isinf(decoded).sum())
    else:
        for decoded in values.iter_values(tensor):
            nonzero = nonzero or bool(decoded.any())
            nan, inf = nan + int(np.isnan(decoded).sum()), inf + int(np.isinf(decoded).sum())
    # Index tables, zero points and biases may hold nothing but zeros by design.
    zeros_are_normal = name.endswith("bias") or (tensor.dtype in _INTEGERS and not _is_weight(name))
    all_zero = tensor.elements > 0 and not nonzero and not zeros_are_normal
    untrained = _untrained(name, tensor) if nonzero and not (nan or inf) else None
    return nan, inf, all_zero, untrained


def _peak_bits(piece: values.Bytes, width: int) -> int:
    """The bit pattern of the largest magnitude, from two integer maxima and no conversion.

    Read as signed integers the largest is the largest positive float; read as unsigned, the
    most negative one.
    """
    magnitude = (1 << 8 * width - 1) - 1
    positive, negative = int(piece.view(f"<i{width}").max()), int(piece.view(f"<u{width}").max())
    return max(positive, negative & magnitude)


def _is_weight(name: str) -> bool:
    return name.endswith(("weight", "weight_packed", "codebook"))


def _untrained(name: str, tensor: Tensor) -> str | None:
    if not _is_weight(name) or tensor.dtype in _INTEGERS or tensor.elements < 2:
        return None
    sample = next(values.iter_rows(tensor))
    first = sample.flat[0]
    if first and (sample == first).all():
        constant = all((piece == first).all() for piece in values.iter_values(tensor))
        return f"constant {first:g}" if constant else None
    return _initializer_of(sample) if len(tensor.shape) == 2 else None


def tap_norms(tensors: dict[str, Tensor], anatomy: Anatomy) -> tuple[float | None, ...]:
    """The Frobenius norm of the columns of fc that read each tap; empty if fc is packed."""
    fc = tensors.get("fc.weight") or tensors.get("encoder.fc.weight")
    if fc is None or anatomy.geometry is None or fc.dtype in _INTEGERS or len(fc.shape) != 2:
        return ()
    taps = anatomy.geometry.num_taps
    if not fc.elements or fc.shape[1] % taps:
        return ()
    scales = _block_scales(tensors, fc)
    sums, first_row = np.zeros(taps), 0
    with np.errstate(all="ignore"):
        for rows in values.iter_rows(fc):
            if scales is not None:
                down = (first_row + np.arange(len(rows))) // _block(fc.shape[0], len(scales))
                across = _block(fc.shape[1], scales.shape[1])
                rows *= scales[down].repeat(across, axis=1)[:, : fc.shape[1]]
            by_tap = rows.reshape(len(rows), taps, 1, -1)
            sums += (by_tap @ by_tap.swapaxes(2, 3)).sum(axis=(0, 2, 3))
            first_row += len(rows)
    return tuple(float(norm) if np.isfinite(norm) else None for norm in np.sqrt(sums))


def _block_scales(tensors: dict[str, Tensor], fc: Tensor) -> Floats | None:
    """The scales of an FP8 fc as a grid: one for the tensor, for each row, or for each block."""
    scale = tensors.get("fc.weight_scale") or tensors.get("fc.weight_scale_inv")
    if scale is None or not scale.elements or not fc.dtype.startswith("F8_"):
        return None
    return values.read_values(scale).reshape(scale.shape[0] if scale.shape else 1, -1)


def _block(length: int, blocks: int) -> int:
    """The shapes give only the number of blocks; their length is a power of two if one fits."""
    even = -(-length // blocks)
    power = 1 << (even - 1).bit_length()
    return power if -(-length // power) == blocks else even


def _initializer_of(rows: Floats) -> str | None:
    """The initialiser that these rows cannot be told from, if there is one.

    Training moves the spread of a matrix, fattens its tails and makes its rows differ in
    length. Only a sample that shows none of the three counts as untouched.
    """
    count, fan_in = rows.size, rows.shape[1]
    if count < _FEWEST_VALUES:
        return None
    with np.errstate(all="ignore"):
        squares = np.square(rows)
        variance = float(squares.mean())
    if not 0 < variance < 1e6:
        return None
    # Each initialiser with its standard deviation and its kurtosis.
    candidates = [(f"normal(0, {std:g})", std, 3.0) for std in _NORMAL_STDS]
    candidates.append(("torch.nn.Linear's uniform default", 1 / sqrt(3 * fan_in), 1.8))
    slack = _STANDARD_ERRORS / sqrt(count)
    for name, std, kurtosis in candidates:
        if (
            abs(sqrt(variance) / std - 1) < slack / sqrt(2) + _ROUNDING
            and abs(float(rows.mean())) < slack * std
            and abs(float(np.square(squares).mean()) / variance**2 - kurtosis) < slack * sqrt(24)
            and _rows_are_alike(squares, variance, kurtosis)
        ):
            return name
    return None


def _rows_are_alike(squares: Floats, variance: float, kurtosis: float) -> bool:
    height, width = squares.shape
    expected = (kurtosis - 1) * variance**2 / width
    return bool(squares.mean(axis=1).var() < expected * (1 + 2 * _STANDARD_ERRORS / sqrt(height)))


def differing_rows(own: Tensor, theirs: Tensor, progress: Progress) -> list[int]:
    """Rounding to the drafter's type is no difference, since trainers cast what they copy."""
    count, width = own.shape
    step = max(values.PIECE_ELEMENTS // width, 1)
    pieces = (values.iter_bytes(each, size=step * each.nbytes // count) for each in (own, theirs))
    rows: list[int] = []
    for done, first, second in zip(range(0, count, step), *pieces, strict=True):
        if own.dtype != theirs.dtype:
            second = values.encode(values.decode(second, theirs.dtype), own.dtype)
        differs = (first != second).reshape(-1, own.nbytes // count).any(axis=1)
        rows += (done + np.flatnonzero(differs)).tolist()
        progress("Comparing with the target's table", done + len(differs), count)
    return rows

"""Whether a matrix still has the statistics of a freshly initialised one."""

from __future__ import annotations

from math import sqrt

import numpy as np

from dflash_forge.checkpoint.values import Floats

# transformers' `initializer_range`, and the std that random test checkpoints are given.
_NORMAL_STDS = (0.02, 1.0)
_FEWEST_VALUES = 1024
_STANDARD_ERRORS = 4.5
_ROUNDING = 0.002  # what storing in FP8 or BF16 does to a standard deviation, at most


def initializer_of(rows: Floats) -> str | None:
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

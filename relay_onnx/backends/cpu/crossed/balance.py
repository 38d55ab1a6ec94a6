"""Weights scaled by powers of two, so that every row and column has a root mean square near 1."""

from typing import NamedTuple

import numpy as np

from relay_onnx.core.dtypes import FLOAT32, FLOAT64, Array

_WEAKEST_ROW = 1 / 4
"""If none is weaker, the rows stay as they are, and products with one left operand can share its scaling."""

_WIDEST_EXPONENT = 100
_NEGLIGIBLE = 2.0**-16
_MOST_NEGLIGIBLE = 1 / 4096
_MOST_NEGLIGIBLE_IN_COLUMN = 1 / 32


class Balanced(NamedTuple):
    """The original is exactly `weights * row_scales[:, None] * column_scales`. What is all zeros has a scale of 0."""

    weights: Array
    row_scales: Array | None
    column_scales: Array


def balance(weights: Array) -> Balanced | None:
    """Of [*taps, rows, columns]. None if they have zeros by design, as a filter bank or a selection has.

    Such a zero keeps a large input out of a small result, and a crossed product would let its rounding through.
    """
    try:
        with np.errstate(under="raise"):
            return _balance(weights)
    except FloatingPointError:  # the scaling would round a subnormal weight
        return None


def _balance(weights: Array) -> Balanced | None:
    taps = weights.reshape(-1, *weights.shape[-2:])
    column_scales = _scales(taps, "c")
    if column_scales is None:
        return None
    taps = taps * _inverse(column_scales)
    row_scales = _scales(taps, "r")
    if row_scales is None:
        return None
    has_weak_rows = row_scales.min() < _WEAKEST_ROW
    if has_weak_rows:
        taps *= _inverse(row_scales)[:, None]
    if not _is_dense(taps, row_scales != 0, column_scales != 0):
        return None
    return Balanced(taps.reshape(weights.shape), row_scales if has_weak_rows else None, column_scales)


def _scales(taps: Array, axis: str) -> Array | None:
    """For each "r"ow or "c"olumn. None if one is not finite, or is near the ends of float32's range."""
    squares = np.einsum(f"trc,trc->{axis}", taps, taps, dtype=FLOAT64)
    means = squares * (squares.size / taps.size)
    exponents = np.rint(np.log2(np.where(means == 0, 1, means)) / 2)
    if not (np.abs(exponents) <= _WIDEST_EXPONENT).all():
        return None
    return np.where(means == 0, 0, np.exp2(exponents)).astype(FLOAT32)


def _inverse(scales: Array) -> Array:
    return np.asarray(1 / np.where(scales == 0, 1, scales))


def _is_dense(taps: Array, live_rows: Array, live_columns: Array) -> bool:
    is_negligible = (taps < _NEGLIGIBLE) & (taps > -_NEGLIGIBLE)
    counts = np.count_nonzero(is_negligible[:, live_rows], axis=(0, 1))[live_columns]
    if counts.size == 0:
        return False
    shares = counts / (len(taps) * np.count_nonzero(live_rows))
    return bool(shares.mean() <= _MOST_NEGLIGIBLE and shares.max() <= _MOST_NEGLIGIBLE_IN_COLUMN)

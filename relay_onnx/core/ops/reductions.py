"""Operations along axes: reductions, running totals and sorting."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dtypes import BOOL, INT64, Array, DType
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.checks import require
from relay_onnx.core.ops.elementwise import equal, isnan, narrowed, where, widened
from relay_onnx.core.ops.shape import axes_of, axis_of, full, iota, moveaxis, squeeze
from relay_onnx.core.primitive import Primitive, composite, same_type

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_DIM_UFUNCS = _UFUNCS | {"max": np.frompyfunc(dims.maximum, 2, 1), "min": np.frompyfunc(dims.minimum, 2, 1)}


def identity_element(op: str, dtype: DType) -> Any:
    """What reducing no elements gives."""
    least, greatest = dtypes.extremes(dtype)
    return {"sum": 0, "prod": 1, "max": least, "min": greatest}[op]


def _reduced_type(x: Value, *, axes: tuple[int, ...], **_: Any) -> TensorType:
    return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)


def _total_dtype(op: str, x: Array) -> DType:
    """NumPy adds pairwise only along the last axis, and never in a running sum."""
    return dtypes.FLOAT64 if op == "sum" and x.dtype.kind == "f" else x.dtype


def _reduce_array(x: Array, *, op: str, axes: tuple[int, ...]) -> Any:
    return _UFUNCS[op].reduce(x, axes, _total_dtype(op, x), keepdims=True, initial=identity_element(op, x.dtype))


def _reduce_dims(x: Array, *, op: str, axes: tuple[int, ...]) -> Array:
    for axis in axes:
        x = _DIM_UFUNCS[op].reduce(x, axis, keepdims=True)
    return x


REDUCE = Primitive("reduce", _reduced_type, _reduce_array, _reduce_dims)
"""sum, prod, max or min; the axes remain with size 1. NaN wins in max and min."""

CUMULATIVE = Primitive(
    "cumulative", same_type, lambda x, op, axis: _UFUNCS[op].accumulate(x, axis, _total_dtype(op, x))
)
"""An inclusive running sum or prod."""

ARGSORT = Primitive("argsort", lambda x: TensorType(x.shape, INT64), lambda x: np.argsort(x, -1, kind="stable"))
"""The order of the last axis: ascending, stable, with NaN last."""


def computable(x: Value) -> Value:
    return x.astype(dtypes.UINT8) if x.dtype == BOOL else widened(x)


def reduce(op: str, x: Value, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Value:
    """`op` is sum, prod, max or min. None means every axis."""
    axes = axes_of(range(x.rank) if axes is None else axes, x.rank)
    long_axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    if any(x.shape[axis] == 0 for axis in axes):
        x = full(_reduced_type(x, axes=axes).shape, identity_element(op, x.dtype), x.dtype)
    elif long_axes:
        x = narrowed(REDUCE(computable(x), op=op, axes=long_axes), x.dtype)
    return x if keepdims else squeeze(x, axes)


def _mean(x: Value, *, axes: tuple[int, ...]) -> Value:
    return reduce("sum", x, axes, keepdims=True) / dims.product(x.shape[axis] for axis in axes)


MEAN = composite(_reduced_type)(_mean)


def mean(x: Value, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Value:
    axes = axes_of(range(x.rank) if axes is None else axes, x.rank)
    if axes and dtypes.is_float(x.dtype):
        x = narrowed(MEAN(widened(x), axes=axes), x.dtype)
    elif axes:
        wide = x if x.dtype == dtypes.UINT64 else x.astype(INT64)  # the sum may not fit where the mean does
        x = _mean(wide, axes=axes).astype(x.dtype)
    return x if keepdims else squeeze(x, axes)


@composite(lambda x, op, axis: TensorType(_reduced_type(x, axes=(axis,)).shape, INT64))
def _arg_reduce(x: Value, *, op: str, axis: int) -> Value:
    wins = equal(x, reduce(op, x, axis, keepdims=True))
    if x.dtype.kind == "f":
        wins |= isnan(x)
    return reduce("min", where(wins, iota(x.shape[axis], axis, x.rank), x.shape[axis]), axis, keepdims=True)


ARG_REDUCE = _arg_reduce


def arg_reduce(op: str, x: Value, axis: int, keepdims: bool = False) -> Value:
    """The first position of the max or min, or of a NaN if there is one."""
    axis = axis_of(axis, x.rank)
    require(dims.less(0, x.shape[axis]), f"an empty axis has no arg{op}")
    positions = ARG_REDUCE(computable(x), op=op, axis=axis)
    return positions if keepdims else squeeze(positions, axis)


def cumulative(op: str, x: Value, axis: int) -> Value:
    return narrowed(CUMULATIVE(computable(x), op=op, axis=axis_of(axis, x.rank)), x.dtype)


def argsort(x: Value, axis: int = -1) -> Value:
    """Ascending and stable, with NaN last."""
    return moveaxis(ARGSORT(moveaxis(computable(x), axis, -1)), -1, axis)

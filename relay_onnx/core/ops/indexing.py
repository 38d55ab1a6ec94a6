"""Reading and writing at positions that tensors give."""

from collections.abc import Sequence

import numpy as np

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import BOOL, INT64, Array
from relay_onnx.core.graph import Value
from relay_onnx.core.ops.checks import as_size, check
from relay_onnx.core.ops.elementwise import cast, isnan, maximum, minimum, narrowed, where
from relay_onnx.core.ops.reductions import cumulative, identity_element, reduce
from relay_onnx.core.ops.shape import as_value, axis_of, broadcast_to, full, iota, take
from relay_onnx.core.primitive import Primitive, composite, same_type
from relay_onnx.errors import ModelError

_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter_array(x: Array, rows: Array, updates: Array, *, op: str, replaces_nan: bool = False) -> Array:
    result = x.copy()
    if op == "set":
        result[rows.astype(np.int64)] = updates
    elif replaces_nan:
        for row, update in zip(rows, updates, strict=True):
            result[row] = np.where(np.isnan(result[row]), update, _COMBINERS[op](result[row], update))
    else:
        _COMBINERS[op].at(result, rows, updates)
    return result


SCATTER = Primitive(
    "scatter",
    same_type,
    _scatter_array,
    lambda x, rows, updates, op, **_: (
        _scatter_array(x, rows, updates, op=op) if op == "set" and dims.is_static(rows) else None
    ),
)
"""A copy of x[N, W] in which updates[M, W] are set or combined (add, mul, max, min) at rows[M], in order.

The rows are int64 and in range. With `replaces_nan`, which only backends give, it is `scatter_extreme`.
"""


@composite(same_type)
def scatter_extreme(x: Value, rows: Value, updates: Value, *, op: str) -> Value:
    """SCATTER by max or min as onnxruntime has it: a NaN replaces an element, and the next update replaces the NaN."""
    neutral = identity_element(op, x.dtype)
    turns = iota(rows.size)[:, None]
    last_nan = SCATTER(full(x.shape, -1, INT64), rows, where(isnan(updates), turns, -1), op="max")
    kept = where(isnan(x) | (last_nan >= 0), neutral, x)
    later = where(turns > take(last_nan, rows), updates, neutral)
    latest = SCATTER(x, rows, updates, op="set")
    return where(isnan(latest), latest, SCATTER(kept, rows, later, op=op))


def position(indices: Value, size: Dim) -> Value:
    """Indices as ONNX has them, where negative ones count from the end, as checked int64 positions."""
    if not dtypes.is_integer(indices.dtype):
        raise ModelError(f"indices must be integers, not {indices.dtype.name}")
    indices = cast(indices, INT64)
    check((indices >= -size) & (indices < size), "an index is out of range for a dim of ", size)
    return where(indices < 0, indices + size, indices)


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    """`take` for indices as ONNX has them."""
    return take(x, position(indices, x.shape[axis_of(axis, x.rank)]), axis)


def _offsets(positions: Sequence[Value], shape: Sequence[Dim]) -> Value:
    offsets = as_value(0, INT64)
    for along, size in zip(positions, shape, strict=False):
        offsets = offsets * size + along
    return offsets


def index(x: Value, positions: Sequence[Value]) -> Value:
    """NumPy's `x[p0, p1, ...]` for in-range int64 positions along the leading axes, which broadcast together."""
    count = len(positions)
    return take(x.reshape(dims.product(x.shape[:count]), *x.shape[count:]), _offsets(positions, x.shape))


def index_update(x: Value, positions: Sequence[Value], updates: Value, op: str = "set") -> Value:
    """A copy of x with `x[p0, p1, ...]` set to the updates, or combined with them by add, mul, max or min."""
    if op != "set" and (x.dtype == BOOL or dtypes.is_half(x.dtype)):
        wide = dtypes.INT32 if x.dtype == BOOL else dtypes.FLOAT32
        return narrowed(index_update(cast(x, wide), positions, cast(updates, wide), op), x.dtype)
    if updates.dtype != x.dtype:
        raise ModelError(f"cannot update {x.dtype.name} data with {updates.dtype.name}")
    leading = x.shape[: len(positions)]
    trailing = x.shape[len(positions) :]
    height = dims.product(leading)
    width = dims.product(trailing)
    rows = _offsets(positions, leading)
    updates = broadcast_to(updates, rows.shape + trailing).reshape(rows.size, width)
    if updates.size == 0 or x.size == 0:
        return x
    rows = maximum(minimum(rows, height - 1), 0).reshape(rows.size)
    scatter = scatter_extreme if op in ("max", "min") and x.dtype.kind == "f" else SCATTER
    return scatter(x.reshape(height, width), rows, updates, op=op).reshape(*x.shape)


def positions_along(indices: Value, axis: int) -> list[Value]:
    """The positions for `index` that pick `indices` along one axis and go straight through the others."""
    axis = axis_of(axis, indices.rank)
    return [indices if other == axis else iota(size, other, indices.rank) for other, size in enumerate(indices.shape)]


def true_positions(mask: Value) -> Value:
    """Where a boolean tensor is true, as increasing flat positions. Their number is a new symbol."""
    mask = mask.reshape(mask.size)
    if mask.const is not None:
        return as_value(np.flatnonzero(mask.const), INT64)
    ones = cast(mask, INT64)
    count = as_size(reduce("sum", ones))
    slots = where(mask, cumulative("sum", ones, 0) - 1, count)  # the false ones land in a spare slot
    return index_update(full([count + 1], 0, INT64), [slots], iota(mask.size))[:count]

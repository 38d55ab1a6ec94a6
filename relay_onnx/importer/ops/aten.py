"""The PyTorch operators that its exporter leaves as ATen nodes. Arguments are in the order of PyTorch's schemas."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.core.dtypes import FLOAT64, INT64
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.calling import NodeInfo, call
from relay_onnx.importer.operands import static_scalar
from relay_onnx.importer.ops.data_dependent import nonzero
from relay_onnx.importer.ops.generators import arange
from relay_onnx.importer.ops.shapes import reshape
from relay_onnx.importer.registry import Converter, converter

_SCALAR_TYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def _size(x: Value, dim: Value | None = None) -> Value:
    return ops.shape_of(x) if dim is None else ops.gather(ops.shape_of(x), dim.reshape())


def _arange(*arguments: Value) -> Value:
    """One to three bounds, which may be followed by the dtype, the layout, the device and whether to pin memory."""
    bounds, options = (arguments, ()) if len(arguments) <= 3 else (arguments[:-4], arguments[-4:])
    if not 1 <= len(bounds) <= 3:
        raise ModelError(f"arange cannot take {len(arguments)} arguments")
    is_float = any(dtypes.is_float(bound.dtype) for bound in bounds)
    dtype = dtypes.FLOAT32 if is_float else INT64
    if options and options[0] is not None:
        dtype = np.dtype(_SCALAR_TYPES[static_scalar(options[0], "the dtype")])
    zero = ops.constant(0)
    one = ops.constant(1)
    given = (zero, *bounds, one) if len(bounds) == 1 else (*bounds, one)[:3]
    return arange(*(bound.reshape().astype(FLOAT64 if is_float else INT64) for bound in given)).astype(dtype)


def _reshape(x: Value, shape: Value) -> Value:
    return reshape(x, shape, allowzero=1)


def _index_put(x: Value, *arguments: Value | None, accumulate: int | None = None) -> Value:
    """NumPy's `x[indices] = values`, where an omitted index is a `:`."""
    *indices, values, flag = arguments if accumulate is None else (*arguments, ops.constant(accumulate))
    if values is None or flag is None:
        raise ModelError("index_put needs its values, and whether to accumulate")
    positions = _positions_by_axis(x, indices)
    indexed = list(positions)
    others = [axis for axis in range(x.rank) if axis not in positions]
    if not indexed:
        raise ModelError("index_put needs an index")
    # The dims of the indices take the place of the indexed axes if those are adjacent, and otherwise come first.
    place = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    chosen = ops.broadcast_shapes(*(position.shape for position in positions.values()))
    rest = [x.shape[axis] for axis in others]
    values = ops.broadcast_to(values, [*rest[:place], *chosen, *rest[place:]])
    end = place + len(chosen)
    values = values.transpose(*range(place, end), *range(place), *range(end, values.rank))
    op = "add" if static_scalar(flag, "accumulate") else "set"
    updated = ops.index_update(x.transpose(*indexed, *others), list(positions.values()), values, op)
    return updated.transpose(*map([*indexed, *others].index, range(x.rank)))


def _positions_by_axis(x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """A mask, which in PyTorch is bool or uint8, stands for its true positions along as many axes as it has."""
    positions: list[Value | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (dtypes.BOOL, dtypes.UINT8)
        sizes = x.shape[len(positions) :]
        if len(sizes) < (index.rank if index is not None and is_mask else 1):
            raise ModelError(f"there are too many indices for {x.type}")
        if index is None:
            positions.append(None)
        elif is_mask:
            positions.extend(nonzero(ops.with_shape(index, sizes[: index.rank], "a mask and the axes that it indexes")))
        else:
            positions.append(ops.position(index, sizes[0]))
    return {axis: position for axis, position in enumerate(positions) if position is not None}


def _embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: Value | None = None,
    mode: Value | None = None,
    sparse: Value | None = None,
    per_sample_weights: Value | None = None,
    include_last_offset: Value | None = None,
    padding_idx: Value | None = None,
) -> tuple[Value, ...]:
    """The bags, and for the backward pass: the bag of each index, the size of each bag, and the rows that won."""
    reduction = ("sum", "mean", "max")[0 if mode is None else static_scalar(mode, "the mode")]
    indices = indices.reshape(indices.size).astype(INT64)
    offsets = offsets.astype(INT64)
    length = indices.size
    (height, _) = table.shape
    ends = ops.concat([offsets[1:], ops.constant([length])])
    ops.check(
        ops.equal(offsets[:1], 0) & (offsets <= ends), "the offsets must rise from 0, and stay within the indices"
    )
    has_last = include_last_offset is not None and static_scalar(include_last_offset, "include_last_offset")
    count = ops.as_size(offsets.size - int(has_last), "the number of bags")

    starts = ops.index_update(ops.full([length + 1], 0, INT64), [offsets], ops.constant(1), "add")
    bags = ops.cumulative("sum", starts, 0)[:length] - 1
    slots = bags if padding_idx is None else ops.where(ops.equal(indices, padding_idx.reshape()), count, bags)

    def per_bag(op: str, values: Value, initial: Any) -> Value:
        """Padding, and what follows the last offset, lands in a spare bag."""
        totals = ops.full([count + 1, *values.shape[1:]], initial, values.dtype)
        return ops.index_update(totals, [slots], values, op)[:count]

    rows = ops.gather(table, indices)
    if per_sample_weights is not None:
        rows *= per_sample_weights.reshape(length, 1)
    sizes = per_bag("add", ops.full([length], 1, INT64), 0)
    if reduction != "max":
        divisor = ops.maximum(sizes, 1)[:, None].astype(rows.dtype) if reduction == "mean" else 1
        return per_bag("add", rows, 0) / divisor, bags, sizes, ops.full([count], 0, INT64)
    peaks = per_bag("max", rows, dtypes.extremes(rows.dtype)[0])
    is_filled = sizes[:, None] > 0
    winners = per_bag("min", ops.where(ops.equal(rows, ops.take(peaks, slots)), indices[:, None], height), height)
    return ops.where(is_filled, peaks, 0), bags, sizes, ops.where(is_filled, winners, 0)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "arange": _arange,
    "embedding_bag": _embedding_bag,
    "index_put": _index_put,
    "reshape": _reshape,
    "size": _size,
}


@converter("ATen")
@converter("ATen", domain="org.pytorch.aten")
def aten(*inputs: Value | None, operator: str, node: NodeInfo, overload_name: str = "", **attributes: Any) -> list[Any]:
    function = _OPERATORS.get(operator.removeprefix("aten::"))
    if function is None:
        raise UnsupportedError(f"the ATen operator {operator!r} is not supported; these are: {', '.join(_OPERATORS)}")
    return call(Converter(function, since=1, until=None, widen=False), None, node, inputs, attributes, {})

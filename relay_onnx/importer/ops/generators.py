"""Operators that make a tensor from attributes, sizes or positions."""

from collections.abc import Sequence
from typing import Any

import onnx

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT64, STRING, Array
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.operands import sizes
from relay_onnx.importer.ops.maths import sign
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of

_RANGE_LIMIT = 2**61
"""Within this, computing the length of a range cannot overflow."""

_CONSTANT_FORMS = {
    "value": None,
    "sparse_value": None,
    "value_int": INT64,
    "value_ints": INT64,
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_string": STRING,
    "value_strings": STRING,
}


@converter("Constant")
def constant(**attributes: Any) -> Value:
    match list(attributes.items()):
        case [(form, elements)] if form in _CONSTANT_FORMS:
            return ops.constant(elements, _CONSTANT_FORMS[form])
    given = " and ".join(attributes) or "none"
    raise ModelError(f"it must have exactly one of the attributes {', '.join(_CONSTANT_FORMS)}, but has {given}")


@converter("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = ops.constant(0, FLOAT32) if value is None else ops.constant(value).reshape()
    return ops.broadcast_to(fill, sizes(shape, "the shape"))


@converter("ConstantFill", widen=False)
def constant_fill(
    x: Value | None = None,
    *,
    value: float = 0.0,
    dtype: int = onnx.TensorProto.FLOAT,
    shape: Sequence[int] = (),
    input_as_shape: int = 0,
    extra_shape: Sequence[int] = (),
) -> Value:
    """An experimental operator of the first opsets, which early exporters wrote."""
    if (x is None and input_as_shape) or (x is not None and shape):
        raise ModelError("the shape must come from either the input or the attribute `shape`")
    leading = sizes(ops.constant(shape, INT64) if x is None else x if input_as_shape else ops.shape_of(x), "the shape")
    return ops.full([*leading, *map(ops.as_size, extra_shape)], value, dtype_of(dtype))


def _diagonals(x: Value) -> Value:
    """For each place in the last two axes, how far above the main diagonal it lies."""
    return ops.iota(x.shape[-1]) - ops.iota(x.shape[-2], 0, 2)


@converter("EyeLike", widen=False)
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    if x.rank != 2:
        raise ModelError(f"the input must be a matrix, but is {x.type}")
    return ops.equal(_diagonals(x), k).astype(x.dtype if dtype is None else dtype_of(dtype))


@converter("Trilu", widen=False)
def trilu(x: Value, k: Value | None = None, *, upper: int) -> Value:
    if x.rank < 2:
        raise ModelError(f"the input must have rank 2 or more, but is {x.type}")
    last = 0 if k is None else k.reshape()
    return ops.where(_diagonals(x) >= last if upper else _diagonals(x) <= last, x, zero_like(x))


def zero_like(x: Value) -> Value:
    """The scalar that fills in by default."""
    return ops.constant("" if x.dtype == STRING else 0, x.dtype)


@converter("OneHot", widen=False)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, node: NodeInfo) -> Value:
    classes = ops.as_size(depth, "the depth")
    indices = ops.expand_dims(indices.astype(INT64), axis)
    if node.opset >= 11:
        indices = ops.where(indices < 0, indices + classes, indices)
    off, on = values.reshape(2)
    return ops.where(ops.equal(indices, ops.iota(classes, axis, indices.rank)), on, off)


@converter("Range", widen=False)
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = onnx.TensorProto.FLOAT) -> Value:
    dtype = start.dtype
    bounds = [_as_integer(bound) for bound in (start, limit, delta)]
    if all(bound.dtype == INT64 for bound in bounds):
        start, limit, delta = (bound.reshape() for bound in bounds)
        ops.check(~ops.equal(delta, 0), "the delta must not be zero")
        for bound in (start, limit, delta):
            if dtype == INT64 and bound.dims is None:
                is_safe = (bound >= -_RANGE_LIMIT) & (bound <= _RANGE_LIMIT)
                ops.check(is_safe, "the start, the limit and the delta must be within 2**61 of zero")
        count = (ops.maximum((limit - start) * sign(delta), 0) + abs(delta) - 1) / abs(delta)
    else:
        wide = dtype_of(stash_type) if dtypes.is_half(dtype) else dtype
        if not dtypes.is_float(wide):
            raise ModelError(f"the operands must have one dtype, but are {start.type}, {limit.type} and {delta.type}")
        start, limit, delta = (bound.reshape().astype(wide) for bound in (start, limit, delta))
        steps = ops.ceil((limit - start).astype(FLOAT64) / delta.astype(FLOAT64))
        ops.check((abs(delta) > 0) & (steps <= dims.MAX_SIZE), "the range must be finite, and its delta not zero")
        count = ops.maximum(steps, 0)
    return (ops.iota(ops.as_size(count, "the length of the range")).astype(start.dtype) * delta + start).astype(dtype)


def _as_integer(x: Value) -> Value:
    """As int64 if it is certainly whole. A range up to a dim that was cast to float then has that dim's length."""
    if (node := x.made_by("cast")) and node.inputs[0].dims is not None and x.dtype in (FLOAT32, FLOAT64):
        x = node.inputs[0]
    number = None if x.const is None else float(x.const.item())
    is_whole = number is not None and number.is_integer() and abs(number) <= dims.MAX_SIZE
    return x.astype(INT64) if is_whole or dtypes.is_integer(x.dtype) else x

"""Readers of the operators that make tensors or move their elements."""

import itertools
from typing import Any

import numpy as np

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.dialects.relay.readers.table import dim_of, dims_of, ints, reads

_COMBINERS = {"update": "set", "add": "add", "mul": "mul", "max": "max", "min": "min"}


@reads("shape_of")
def _shape_of(attrs: Any, x: Value) -> Value:
    return ops.shape_of(x).astype(np.dtype(str(attrs.dtype)))


@reads("zeros")
def _zeros(attrs: Any) -> Value:
    return ops.full(ints(attrs.shape), 0, np.dtype(str(attrs.dtype)))


@reads("arange")
def _arange(attrs: Any, start: Value, stop: Value, step: Value) -> Value | None:
    counts_from_zero = start.const == 0 and step.const == 1
    return ops.iota(dim_of(stop)) if counts_from_zero and attrs.dtype == "int64" and stop.dtype == INT64 else None


def _reshaped(x: Value, pattern: list[Dim], allows_zero: bool) -> Value | None:
    if any(isinstance(size, int) and size < -1 for size in pattern):
        return None
    return x.reshape(*(x.shape[axis] if size == 0 and not allows_zero else size for axis, size in enumerate(pattern)))


@reads("reshape")
def _reshape(attrs: Any, x: Value) -> Value | None:
    return _reshaped(x, list(ints(attrs.newshape)), attrs.allowzero)


@reads("dyn.reshape")
def _open_reshape(attrs: Any, x: Value, shape: Value) -> Value | None:
    return _reshaped(x, dims_of(shape), True) if attrs.allowzero and shape.is_known else None


@reads("nn.batch_flatten")
def _batch_flatten(_attrs: Any, x: Value) -> Value:
    return x.reshape(x.shape[0], dims.product(x.shape[1:]))


@reads("expand_dims")
def _expand_dims(attrs: Any, x: Value) -> Value:
    axis = attrs.axis % (x.rank + 1)
    return x.reshape(*x.shape[:axis], *[1] * attrs.num_newaxis, *x.shape[axis:])


@reads("squeeze")
def _squeeze(attrs: Any, x: Value) -> Value:
    return ops.squeeze(x, ints(attrs.axis or ()) or [axis for axis, size in enumerate(x.shape) if size == 1])


@reads("transpose")
def _transpose(attrs: Any, x: Value) -> Value:
    return ops.transpose(x, ints(attrs.axes or ()) or reversed(range(x.rank)))


def relaid(x: Value, source: str, target: str) -> Value | None:
    """None for a layout that splits an axis."""
    return (
        ops.transpose(x, map(source.index, target)) if sorted(source) == sorted(target) and source.isupper() else None
    )


@reads("layout_transform")
def _layout_transform(attrs: Any, x: Value) -> Value | None:
    return relaid(x, str(attrs.src_layout), str(attrs.dst_layout))


@reads("broadcast_to")
def _broadcast_to(attrs: Any, x: Value) -> Value:
    return ops.broadcast_to(x, ints(attrs.shape))


@reads("repeat")
def _repeat(attrs: Any, x: Value) -> Value:
    axis = int(attrs.axis) % x.rank
    copies = ops.broadcast_to(
        ops.expand_dims(x, axis + 1), (*x.shape[: axis + 1], int(attrs.repeats), *x.shape[axis + 1 :])
    )
    shape = ops.replaced(x.shape, axis, x.shape[axis] * int(attrs.repeats))
    return ops.broadcast_to(x, shape) if x.shape[axis] == 1 else copies.reshape(*shape)


@reads("concatenate")
def _concatenate(attrs: Any, parts: list[Value]) -> Value:
    return ops.concat(parts, int(attrs.axis))


@reads("stack")
def _stack(attrs: Any, parts: list[Value]) -> Value:
    return ops.stack(parts, int(attrs.axis))


@reads("nn.pad")
def _pad(attrs: Any, x: Value, fill: Value) -> Value | None:
    widths = list(map(ints, attrs.pad_width))
    is_plain = attrs.pad_mode == "constant" and min(map(min, widths), default=0) >= 0
    return ops.pad(x, widths, fill.astype(x.dtype)) if is_plain else None


@reads("dyn.nn.pad")
def _open_pad(attrs: Any, x: Value, widths: Value, fill: Value) -> Value | None:
    sizes = dims_of(widths)
    pairs = list(zip(sizes[::2], sizes[1::2], strict=True))
    return ops.pad(x, pairs, fill.astype(x.dtype)) if attrs.pad_mode == "constant" else None


@reads("strided_slice")
def _strided_slice(attrs: Any, x: Value) -> Value | None:
    if attrs.slice_mode != "end":
        return None
    axes = range(x.rank) if attrs.axes is None else ints(attrs.axes)
    steps = itertools.chain(ints(attrs.strides), itertools.repeat(1))
    for axis, begin, end, step in zip(axes, ints(attrs.begin), ints(attrs.end), steps, strict=False):
        x = ops.slice_axis(x, axis, begin, end, step)
    return x


@reads("take")
def _take(attrs: Any, x: Value, indices: Value) -> Value | None:
    if attrs.axis is None or int(attrs.batch_dims) or attrs.mode not in ("clip", "fast"):
        return None
    axis = int(attrs.axis) % x.rank
    if indices.rank == 1 and x.shape[axis] == 1:
        return ops.broadcast_to(x, ops.replaced(x.shape, axis, indices.size))
    if indices.rank == 1 and attrs.mode == "fast" and (progression := _progression(indices)):
        return ops.window(x, axis, progression[0], indices.size, progression[1])
    return ops.take(x, indices, axis)


def _progression(x: Value) -> tuple[Dim, int] | None:
    """The start and the step of a vector that has them."""
    if x.is_known and x.size != 0:
        elements = (x.dims if x.const is None else x.const).tolist()  # type: ignore[union-attr]
        step, *others = {b - a for a, b in itertools.pairwise(elements)} or {1}
        return (elements[0], step) if isinstance(step, int) and step and not others else None
    if x.made_by("iota"):
        return 0, 1
    node = x.made_by("add", "mul")
    if not (node and node.inputs[1].rank == 0 and node.inputs[1].is_known and (inner := _progression(node.inputs[0]))):
        return None
    start, step = inner
    scalar = dim_of(node.inputs[1])
    if node.op.name == "add":
        return start + scalar, step
    return (start * scalar, step * scalar) if isinstance(scalar, int) and scalar else None


@reads("scatter_nd")
def _scatter_nd(attrs: Any, x: Value, indices: Value, updates: Value) -> Value | None:
    positions = list(indices.astype(INT64))
    return ops.index_update(x, positions, updates, _COMBINERS[attrs.mode]) if attrs.mode in _COMBINERS else None


@reads("scatter_elements")
def _scatter_elements(attrs: Any, x: Value, indices: Value, updates: Value) -> Value | None:
    if attrs.reduction not in _COMBINERS:
        return None
    axis = int(attrs.axis) % x.rank
    indices = indices.astype(INT64)
    positions = ops.positions_along(ops.where(indices < 0, indices + x.shape[axis], indices), axis)
    return ops.index_update(x, positions, updates, _COMBINERS[attrs.reduction])

"""Sliding windows over the spatial axes of an [N, C, ...] tensor: convolution and pooling.

`pads` holds a (before, after) pair for each spatial axis.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dims import Dim, Shape
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.checks import as_size
from relay_onnx.core.ops.reductions import reduce
from relay_onnx.core.ops.shape import flip, full, iota, pad, replaced, take, window, with_dim
from relay_onnx.core.primitive import composite
from relay_onnx.errors import ModelError

Ints: TypeAlias = Sequence[int]
Pads: TypeAlias = Sequence[Sequence[Dim]]


def window_span(kernel: Dim, dilation: int) -> Dim:
    return (kernel - 1) * dilation + 1


def _window_counts(sizes: Shape, kernel: Sequence[Dim], strides: Ints, pads: Pads, dilations: Ints) -> list[Dim]:
    return [
        (size + before + after - window_span(taps, dilation)) // stride + 1
        for size, taps, stride, (before, after), dilation in zip(sizes, kernel, strides, pads, dilations, strict=True)
    ]


def _slid(x: Value, kernel: Sequence[Dim], strides: Ints, pads: Pads, dilations: Ints, **_: Any) -> Shape:
    return tuple(dims.maximum(count, 0) for count in _window_counts(x.shape[2:], kernel, strides, pads, dilations))


def _geometry(x: Value, kernel: Sequence[Dim], strides: Ints, pads: Pads, dilations: Ints) -> dict[str, Any]:
    """The checked parameters that all windowed primitives share."""
    if {len(kernel), len(strides), len(pads), len(dilations)} != {x.rank - 2}:
        raise ModelError(f"the kernel, strides, pads and dilations must cover the spatial axes of {x.type}")
    if any(dims.le(step, 0) for step in (*kernel, *strides, *dilations)):
        raise ModelError("kernel sizes, strides and dilations must be positive")
    return {"strides": tuple(strides), "pads": tuple(map(tuple, pads)), "dilations": tuple(dilations)}


def _sliding(x: Value, kernel: Sequence[Dim], strides: Ints, pads: Pads, dilations: Ints) -> dict[str, Any]:
    geometry = _geometry(x, kernel, strides, pads, dilations)
    if any(dims.le(width, -1) for pair in pads for width in pair):
        raise ModelError("pads must not be negative")
    for count in _window_counts(x.shape[2:], kernel, strides, pads, dilations):
        as_size(count, "the number of windows that fit the input")
    return geometry


def patches(x: Value, kernel: Sequence[Dim], strides: Ints, pads: Pads, dilations: Ints, fill: Any = 0) -> Value:
    """Every window, as [N, C, *kernel, *windows]."""
    counts = _slid(x, kernel, strides, pads, dilations)
    x = pad(x, pads, fill)
    for axis in reversed(range(len(kernel))):
        x = take(x, iota(kernel[axis])[:, None] * dilations[axis] + iota(counts[axis]) * strides[axis], 2 + axis)
    return x.transpose(0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2))


def _conv_type(x: Value, w: Value, **geometry: Any) -> TensorType:
    return TensorType((x.shape[0], w.shape[0], *_slid(x, w.shape[2:], **geometry)), x.dtype)


@composite(_conv_type)
def _conv(x: Value, w: Value, *, groups: int, **geometry: Any) -> Value:
    result = _conv_type(x, w, **geometry).shape
    depth = dims.product(w.shape[1:])
    columns = patches(x, w.shape[2:], **geometry).reshape(x.shape[0], groups, depth, dims.product(result[2:]))
    return (w.reshape(groups, w.shape[0] // groups, depth) @ columns).reshape(*result)


CONV = _conv


def _check_dtypes(x: Value, w: Value) -> None:
    if x.dtype != w.dtype:
        raise ModelError(f"cannot convolve {x.type} with the weights {w.type}")


def _check_filters(x: Value, w: Value, groups: int) -> None:
    if x.rank != w.rank or x.rank < 3:
        raise ModelError(f"cannot convolve {x.type} with the weights {w.type}")
    if groups < 1 or dims.differ(w.shape[0] % groups, 0):
        raise ModelError(f"the weights {w.type} cannot be split into {groups} groups")


def conv_geometry(
    x: Value, w: Value, strides: Ints, pads: Pads, dilations: Ints, groups: int
) -> tuple[Value, dict[str, Any]]:
    """The input, checked against the weights, and CONV's parameters."""
    _check_filters(x, w, groups)
    x = with_dim(x, 1, w.shape[1] * groups, "the channels of the input and of the weights")
    return x, {"groups": groups, **_sliding(x, w.shape[2:], strides, pads, dilations)}


def conv(x: Value, w: Value, strides: Ints, pads: Pads, dilations: Ints, groups: int = 1) -> Value:
    """The weights are [output channels, input channels / groups, *kernel]."""
    _check_dtypes(x, w)
    x, geometry = conv_geometry(x, w, strides, pads, dilations, groups)
    return CONV(x, w, **geometry)


def _spread(x: Value, w: Value, strides: Ints, pads: Pads, dilations: Ints) -> list[Dim]:
    axes = zip(x.shape[2:], w.shape[2:], strides, pads, dilations, strict=True)
    return [
        (size - 1) * stride + window_span(taps, dilation) - sum(pair) for size, taps, stride, pair, dilation in axes
    ]


def _conv_transpose_type(x: Value, w: Value, *, groups: int, **geometry: Any) -> TensorType:
    sizes = (dims.maximum(size, 0) for size in _spread(x, w, **geometry))
    return TensorType((x.shape[0], w.shape[1] * groups, *sizes), x.dtype)


@composite(_conv_transpose_type)
def _conv_transpose(x: Value, w: Value, *, groups: int, strides: Ints, pads: Pads, dilations: Ints) -> Value:
    """A plain convolution of the input with zeros between its elements, by the mirrored weights."""
    sizes = _conv_transpose_type(x, w, groups=groups, strides=strides, pads=pads, dilations=dilations).shape
    for axis, (stride, (before, _), dilation) in enumerate(zip(strides, pads, dilations, strict=True), 2):
        reach = window_span(w.shape[axis], dilation) - 1
        spaced = pad(x[(slice(None),) * (axis + 1) + (None,)], [(0, stride - 1)] + [(0, 0)] * (x.rank - axis - 1))
        x = spaced.reshape(*replaced(x.shape, axis, x.shape[axis] * stride))
        x = shifted(x, axis, before - reach, sizes[axis] + reach)
        w = flip(w, axis)
    inputs, outputs, *kernel = w.shape
    w = w.reshape(groups, inputs // groups, outputs, *kernel).transpose(0, 2, 1, *range(3, w.rank + 1))
    w = w.reshape(groups * outputs, inputs // groups, *kernel)
    return CONV(x, w, groups=groups, strides=(1,) * len(kernel), pads=((0, 0),) * len(kernel), dilations=dilations)


CONV_TRANSPOSE = _conv_transpose


def shifted(x: Value, axis: int, start: Dim, size: Dim) -> Value:
    """`size` elements of an axis from `start` on, with zeros where there are none."""
    before = dims.maximum(-start, 0)
    after = dims.maximum(start + size - x.shape[axis], 0)
    return window(pad(x, [(before, after)] + [(0, 0)] * (x.rank - axis - 1)), axis, start + before, size)


def conv_transpose(x: Value, w: Value, strides: Ints, pads: Pads, dilations: Ints, groups: int = 1) -> Value:
    """The weights are [input channels, output channels / groups, *kernel]. Pads crop, and negative pads add zeros."""
    _check_dtypes(x, w)
    _check_filters(x, w, groups)
    x = with_dim(x, 1, w.shape[0], "the channels of the input and of the weights")
    geometry = _geometry(x, w.shape[2:], strides, pads, dilations)
    for size in _spread(x, w, **geometry):
        as_size(size, "the output size")
    return CONV_TRANSPOSE(x, w, groups=groups, **geometry)


def _pool_type(x: Value, **geometry: Any) -> TensorType:
    return TensorType((*x.shape[:2], *_slid(x, **geometry)), x.dtype)


@composite(_pool_type)
def _max_pool(x: Value, **geometry: Any) -> Value:
    return reduce("max", patches(x, fill=dtypes.extremes(x.dtype)[0], **geometry), range(2, x.rank))


@composite(_pool_type)
def _avg_pool(x: Value, *, count_pads: bool, **geometry: Any) -> Value:
    def totals(x: Value) -> Value:
        return reduce("sum", patches(x, **geometry), range(2, x.rank))

    counts = dims.product(geometry["kernel"]) if count_pads else totals(full((1, 1, *x.shape[2:]), 1, x.dtype))
    return totals(x) / counts


MAX_POOL = _max_pool
AVG_POOL = _avg_pool


def max_pool(x: Value, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints) -> Value:
    return MAX_POOL(x, kernel=tuple(kernel), **_sliding(x, kernel, strides, pads, dilations))


def avg_pool(x: Value, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints, count_pads: bool) -> Value:
    return AVG_POOL(x, kernel=tuple(kernel), count_pads=count_pads, **_sliding(x, kernel, strides, pads, dilations))

"""Pooling over sliding windows and over whole images."""

import math
import warnings
from typing import Any

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer import operands
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.ops.geometry import Placement, place, rounded_up, spatial_sizes
from relay_onnx.importer.registry import converter


def _placed(x: Value, kernel: list[int], ceil_mode: int, attributes: dict[str, Any]) -> Placement:
    placement = place(spatial_sizes(x), kernel, **attributes)
    is_explicit = attributes.get("auto_pad", "") in ("", "NOTSET")  # with auto_pad, both modes give the same size
    return rounded_up(x.shape[2:], kernel, placement) if ceil_mode and is_explicit else placement


@converter("MaxPool")
def max_pool(
    x: Value, *, kernel_shape: list[int], node: NodeInfo, ceil_mode: int = 0, storage_order: int = 0, **placement: Any
) -> tuple[Value, Value | None]:
    where = _placed(x, kernel_shape, ceil_mode, placement)
    peaks = ops.max_pool(x, kernel_shape, *where)
    return peaks, _peak_indices(x, peaks, kernel_shape, where, storage_order) if node.wants(1) else None


def _peak_indices(x: Value, peaks: Value, kernel: list[int], where: Placement, is_column_major: int) -> Value:
    """The flat position in x of the first maximum of each window."""
    batch, channels, *image = x.shape
    area = dims.product(image)
    taps = range(2, x.rank)
    windows = ops.patches(x, kernel, *where)
    wins = ops.equal(windows, ops.expand_dims(peaks, taps))
    if dtypes.is_float(x.dtype):
        wins |= ops.isnan(windows)
    positions = ops.patches(ops.iota(area).reshape(1, 1, *image), kernel, *where, fill=area)
    first = ops.reduce("min", ops.where(wins, positions, area), taps)
    if is_column_major:
        by_column = ops.iota(area).reshape(*image[::-1]).transpose(*reversed(range(len(image))))
        first = ops.take(by_column.reshape(area), first)
    return first + (ops.iota(batch * channels) * area).reshape(batch, channels, *[1] * len(image))


@converter("AveragePool")
def standard_average_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    node: NodeInfo,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **placement: Any,
) -> Value:
    """The schema does not say whether the overhang that ceil_mode adds is padding.

    onnxruntime and PyTorch leave it out of an average. ONNX's own test data, which is for opset 22, counts it.
    """
    where = _placed(x, kernel_shape, ceil_mode, placement)
    given = _placed(x, kernel_shape, 0, placement).pads
    pairs = list(zip(given, where.pads, strict=True))
    if count_include_pad and not all(dims.le(room, after) for (_, after), (_, room) in pairs):
        if node.opset < 22:
            counted = [(before, dims.minimum(after, room)) for (before, after), (_, room) in pairs]
            overhang = [(0, room - after) for (_, after), (_, room) in zip(counted, where.pads, strict=True)]
            return ops.avg_pool(ops.pad(x, counted), kernel_shape, *where._replace(pads=[*overhang]), count_pads=False)
        warnings.warn(
            "from opset 22, an AveragePool with ceil_mode and count_include_pad divides a window that overhangs its "
            "padded input by the whole kernel, as ONNX's tests do; onnxruntime and PyTorch leave the overhang out",
            stacklevel=2,
        )
    return ops.avg_pool(x, kernel_shape, *where, count_pads=bool(count_include_pad))


def average_pool(
    x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **placement: Any
) -> Value:
    where = _placed(x, kernel_shape, ceil_mode, placement)
    return ops.avg_pool(x, kernel_shape, *where, count_pads=bool(count_include_pad))


def _root(total: Value, p: float) -> Value:
    if p <= 0:
        raise ModelError(f"p must be positive, but is {p}")
    return ops.sqrt(total) if p == 2 else total ** (1 / p)


@converter("LpPool")
def lp_pool(x: Value, *, kernel_shape: list[int], p: float, ceil_mode: int = 0, **placement: Any) -> Value:
    averages = ops.avg_pool(abs(x) ** p, kernel_shape, *_placed(x, kernel_shape, ceil_mode, placement), count_pads=True)
    return _root(averages * dims.product(kernel_shape), p)


@converter("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank), keepdims=True)


@converter("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    """As in onnxruntime, a NaN is passed over, but a channel of nothing else gives NaN."""
    image = range(2, x.rank)
    peaks = ops.reduce("max", ops.where(ops.isnan(x), -math.inf, x), image, keepdims=True)
    corner = x[(..., *[slice(1)] * len(image))]
    return ops.where(ops.equal(peaks, -math.inf), ops.reduce("max", corner, image, keepdims=True), peaks)


@converter("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float) -> Value:
    return _root(ops.reduce("sum", abs(x) ** p, range(2, x.rank), keepdims=True), p)


@converter("MaxUnpool", widen=False)
def max_unpool(
    x: Value, indices: Value, output_shape: Value | None = None, *, kernel_shape: list[int], **placement: Any
) -> Value:
    strides, pads, _ = place(spatial_sizes(x), kernel_shape, **placement)
    if output_shape is None:
        axes = zip(x.shape[2:], kernel_shape, strides, pads, strict=True)
        image = (
            ops.as_size((size - 1) * stride + taps - sum(pair), "the output size") for size, taps, stride, pair in axes
        )
        shape = [*x.shape[:2], *image]
    else:
        shape = operands.sizes(output_shape, "output_shape")
    total = dims.product(shape)
    indices = indices.reshape(x.size).astype(dtypes.INT64)
    ops.check((indices >= 0) & (indices < total), "an index is outside the output")
    return ops.index_update(ops.full([total], 0, x.dtype), [indices], x.reshape(x.size)).reshape(*shape)

"""Convolutions."""

from typing import Any

from relay_onnx.core import Value, dims, ops
from relay_onnx.importer.ops.geometry import halves, is_same, per_axis, per_channel, place, spatial_sizes
from relay_onnx.importer.registry import converter


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + per_channel(bias, y, "the bias")


@converter("Conv")
def conv(x: Value, w: Value, b: Value | None = None, *, group: int, **placement: Any) -> Value:
    return _biased(ops.conv(x, w, *place(spatial_sizes(x), w.shape[2:], **placement), group), b)


@converter("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **placement: Any,
) -> Value:
    sizes, kernel = spatial_sizes(x), w.shape[2:]
    strides, pads, dilations = place(sizes, kernel, auto_pad=auto_pad, **placement)
    extras = per_axis(output_padding, 0, len(sizes), "output_padding")
    if output_shape and len(output_shape) == x.rank:
        output_shape = output_shape[2:]  # some exporters include the batch and the channels
    targets = per_axis(output_shape, 0, len(sizes), "output_shape")
    for axis, (size, stride, extra) in enumerate(zip(sizes, strides, extras, strict=True)):
        before, after = pads[axis]
        if output_shape or is_same(auto_pad):
            whole = (size - 1) * stride + ops.window_span(kernel[axis], dilations[axis]) + extra
            total = whole - (targets[axis] if output_shape else size * stride)
            before = dims.maximum(halves(total, auto_pad)[0], 0)  # an output that is too long grows at its end
            after = total - before
        pads[axis] = (before, after - extra)
    return _biased(ops.conv_transpose(x, w, strides, pads, dilations, group), b)

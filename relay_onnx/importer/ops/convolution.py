"""Convolutions, and Col2Im, which folds their windows back into an image."""

from collections.abc import Sequence
from typing import Any

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer import operands
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.geometry import Placement, halves, is_same, per_axis, per_channel, place, spatial_sizes
from relay_onnx.importer.ops.interpolation import channels_last, interpolate, linear_taps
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
    sizes = spatial_sizes(x)
    kernel = w.shape[2:]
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


def _window_positions(x: Value, kernel: Sequence[Dim], where: Placement) -> list[Value]:
    """For each spatial axis, where each tap of each window lies along it, broadcasting to [*kernel, *windows]."""
    rank = len(kernel)
    positions = []
    for axis, (size, taps, stride, (before, after), dilation) in enumerate(
        zip(x.shape[2:], kernel, *where, strict=True)
    ):
        count = ops.as_size((size + before + after - ops.window_span(taps, dilation)) // stride + 1, "the output size")
        positions.append(
            ops.iota(taps, axis, 2 * rank) * dilation + (ops.iota(count, rank + axis, 2 * rank) * stride - before)
        )
    return positions


@converter("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    **placement: Any,
) -> Value:
    sizes = spatial_sizes(x)
    kernel = w.shape[2:]
    batch = x.shape[0]
    channels = x.shape[1]
    rank = len(sizes)
    ops.require_equal(channels, w.shape[1] * group, "the channels of the input and of the weights")
    regular = _window_positions(x, kernel, place(sizes, kernel, **placement))
    windows = [position.shape[rank + axis] for axis, position in enumerate(regular)]
    points = (batch * offset_group, *kernel, *windows)

    def per_point(operand: Value, what: str, entries: int) -> Value:
        expected = (batch, offset_group * dims.product(kernel) * entries, *windows)
        operand = ops.with_shape(operand, expected, f"{what} and what the convolution needs")
        return ops.moveaxis(operand.reshape(*points[: 1 + rank], entries, *windows), 1 + rank, -1)

    shifts = per_point(offset, "the offsets", rank)
    taps = [linear_taps(position.astype(x.dtype) + shifts[..., axis]) for axis, position in enumerate(regular)]
    images = channels_last(x.reshape(points[0], channels // offset_group, *sizes))
    samples = interpolate(images, ops.iota(points[0], 0, len(points)), taps)
    if mask is not None:
        samples *= per_point(mask, "the mask", 1)
    depth = dims.product(w.shape[1:])
    columns = ops.moveaxis(samples, -1, 1).reshape(batch, group, depth, dims.product(windows))
    return _biased((w.reshape(group, w.shape[0] // group, depth) @ columns).reshape(batch, w.shape[0], *windows), b)


@converter("Col2Im")
def col2im(columns: Value, image_shape: Value, block_shape: Value, **placement: Any) -> Value:
    image = operands.sizes(image_shape, "image_shape")
    block = operands.sizes(block_shape, "block_shape")
    if columns.rank != 3:
        raise ModelError(f"the input must have rank 3, but is {columns.type}")
    area = dims.product(image)
    taps = dims.product(block)
    batch = columns.shape[0]
    channels = columns.shape[1] // taps
    count = columns.shape[2]
    pixels = ops.iota(area).reshape(1, 1, *image)
    targets = ops.patches(pixels, block, *place(image, block, **placement), fill=area)  # padding lands in a spare row
    ops.require_equal(count, dims.product(targets.shape[2 + len(image) :]), "the blocks given and those that fit")
    updates = columns.reshape(batch * channels, taps * count).T
    zeros = ops.full([area + 1, batch * channels], 0, columns.dtype)
    totals = ops.index_update(zeros, [targets.reshape(taps * count)], updates, "add")
    return ops.window(totals, 0, 0, area).T.reshape(batch, channels, *image)


@converter("CausalConvWithState")
def causal_conv_with_state(
    x: Value, w: Value, b: Value | None = None, past: Value | None = None, *, activation: str, dilation: int = 1
) -> tuple[Value, Value]:
    one_of(activation, "activation", "none", "silu", "swish")
    if x.rank != 3 or w.rank != 3 or dilation < 1:
        raise ModelError(f"cannot convolve {x.type} causally with the weights {w.type} and a dilation of {dilation}")
    w = ops.with_dim(ops.squeeze(w, 1), 0, x.shape[1], "the channels of the weights and of the input")
    history = ops.as_size((w.shape[1] - 1) * dilation, "the length of the state")
    length = x.shape[2]
    if past is None:
        samples = ops.pad(x, [(history, 0)])
    else:
        samples = ops.concat(
            [ops.with_dim(past, 2, history, "the length of past_state and what the kernel needs"), x], 2
        )
    if isinstance(channels := x.shape[1], int) and channels > 0:
        y = ops.conv(samples, w[:, None], [1], [(0, 0)], [dilation], channels)
    else:  # the number of groups in a convolution cannot be open
        y = ops.reduce("sum", ops.patches(samples, w.shape[1:], [1], [(0, 0)], [dilation]) * w[..., None], 2)
    y = _biased(y, b)
    return y if activation == "none" else y * ops.sigmoid(y), ops.window(samples, 2, length, history)

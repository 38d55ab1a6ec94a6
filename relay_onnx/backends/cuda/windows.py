"""Convolution and pooling of channels-last tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from relay_onnx.backends.cuda.gemm import added_up, gemm, right_operand
from relay_onnx.backends.cuda.staging import Operand
from relay_onnx.backends.cuda.tiles import write_product
from relay_onnx.backends.cuda.tiling import Tiling, choose_tiling
from relay_onnx.codegen.reader import Index, Reader, unflatten
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.primitive import folding_everything
from relay_onnx.core.rewrite import as_constant
from relay_onnx.passes.layout import channels_first, channels_last, channels_last_shape
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template


def _product_type(x: Value, _w: Value, *, shape: Shape, tiling: Tiling, **_: Any) -> TensorType:
    return TensorType((tiling.parts, dims.product(shape[:-1]), shape[-1]), tiling.sum_dtype(x.dtype))


def has_fixed_filters(node: Node) -> bool:
    return dims.is_static(node.inputs[1].shape)


def suits_tensor_cores(node: Node) -> bool:
    return has_fixed_filters(node) and node.inputs[1].shape[:2] != (node.params["groups"], 1)


def lower_conv(_: None, node: Node, inputs: Sequence[Value]) -> Value:
    x = channels_last(inputs[0])
    shape = channels_last_shape(node.output.shape)
    return channels_first(_conv(x, as_constant(inputs[1]), shape, node.op is ops.half_conv, **node.params))


def lower_pool(_: None, node: Node, inputs: Sequence[Value]) -> Value:
    x = channels_last(inputs[0])
    shape = channels_last_shape(node.output.shape)
    if node.op is ops.MAX_POOL:
        return channels_first(WINDOW(x, op="max", shape=shape, **node.params))
    return channels_first(_avg_pool(x, shape, **node.params))


def _conv(x: Value, w: Value, shape: Shape, are_halves: bool, *, groups: int, **geometry: Any) -> Value:
    """x and `shape` are channels-last, and the weights are as ONNX has them."""
    outputs, channels, *kernel = w.shape
    if (outputs, channels) == (groups, 1):
        with folding_everything():
            taps = ops.moveaxis(w[:, 0], 0, -1)
        return WINDOW(x, taps, op="sum", shape=shape, kernel=tuple(kernel), **geometry)
    depth = channels * dims.product(kernel)
    with folding_everything():
        w = w.reshape(groups, outputs // groups, channels, *kernel).transpose(0, *range(3, w.rank + 1), 2, 1)
        w = w.reshape(groups, depth, outputs // groups)
    if groups == 1 and set(kernel) == set(geometry["strides"]) == {1} and set(geometry["pads"]) == {(0, 0)}:
        return gemm(x, w[0], are_halves)
    tiling = choose_tiling(groups, dims.product(shape[:-1]), outputs // groups, depth, x.dtype, are_halves)
    parts = IMPLICIT_GEMM(x, w, shape=shape, tiling=tiling, kernel=tuple(kernel), **geometry)
    return added_up(parts).reshape(*shape)


def _avg_pool(x: Value, shape: Shape, *, count_pads: bool, **geometry: Any) -> Value:
    totals = WINDOW(x, op="sum", shape=shape, **geometry)
    if count_pads or set(geometry["pads"]) == {(0, 0)}:
        return totals / dims.product(geometry["kernel"])
    ones = ops.full((1, *x.shape[1:-1], 1), 1, x.dtype)
    return totals / WINDOW(ones, op="sum", shape=(1, *shape[1:-1], 1), **geometry)


def _under(pixel: Sequence[Dim], tap: Sequence[Dim], geometry: Mapping[str, Any]) -> Index:
    """The pixel of the image that is under a tap. It may be in the padding."""
    axes = zip(pixel[1:], tap, geometry["strides"], geometry["pads"], geometry["dilations"], strict=True)
    return (pixel[0], *(at * stride + offset * dilation - before for at, offset, stride, (before, _), dilation in axes))


def _padded_axes(geometry: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(axis for axis, pair in enumerate(geometry["pads"], 1) if pair != (0, 0))


def _write_product(reader: Reader, node: Node) -> None:
    (x, w) = node.inputs
    params = node.params
    groups, depth, columns = w.shape
    channels = x.shape[-1] // groups

    def patch(group: Index, row: Dim, position: Dim) -> Index:
        *tap, channel = unflatten(position, (*params["kernel"], channels))
        return (*_under(unflatten(row, params["shape"][:-1]), tap, params), group[0] * channels + channel)

    write_product(
        reader,
        params["tiling"],
        [groups],
        Operand(x, patch, node.output.shape[1], depth, is_along_depth=True, padded=_padded_axes(params)),
        right_operand(w),
        lambda part, group, row, column: (part, row, group[0] * columns + column),
    )


def _write_window(reader: Reader, node: Node) -> None:
    code = reader.code
    (x, *weights) = node.inputs
    op = node.params["op"]
    kernel = node.params["kernel"]
    padded = _padded_axes(node.params)
    identity = code.literal(ops.identity_element(op, x.dtype), x.dtype)
    with code.parallel(node.output.shape, dims.product(kernel)) as (*pixel, channel):
        total = Total(code, op, x.dtype, dims.product(kernel))
        with code.loops(kernel) as tap:
            source = _under(pixel, tap, node.params)
            exists = code.within([source[axis] for axis in padded], [x.shape[axis] for axis in padded])
            element = reader.guarded(x, (*source, channel), exists, identity)
            if weights:
                total.add_product(element, reader.at(weights[0], (*tap, channel)))
            else:
                total.add(element)
        reader.finish((*pixel, channel), total.get())


IMPLICIT_GEMM = KernelPrimitive(
    "implicit_gemm", _product_type, template=Template(_write_product, (Need.STRIDED,), has_epilogue=True)
)
"""An image and weights of [groups, taps * channels, outputs] to [parts, pixels, outputs]."""

WINDOW = KernelPrimitive(
    "window",
    lambda x, *_, shape, **_params: TensorType(shape, x.dtype),
    template=Template(_write_window, (Need.STRIDED,), has_epilogue=True),
)
"""The sum or max over each window of each channel. A second operand, [*kernel, channels], weights a sum."""

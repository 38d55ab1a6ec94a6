"""Convolution and pooling of channels-last tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.primitive import Primitive, folding_everything
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.code import Code
from relay_onnx.kernels.cuda.gemm import gemm, right_operand
from relay_onnx.kernels.cuda.grid import on_gpu
from relay_onnx.kernels.cuda.halves import narrowed
from relay_onnx.kernels.cuda.tiles import Operand, Tiling, choose_tiling, write_product
from relay_onnx.kernels.fusion import Need, Template
from relay_onnx.kernels.reader import Index, Reader, unflatten
from relay_onnx.kernels.terms import Term


def _product_type(x: Value, _w: Value, *, shape: Shape, tiling: Tiling, **_: Any) -> TensorType:
    return TensorType((tiling.parts, dims.product(shape[:-1]), shape[-1]), tiling.sum_dtype(x.dtype))


IMPLICIT_GEMM = Primitive("implicit_gemm", _product_type)
"""An image and weights of [groups, taps * channels, outputs] to [parts, pixels, outputs]."""

WINDOW = Primitive("window", lambda x, *_, shape, **_params: TensorType(shape, x.dtype))
"""The sum or max over each window of each channel. A second operand, [*kernel, channels], weights a sum."""


def conv(x: Value, w: Value, shape: Shape, has_tensor_cores: bool, *, groups: int, **geometry: Any) -> Value:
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
        return gemm(x, w[0], has_tensor_cores)
    halves = narrowed(x, w) if has_tensor_cores else None
    tiling = choose_tiling(groups, dims.product(shape[:-1]), outputs // groups, depth, x.dtype, bool(halves))
    parts = IMPLICIT_GEMM(*halves or (x, w), shape=shape, tiling=tiling, kernel=tuple(kernel), **geometry)
    return ops.reduce("sum", parts, 0).reshape(*shape)


def avg_pool(x: Value, shape: Shape, *, count_pads: bool, **geometry: Any) -> Value:
    totals = WINDOW(x, op="sum", shape=shape, **geometry)
    if count_pads or set(geometry["pads"]) == {(0, 0)}:
        return totals / dims.product(geometry["kernel"])
    ones = ops.full((1, *x.shape[1:-1], 1), 1, x.dtype)
    return totals / WINDOW(ones, op="sum", shape=(1, *shape[1:-1], 1), **geometry)


def _source(
    code: Code, x: Value, pixel: Sequence[Dim], tap: Sequence[Dim], geometry: Mapping[str, Any]
) -> tuple[Index, Term | bool]:
    """The pixel of the image that is under a tap, and whether it exists."""
    axes = zip(pixel[1:], tap, geometry["strides"], geometry["pads"], geometry["dilations"], strict=True)
    source = [at * stride + offset * dilation - before for at, offset, stride, (before, _), dilation in axes]
    padded = [axis for axis, pair in enumerate(geometry["pads"]) if pair != (0, 0)]
    return (pixel[0], *source), code.within([source[axis] for axis in padded], [x.shape[1 + axis] for axis in padded])


def _write_product(reader: Reader, node: Node) -> None:
    code, (x, w), params = on_gpu(reader), node.inputs, node.params
    groups, depth, columns = w.shape
    channels = x.shape[-1] // groups

    def patch(group: Index, row: Dim, position: Dim) -> Term:
        *tap, channel = unflatten(position, (*params["kernel"], channels))
        source, exists = _source(code, x, unflatten(row, params["shape"][:-1]), tap, params)
        return reader.guarded(x, (*source, group[0] * channels + channel), exists, code.literal(0, x.dtype))

    write_product(
        code,
        params["tiling"],
        [groups],
        Operand(patch, x.dtype, node.output.shape[1], is_along_depth=True),
        right_operand(reader, w),
        depth,
        lambda part, group, row, column, total: reader.finish((part, row, group[0] * columns + column), total),
    )


def _write_window(reader: Reader, node: Node) -> None:
    code, (x, *weights), op, kernel = reader.code, node.inputs, node.params["op"], node.params["kernel"]
    with code.parallel(node.output.shape, dims.product(kernel)) as (*pixel, channel):
        total = code.variable(code.literal(ops.identity_element(op, x.dtype), x.dtype))
        with code.loops(kernel) as tap:
            source, exists = _source(code, x, pixel, tap, node.params)
            with code.when(exists):
                element = reader.at(x, (*source, channel))
                if weights:
                    total.set(arithmetic.fma(element, reader.at(weights[0], (*tap, channel)), total.get()))
                else:
                    total.set(arithmetic.COMBINERS[op](total.get(), element))
        reader.finish((*pixel, channel), total.get())


TEMPLATES = {
    "implicit_gemm": Template(_write_product, (Need.STRIDED,), has_epilogue=True),
    "window": Template(_write_window, (Need.STRIDED,), has_epilogue=True),
}

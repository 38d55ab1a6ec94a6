"""Which kernel a product or a window gets."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from relay_onnx.backends.cpu import conv, crossed, planar, winograd
from relay_onnx.backends.cpu.gemm import gemm
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import CpuOptions, Planner
from relay_onnx.backends.cpu.stencil import pool, stencil, suits_groups, taps_of
from relay_onnx.backends.cpu.tiles import lies_by_columns
from relay_onnx.core import Node, Shape, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.primitive import folding_everything
from relay_onnx.core.rewrite import as_constant
from relay_onnx.passes.layout import channels_first, channels_last, channels_last_shape
from relay_onnx.schedule.fusion import estimate

_SMALL_PRODUCT = 512
"""Up to this many multiply-adds, packing an operand costs more than the product."""


def is_worth_packing(product: Node) -> bool:
    a, b, *_ = product.inputs
    return not dims.le(a.size * b.shape[-1], _SMALL_PRODUCT)


def has_fixed_filters(convolution: Node) -> bool:
    w = convolution.inputs[1]
    return dims.is_static(w.shape) and w.size != 0


def suits_conv(node: Node) -> bool:
    return has_fixed_filters(node) and node.output.dtype == FLOAT32


def suits_conv_transpose(node: Node) -> bool:
    return suits_conv(node) and set(node.params["dilations"]) == {1}


def gains_by_crossing(node: Node) -> bool:
    if node.op not in (ops.MATMUL, ops.CONV) or node.output.dtype != FLOAT32:
        return False
    x, w = node.inputs
    if node.op is ops.MATMUL:
        return w.rank == 2 and crossed.gains(dims.product(x.shape[:-1]), w.shape)
    rows = dims.product(channels_last_shape(node.output.shape)[:-1])
    return node.params["groups"] == 1 and crossed.gains(rows, (*w.shape[2:], *w.shape[1::-1]), node.params["strides"])


def _is_few_long_sums(b: Value) -> bool:
    """A tile's vectors go across the columns. With so few, as a classifier of text has, they do better along each."""
    return b.const is not None and b.rank == 2 and b.const.shape[1] <= 4 and b.const.shape[0] >= 1024


def _is_one_row_by_rows(a: Value, b: Value) -> bool:
    """Packing an operand that is used once costs more than the product, and its columns already lie along memory."""
    has_dense_columns = b.shape[-1] == 1 or lies_by_columns(b)
    return b.const is None and has_dense_columns and 1 in (a.shape[-2], b.shape[-1]) and estimate(b.shape[-2]) >= 16


def lower_matmul(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    a = inputs[0]
    b = as_constant(inputs[1])
    with options.planning("matmul", a, b) as planner:
        if _is_few_long_sums(b) or _is_one_row_by_rows(a, b):
            with folding_everything():
                columns = ops.moveaxis(b, -1, -2)[..., None, :, :]
            return ops.reduce("sum", ops.ELEMENTWISE["mul"](a[..., None, :], columns), -1)
        if a.dtype == FLOAT32 and b.rank == 2 and is_worth_packing(node):
            a = a.reshape(dims.product(a.shape[:-1]), a.shape[-1])
            plainly = partial(gemm, planner=planner)
            return crossed.multiply(a, b, a.shape[:1], planner, plainly, strides=(), pads=(), dilations=())
        if a.dtype.kind == "f" and is_worth_packing(node):
            return gemm(a, b, planner, Factors.FLOAT32 if a.dtype == FLOAT32 else Factors.FLOAT64)
        return ops.reduce("sum", ops.ELEMENTWISE["mul"](a[..., None], b[..., None, :, :]), -2)


def lower_conv(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    w = as_constant(inputs[1])
    with options.planning("conv", inputs[0], w, **node.params) as planner:
        return channels_first(_conv(planner, channels_last(inputs[0]), w, **node.params))


def lower_conv_transpose(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    w = as_constant(inputs[1])
    shape = channels_last_shape(node.output.shape)
    geometry = {name: node.params[name] for name in ("groups", "strides", "pads")}
    with options.planning("conv_transpose", inputs[0], w, **node.params) as planner:
        result = conv.conv_transpose(channels_last(inputs[0]), w, shape, partial(_conv, planner), **geometry)
        return channels_first(result)


def lower_pool(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    (x,) = inputs
    op = "max" if node.op is ops.MAX_POOL else "sum"
    geometry = {name: node.params[name] for name in ("kernel", "strides", "pads", "dilations")}
    with options.planning(node.op.name, x, **node.params) as planner:
        # Only the kernel for channels last has choices, so a tuning record asks for that one.
        is_planar = not planner.knobs.wanted and planar.suits_pool(x, node, options.isa.lanes)
        if is_planar:
            totals = planar.POOL(x, op=op, shape=node.output.shape, **geometry)
        else:
            totals = pool(channels_last(x), op, channels_last_shape(node.output.shape), planner, **geometry)
        if op == "sum":
            counts = _window_sizes(x, node.params["count_pads"], **geometry)
            totals = totals / (counts if is_planar else channels_last(counts))
        return totals if is_planar else channels_first(totals)


def depthwise(x: Value, w: Value, shape: Shape, planner: Planner, **geometry: Any) -> Value:
    return stencil(x, taps_of(w), op="sum", shape=shape, planner=planner, kernel=w.shape[2:], **geometry)


def _conv(planner: Planner, x: Value, w: Value, *, groups: int, **geometry: Any) -> Value:
    """x and the result are channels-last."""
    shape = channels_last_shape(ops.CONV.result_type(channels_first(x), w, groups=groups, **geometry).shape)
    if suits_groups(w, groups, planner.isa.lanes):
        return depthwise(x, w, shape, planner, **geometry)
    if groups == 1 and (size := winograd.tile_size(w, shape, planner.knobs, **geometry)):
        return winograd.convolve(x, w, shape, planner, size, **geometry)
    if groups > 1:
        return conv.conv(x, w, shape, planner, groups=groups, **geometry)

    def plainly(x: Value, taps: Value) -> Value:
        with folding_everything():
            w = taps.transpose(taps.rank - 1, taps.rank - 2, *range(taps.rank - 2))
        return conv.conv(x, w, shape, planner, groups=1, **geometry)

    return crossed.multiply(x, taps_of(w), shape[:-1], planner, plainly, **geometry)


def _window_sizes(x: Value, count_pads: bool, **geometry: Any) -> Value:
    if count_pads or set(geometry["pads"]) == {(0, 0)}:
        return ops.full((1,) * x.rank, dims.product(geometry["kernel"]), x.dtype)
    with folding_everything():
        ones = ops.patches(ops.full((1, 1, *x.shape[2:]), 1, x.dtype), **geometry)
        return ops.reduce("sum", ones, range(2, x.rank))

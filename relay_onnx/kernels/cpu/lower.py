"""From the core's primitives to those that have CPU kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from relay_onnx.core import Graph, Node, Shape, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.halves import has_halves, keep_wide
from relay_onnx.core.primitive import folding_everything
from relay_onnx.core.rewrite import decompose, rewrite, use_counts
from relay_onnx.kernels.choices import Choices
from relay_onnx.kernels.cpu import conv, integer, winograd
from relay_onnx.kernels.cpu.attention import fuse_attention
from relay_onnx.kernels.cpu.expansion import fuse_expansions
from relay_onnx.kernels.cpu.gemm import gemm
from relay_onnx.kernels.cpu.machine import Machine
from relay_onnx.kernels.cpu.plans import Planner
from relay_onnx.kernels.cpu.stencil import stencil
from relay_onnx.kernels.cpu.tied import share_tied_weights
from relay_onnx.kernels.layout import channels_first, channels_last, sink_transpose
from relay_onnx.kernels.lowering import as_constant, channels_last_shape, stays_whole, tidy

_SMALL_PRODUCT = 512
"""Up to this many multiply-adds, packing an operand costs more than the product."""


def lower(graph: Graph, machine: Machine, choices: Choices) -> Graph:
    if has_halves(graph):
        graph = keep_wide(graph)
    else:  # its weights may fit float16 all the same, but widening them costs a large product a few percent
        machine = replace(machine, widens_halves=False)
    if machine.quad_product:  # without it, floats are as fast and have Winograd's method
        graph = rewrite(graph, integer.from_dequantized)
    graph = decompose(graph, _has_kernel)
    graph = rewrite(graph, partial(fuse_attention, machine, choices, use_counts(graph)))
    graph = fuse_expansions(graph, machine, choices)
    graph = rewrite(graph, partial(_to_kernel, machine, choices))
    graph = share_tied_weights(decompose(graph, stays_whole))
    return rewrite(graph, tidy)


def _has_kernel(node: Node) -> bool:
    if node.op in (ops.CONV, ops.CONV_TRANSPOSE):
        is_dilated_transpose = node.op is ops.CONV_TRANSPOSE and set(node.params["dilations"]) != {1}
        w = node.inputs[1]
        has_dtype = w.dtype == FLOAT32 or (node.op is ops.CONV and all(map(integer.is_narrow, node.inputs)))
        return has_dtype and dims.is_static(w.shape) and w.size != 0 and not is_dilated_transpose
    return node.op.name in ("max_pool", "avg_pool", "softmax", "mean") or stays_whole(node)


def _to_kernel(machine: Machine, choices: Choices, node: Node, inputs: Sequence[Value]) -> Value | None:
    if node.op not in (ops.MATMUL, ops.CONV, ops.CONV_TRANSPOSE, ops.MAX_POOL, ops.AVG_POOL):
        return sink_transpose(node, inputs)
    operands = [inputs[0], *map(as_constant, inputs[1:])]
    with choices.of(node.op.name, *operands, **node.params) as knobs:
        planner = Planner(machine, knobs)
        if node.op is ops.MATMUL:
            return _matmul(operands[0], operands[1], planner)
        return channels_first(_windowed(planner, node, channels_last(operands[0]), *operands[1:]))


def _windowed(planner: Planner, node: Node, x: Value, *weights: Value) -> Value:
    """x and the result are channels-last."""
    params, shape = node.params, channels_last_shape(node.output.shape)
    if node.op is ops.CONV:
        return _conv(planner, x, weights[0], **params)
    if node.op is ops.CONV_TRANSPOSE:
        geometry = {name: params[name] for name in ("groups", "strides", "pads")}
        return conv.conv_transpose(x, weights[0], shape, partial(_conv, planner), **geometry)
    if node.op is ops.MAX_POOL:
        return stencil(x, op="max", shape=shape, planner=planner, **params)
    return _avg_pool(x, shape, planner, **params)


def _matmul(a: Value, b: Value, planner: Planner) -> Value:
    if not dims.le(a.size * b.shape[-1], _SMALL_PRODUCT):
        if a.dtype == FLOAT32:
            return gemm(a, b, planner)
        if integer.is_narrow(a) and integer.is_narrow(b):
            return integer.matmul(a, b, planner)
    return ops.reduce("sum", ops.ELEMENTWISE["mul"](a[..., None], b[..., None, :, :]), -2)


def _conv(planner: Planner, x: Value, w: Value, *, groups: int, **geometry: Any) -> Value:
    shape = channels_last_shape(ops.CONV.infer(channels_first(x), w, groups=groups, **geometry).shape)  # type: ignore[union-attr]
    if w.shape[:2] == (groups, 1):
        with folding_everything():
            taps = ops.moveaxis(w[:, 0], 0, -1)
        # Floats multiply faster, and hold the sum of so few products of narrow integers exactly.
        dtype = FLOAT32 if dims.le(dims.product(w.shape[2:]) * 510**2, 2**24) else x.dtype
        operands = x.astype(dtype), taps.astype(dtype)
        return stencil(*operands, op="sum", shape=shape, planner=planner, kernel=w.shape[2:], **geometry).astype(
            x.dtype
        )
    if x.dtype != FLOAT32:
        return integer.convolve(x, w, shape, planner, groups=groups, **geometry)
    if groups == 1 and (size := winograd.tile_size(w, shape, planner.knobs, **geometry)):
        return winograd.convolve(x, w, shape, planner, size, geometry["pads"])
    return conv.conv(x, w, shape, planner, groups=groups, **geometry)


def _avg_pool(x: Value, shape: Shape, planner: Planner, *, count_pads: bool, **geometry: Any) -> Value:
    totals = stencil(x, op="sum", shape=shape, planner=planner, **geometry)
    if count_pads or set(geometry["pads"]) == {(0, 0)}:
        return totals / dims.product(geometry["kernel"])
    with folding_everything():
        ones = ops.patches(ops.full((1, 1, *x.shape[1:-1]), 1, x.dtype), **geometry)
        counts = ops.reduce("sum", ones, range(2, x.rank))
    return totals / channels_last(counts)

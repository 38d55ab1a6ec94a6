"""Convolutions of channels-last tensors, as matrix products whose rows are read straight from the image."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.backends.cpu.gemm import gemm
from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import Plan, Planner
from relay_onnx.backends.cpu.tiles import Product, Steps, depth_loop, pack
from relay_onnx.backends.narrow import at_own_width
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Index, Reader, flatten, unflatten
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.graph import Operand
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_FEW_CHANNELS = 16

_MOST_PIXELS = 9
"""Of a tile. Each has an address of its own, and x86 has no registers for more."""


def _type(*_: Value, shape: Shape, plan: Plan, **_params: Any) -> TensorType:
    return TensorType((dims.product(shape[:-1]), shape[-1]), plan.tile.factors.sum_dtype)


def conv(
    x: Value,
    w: Value,
    shape: Shape,
    planner: Planner,
    factors: Factors = Factors.FLOAT32,
    fill: Operand = 0,
    *,
    groups: int,
    strides: Any,
    pads: Any,
    dilations: Any,
) -> Value:
    """x and `shape` are channels-last, and the weights are as ONNX has them. The padding holds `fill`."""
    outputs, channels, *kernel = w.shape
    words = channels * factors.left_words
    if groups == 1 and set(kernel) == set(strides) == {1} and set(pads) == {(0, 0)}:
        return gemm(x, w.reshape(outputs, channels).T, planner, factors)
    if groups == 1 and dims.le(words, _FEW_CHANNELS - 1):
        # Once it is padded, a row of the window is contiguous, which gives the innermost loop some length.
        x = ops.pad(x, [pads[-1], (0, 0)], fill)
        pads = (*pads[:-1], (0, 0))
    depth = words * dims.product(kernel)
    row_bytes = 4 * words * dims.product(strides)
    plan = planner.product(groups, dims.product(shape[:-1]), outputs // groups, depth, row_bytes, factors, _MOST_PIXELS)
    with folding_everything():
        w = w.reshape(groups, outputs // groups, channels, *kernel).transpose(0, *range(3, w.rank + 1), 2, 1)
        w = at_own_width(w, planner.storage.has_float16)
        panels = pack(w, planner.storage.panel_width(plan.tile, w), len(kernel) + 1)
        padding = ops.full([words * kernel[-1] + 1], fill, x.dtype)
    geometry = {"strides": strides, "pads": pads, "dilations": dilations}
    return CONV(x, panels, padding, shape=shape, plan=plan, **geometry).reshape(*shape)


def conv_transpose(
    x: Value, w: Value, shape: Shape, convolve: Callable[..., Value], *, groups: int, strides: Any, pads: Any
) -> Value:
    """An undilated transposed convolution: each position within a stride is a plain convolution with its own taps.

    x and `shape` are channels-last, as are the argument and the result of `convolve`.
    """
    inputs, outputs, *kernel = w.shape
    spatial = range(len(kernel))
    taps = [dims.ceildiv(size, stride) for size, stride in zip(kernel, strides, strict=True)]
    with folding_everything():
        w = ops.pad(w, [(0, taps[axis] * strides[axis] - kernel[axis]) for axis in spatial])
        w = w.reshape(groups, inputs // groups, outputs, *(n for pair in zip(taps, strides, strict=True) for n in pair))
        w = w.transpose(0, *(4 + 2 * axis for axis in spatial), 2, 1, *(3 + 2 * axis for axis in spatial))
        w = w.reshape(groups * int(np.prod(strides)) * outputs, inputs // groups, *taps)
        for axis in spatial:
            w = ops.flip(w, 2 + axis)
    ones = (1,) * len(kernel)
    y = convolve(x, w, groups=groups, strides=ones, pads=tuple((n - 1, n - 1) for n in taps), dilations=ones)
    batch, *sizes, _ = y.shape
    y = y.reshape(batch, *sizes, groups, *strides, outputs)
    interleaved = (position for axis in spatial for position in (1 + axis, len(kernel) + 2 + axis))
    y = y.transpose(0, *interleaved, len(kernel) + 1, y.rank - 1)
    y = y.reshape(batch, *(sizes[axis] * strides[axis] for axis in spatial), groups * outputs)
    for axis in spatial:
        y = ops.shifted(y, 1 + axis, pads[axis][0], shape[1 + axis])
    return y


def tapped_pixel(code: Code, node: Node, position: Sequence[Dim], tap: Sequence[Dim]) -> tuple[Index, Term | bool]:
    """The pixel of the node's image that one tap of a window reads, and whether it exists or is padding."""
    params = node.params
    sizes = node.inputs[0].shape[1:]
    axes = zip(position[1:], tap, params["strides"], params["pads"], params["dilations"], strict=True)
    source = [at * stride + offset * dilation - before for at, offset, stride, (before, _), dilation in axes]
    padded = [axis for axis, pair in enumerate(params["pads"]) if pair != (0, 0)]
    return (position[0], *source), code.within([source[axis] for axis in padded], [sizes[axis] for axis in padded])


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (x, panels, outside) = node.inputs
    params = node.params
    assert isinstance(code, CpuCode)
    groups, panel_count, *kernel, stored_run, width = panels.shape
    group_channels = run = stored_run * params["plan"].tile.factors.left_words
    columns = params["shape"][-1] // groups
    if groups == 1 and params["pads"][-1] == (0, 0) and params["dilations"][-1] == 1:
        run = run * kernel[-1]
        kernel = [*kernel[:-1], 1]
    image = reader.dense(x)
    padding = reader.dense(outside)

    def pixel(group: Dim, position: Sequence[Dim], tap: Sequence[Dim]) -> Memory:
        source, exists = tapped_pixel(code, node, position, tap)
        address = image.address(flatten((*source, group * group_channels), x.shape))
        if isinstance(exists, Term):
            address = code.choose_address(exists, address, padding.address())
        return code.memory(address, x.dtype)

    def steps(index: Sequence[Dim], rows: Sequence[Dim]) -> Steps:
        extents = params["shape"][:-1]
        positions = [tuple(map(code.opaque, unflatten(row, extents), extents)) for row in rows]
        with code.loops(kernel) as tap:
            pixels = [pixel(index[0], position, tap) for position in positions]
            with depth_loop(code, params["plan"].tile, run) as channel:
                yield flatten(tap, kernel) * run + channel, [partial(memory.load, channel) for memory in pixels]

    Product(
        code,
        params["plan"].tile,
        node.output.shape[0],
        columns,
        dims.product(kernel) * run,
        panels=reader.dense(panels),
        first_panel=lambda index: index[0] * panel_count,
        steps=steps,
        finish=lambda index, row, column, result: reader.finish((row, index[0] * columns + column), result),
        stored_width=width,
        residuals=reader.residuals if groups == 1 else (),
        is_wide=reader.gains_by_wide_vectors,
    ).write([groups], params["plan"])


CONV = KernelPrimitive("direct_conv", _type, template=Template(_write, (Need.DENSE,), has_epilogue=True))
"""(image, packed weights, a pixel of padding) to [pixels, channels], which reshapes to `shape`."""

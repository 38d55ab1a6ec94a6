"""Convolutions with too few outputs to fill a vector, over channels-first tensors.

The tile of a matrix product is turned round: its rows are the outputs, and its vectors run along a row of the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from relay_onnx.backends.cpu.isa import CpuCode, InstructionSet
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import CpuOptions, Planner, best_tiles
from relay_onnx.backends.cpu.products import suits_conv
from relay_onnx.backends.cpu.stencil import suits_groups
from relay_onnx.backends.cpu.tiles import Product, Steps
from relay_onnx.codegen.reader import Reader, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Graph, Node, Shape, Value, dims, ops
from relay_onnx.core.rewrite import as_constant, rewrite
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_PRODUCTS = (ops.CONV, ops.CONV_TRANSPOSE, ops.MATMUL)

_SHALLOW = 64
"""With so few terms in each sum, transposing the result would cost more than computing it."""

_WIDE = 256
"""A wider row, or an open one, costs as much for each pixel."""

_MOVING_COST = 3
"""Issue slots to move one element between the layouts."""

_UNALIGNED_COST = 1.3
"""Most of its vectors straddle two cache lines."""


def lower_convolutions(graph: Graph, options: CpuOptions) -> Graph:
    """Take those that would do worse with their channels last."""
    feeds_products: set[Value] = set()
    for node in reversed(list(graph.walk())):
        if node.op in _PRODUCTS or not feeds_products.isdisjoint(node.outputs):
            feeds_products.update(node.operands)
    convolutions = (node for node in graph.walk() if node.op is ops.CONV and suits_conv(node))
    taken = {node for node in convolutions if suits(node, options.isa, node.output in feeds_products)}

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if node not in taken:
            return None
        w = as_constant(inputs[1])
        with options.planning("planar_conv", inputs[0], w, **node.params) as planner:
            return _convolve(inputs[0], w, node.output.shape, planner, **node.params)

    return rewrite(graph, rule) if taken else graph


def suits(node: Node, isa: InstructionSet, feeds_products: bool) -> bool:
    """Whether it takes fewer issue slots for a row of pixels than vectors along the outputs do."""
    groups = node.params["groups"]
    (outputs, channels, *kernel) = map(estimate, node.inputs[1].shape)
    width = min(dims.bounds(node.output.shape[-1])[1], _WIDE)
    if not kernel or width < isa.lanes or (channels != 1 and suits_groups(node.inputs[1], groups, isa.lanes)):
        return False
    if len(kernel) == 1 and groups * channels * kernel[0] <= _SHALLOW and width >= 4 * isa.lanes and not feeds_products:
        return True
    if outputs >= isa.lanes * (1 if channels == 1 else groups):
        return False
    each = outputs // groups
    depth = estimate(dims.product((channels, *kernel)))
    along_outputs = best_tiles(isa, width, each)[0].cost(width, each) * depth * (1 if channels == 1 else groups)
    along_rows = best_tiles(isa, each, width)[0].cost(each, width) * depth * groups
    moved = width * (outputs + groups * channels * estimate(dims.product(node.params["strides"])))
    return bool(_UNALIGNED_COST * along_rows + _MOVING_COST * moved < along_outputs)


def _convolve(
    x: Value, w: Value, shape: Shape, planner: Planner, *, groups: int, strides: Any, pads: Any, dilations: Any
) -> Value:
    """Each phase of the last stride is stored as a row of its own, so that every tap reads whole vectors."""
    depth = dims.product(w.shape[1:])
    lines = shape[0] * groups * dims.product(shape[2:-1])
    plan = planner.product(lines, w.shape[0] // groups, shape[-1], depth, 4 * depth, Factors.FLOAT32)
    stride = strides[-1]
    reach = (w.shape[-1] - 1) * dilations[-1]
    length = dims.ceildiv(shape[-1], plan.tile.columns) * plan.tile.columns + reach // stride
    padded = ops.shifted(ops.pad(x, [*pads[:-1], (0, 0)]), x.rank - 1, -pads[-1][0], length * stride)
    phases = ops.moveaxis(padded.reshape(*padded.shape[:-1], length, stride), -1, -2)
    plan = replace(plan, prefetch=False)
    return PLANAR_CONV(phases, w, shape=shape, plan=plan, groups=groups, strides=strides, dilations=dilations)


@dataclass(frozen=True)
class _ProductWithImage(Product):
    """Its panels are the image itself, in which `first_panel` and the positions of `steps` are offsets."""

    def _starts(self, index: Sequence[Dim], panel: Dim) -> list[Dim]:
        first = self.first_panel(index) + panel * self.tile.columns
        return [first + vector * self.tile.lanes for vector in range(self.tile.vectors)]


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (phases, w) = node.inputs
    params = node.params
    (outputs, channels, *kernel) = w.shape
    (batch, _, *lines, width) = node.output.shape
    each = outputs // params["groups"]
    stride = params["strides"][-1]

    def corner(index: Sequence[Dim]) -> Dim:
        (image, group, *line) = index
        source = (position * step for position, step in zip(line, params["strides"], strict=False))
        return flatten((image, group * channels, *source, 0, 0), phases.shape)

    def steps(index: Sequence[Dim], rows: Sequence[Dim]) -> Steps:
        with code.loops((channels, *kernel)) as (channel, *tap):
            *down, across = (place * dilation for place, dilation in zip(tap, params["dilations"], strict=True))
            offset = flatten((0, channel, *down, across % stride, across // stride), phases.shape)
            yield offset, [partial(reader.at, w, (index[1] * each + row, channel, *tap)) for row in rows]

    def finish(index: Sequence[Dim], row: Dim, column: Dim, result: Term) -> None:
        (image, group, *line) = index
        reader.finish((image, group * each + row, *line, column), result)

    plan = params["plan"]
    sizes = (each, width, dims.product(w.shape[1:]))
    product = _ProductWithImage(code, plan.tile, *sizes, reader.dense(phases), corner, finish, steps, stored_width=1)
    product.write((batch, params["groups"], *lines), plan)


PLANAR_CONV = KernelPrimitive(
    "planar_conv", ops.shaped_type, template=Template(_write, (Need.DENSE,), has_epilogue=True)
)
"""(padded image as [batch, channels, *lines, phase, pixels], weights)"""

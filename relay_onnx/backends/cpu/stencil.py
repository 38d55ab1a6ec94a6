"""Windows that keep the channels apart, over channels-last tensors: depthwise convolution and pooling."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.plans import Planner
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Dim, Node, Shape, Value, dims, ops
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_PIXELS = 4
"""Neighbours that are computed together, so that they share loads and hide each other's latency."""

_MAX_UNROLLED_TAPS = 7
_LEAST_SEPARATED_TAPS = 16


def stencil(x: Value, *weights: Value, op: str, shape: Shape, planner: Planner, **geometry: Any) -> Value:
    """The sum or max over each window. Weights, if given, are [*kernel, channels] and scale the terms of a sum."""
    pixels = choose_pixels(planner, op, x.shape[-2], shape[-2], **geometry)
    threads = planner.threads(dims.product((*shape, *geometry["kernel"])) // planner.isa.lanes)
    return STENCIL(x, *weights, op=op, shape=shape, pixels=pixels, threads=threads, **geometry)


def pool(x: Value, op: str, shape: Shape, planner: Planner, **geometry: Any) -> Value:
    """Large windows that overlap are pooled along one axis after another."""
    if x.rank == 3 or not dims.le(
        _LEAST_SEPARATED_TAPS * dims.product(geometry["strides"]), dims.product(geometry["kernel"])
    ):
        return stencil(x, op=op, shape=shape, planner=planner, **geometry)
    idle = {"kernel": 1, "strides": 1, "pads": (0, 0), "dilations": 1}
    for axis in range(x.rank - 2):
        along = {
            name: tuple(given if other == axis else idle[name] for other, given in enumerate(geometry[name]))
            for name in idle
        }
        x = stencil(x, op=op, shape=ops.replaced(x.shape, 1 + axis, shape[1 + axis]), planner=planner, **along)
    return x


def choose_pixels(planner: Planner, op: str, source: Dim, width: Dim, **geometry: Any) -> int:
    _, inside = _inner_columns(source, width, **geometry)
    usual = _PIXELS + 1 if isinstance(inside, int) and inside % (_PIXELS + 1) < inside % _PIXELS else _PIXELS
    usual = 2 if op == "max" else usual  # as tuning finds
    return planner.knobs.choose("pixels", usual, (6, 3, 5, 4, 7, 8, 2, 10, 12))


def _inner_columns(
    source: Dim, width: Dim, *, kernel: Any, strides: Any, pads: Any, dilations: Any, **_: Any
) -> tuple[Dim, Dim]:
    """The first column whose window lies inside a row of `source` pixels, and how many such columns there are."""
    stride = strides[-1]
    before = pads[-1][0]
    span = ops.window_span(kernel[-1], dilations[-1])
    first = dims.minimum(dims.ceildiv(before, stride), width)
    return first, dims.maximum(dims.minimum((source + before - span) // stride + 1, width) - first, 0)


@dataclass(frozen=True)
class Windows:
    """Those of a node that has STENCIL's parameters."""

    reader: Reader
    node: Node
    sizes: Shape
    """Of the image's spatial axes."""
    read: Callable[[Sequence[Dim]], Term]
    """An element of the image."""
    channels: Callable[[], Iterator[Dim]]
    """Writes the loops over the channels."""
    weights: Value | None

    def write_row(self, index: Sequence[Dim]) -> None:
        """Whole groups of pixels whose windows lie inside the row need no tests. The others go one at a time."""
        code = self.reader.code
        params = self.node.params
        width = self.node.output.shape[-2]
        pixels = params["pixels"]
        (first, inside) = _inner_columns(self.sizes[-1], width, **params)
        groups = inside // pixels if params["kernel"][-1] <= _MAX_UNROLLED_TAPS else 0
        if groups != 0:
            with code.loop(groups) as group:
                self._write_pixels(index, [first + group * pixels + pixel for pixel in range(pixels)], is_inside=True)
        if width - groups * pixels != 0:
            with code.loop(width - groups * pixels) as edge:
                column = code.opaque(edge + groups * pixels * dims.less(first - 1, edge), width)
                self._write_pixels(index, [column], is_inside=False)

    def _write_pixels(self, index: Sequence[Dim], columns: Sequence[Dim], is_inside: bool) -> None:
        code = self.reader.code
        result = self.node.output
        kernel = self.node.params["kernel"]
        for channel in self.channels():
            totals = [
                Total(code, self.node.params["op"], result.dtype, dims.product(kernel), code.lanes) for _ in columns
            ]
            with code.loops(kernel[:-1]) as taps:
                line = [self._source(axis, index[1 + axis], tap) for axis, tap in enumerate(taps)]
                with code.when(code.within(line, self.sizes[:-1])):
                    for tap in range(kernel[-1]) if is_inside else self._existing_taps(columns[0]):
                        for total, column in zip(totals, columns, strict=True):
                            element = self.read((index[0], *line, self._source(-1, column, tap), channel))
                            self._add(total, element, (*taps, tap, channel))
            for total, column in zip(totals, columns, strict=True):
                self.reader.finish((*index, code.opaque(column, result.shape[-2]), channel), total.get())

    def _add(self, total: Total, element: Term, tap: Sequence[Dim]) -> None:
        if self.weights is None:
            total.add(element)
        else:
            total.add_product(element, self.reader.at(self.weights, tap))

    def _source(self, axis: int, position: Dim, tap: Dim) -> Dim:
        stride, dilation, (before, _) = (self.node.params[name][axis] for name in ("strides", "dilations", "pads"))
        source: Dim = position * stride + tap * dilation - before
        return source

    def _existing_taps(self, column: Dim) -> Iterator[Dim]:
        code = self.reader.code
        taps = self.node.params["kernel"][-1]
        with code.loop(taps) as tap, code.when(code.within([self._source(-1, column, tap)], self.sizes[-1:])):
            yield tap


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (x, *weights) = node.inputs
    assert isinstance(code, CpuCode)
    channels = partial(code.vectors, x.shape[-1])
    windows = Windows(reader, node, x.shape[1:-1], partial(reader.at, x), channels, next(iter(weights), None))
    operations = node.output.size * dims.product(node.params["kernel"]) // code.vector_lanes
    with code.tasks(node.output.shape[:-2], node.params["threads"] and code.may_gain_by_threads(operations)) as index:
        windows.write_row(index)


STENCIL = KernelPrimitive("stencil", ops.shaped_type, template=Template(_write, (Need.DENSE,), has_epilogue=True))

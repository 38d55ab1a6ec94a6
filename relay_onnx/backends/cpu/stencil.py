"""Windows over channels-last tensors that mix few channels or none: depthwise convolution, small groups, pooling."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.plans import Planner
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Dim, Node, Shape, Value, dims, ops
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_PIXELS = (7, 8, 6, 5, 4, 3, 2)
"""Neighbours that are computed together, so that they share loads and hide each other's latency."""

_PIXELS_OF_OPEN_ROWS = 6

_MAX_UNROLLED_TAPS = 7
_LEAST_SEPARATED_TAPS = 16
_ENOUGH_ROWS = 16
_LARGEST_GROUP = 32


def stencil(x: Value, *weights: Value, op: str, shape: Shape, planner: Planner, **geometry: Any) -> Value:
    """The sum or max over each window. Weights, if given, are [*kernel, channels of a group, channels]."""
    pixels = choose_pixels(planner, op, shape[-2])
    threads = planner.threads(_operations(x, shape, weights, geometry["kernel"], planner.isa.lanes))
    return STENCIL(x, *weights, op=op, shape=shape, pixels=pixels, threads=threads, **geometry)


def pool(x: Value, op: str, shape: Shape, planner: Planner, **geometry: Any) -> Value:
    """Large windows that overlap are pooled along one axis after another."""
    least_taps = _LEAST_SEPARATED_TAPS * dims.product(geometry["strides"])
    if x.rank == 3 or not dims.le(least_taps, dims.product(geometry["kernel"])):
        return stencil(x, op=op, shape=shape, planner=planner, **geometry)
    idle = {"kernel": 1, "strides": 1, "pads": (0, 0), "dilations": 1}
    for axis in range(x.rank - 2):
        along = {
            name: tuple(given if other == axis else idle[name] for other, given in enumerate(geometry[name]))
            for name in idle
        }
        x = stencil(x, op=op, shape=ops.replaced(x.shape, 1 + axis, shape[1 + axis]), planner=planner, **along)
    return x


def taps_of(w: Value) -> Value:
    """A convolution's weights, as `stencil` takes them."""
    with folding_everything():
        return w.transpose(*range(2, w.rank), 1, 0)


def _operations(x: Value, shape: Shape, weights: Sequence[Value], kernel: Shape, lanes: int) -> Dim:
    """Reading the image counts too, since one thread would have to fetch it from the others' caches."""
    return (dims.product((*shape, *(weights[0].shape[:-1] if weights else kernel))) + 2 * x.size) // lanes


def suits_groups(w: Value, groups: int, lanes: int) -> bool:
    """Whether each channel is on its own, or in a group so small that a matrix product would hardly begin."""
    (outputs, size, *kernel) = w.shape
    if not isinstance(size, int) or outputs != groups * size:
        return False
    lines_up = lanes % size == 0 or size % lanes == 0
    is_small = size <= _LARGEST_GROUP and dims.le(dims.product(kernel), _MAX_UNROLLED_TAPS**2)
    return size == 1 or (groups > 1 and lines_up and is_small)


def choose_pixels(planner: Planner, op: str, width: Dim) -> int:
    usual = _PIXELS_OF_OPEN_ROWS
    if op == "max":
        usual = 4 if planner.isa.lanes == 16 else 2  # as tuning finds
    elif isinstance(width, int):
        usual = 1 if width == 1 else min(_PIXELS, key=lambda pixels: math.ceil(width / pixels) * (pixels + 2))
    return planner.knobs.choose("pixels", usual, (*_PIXELS, 10, 12))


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

    @property
    def groups(self) -> Dim:
        """Of pixels, in a row."""
        return dims.ceildiv(self.node.output.shape[-2], self.node.params["pixels"])

    def write_row(self, index: Sequence[Dim]) -> None:
        with self.reader.code.loop(self.groups) as group:
            self.write_group(index, group)

    def write_group(self, index: Sequence[Dim], group: Dim) -> None:
        """Pixels whose windows all lie inside the row need no tests."""
        code = self.reader.code
        pixels = self.node.params["pixels"]
        first = group * pixels
        (least, stop) = self._inner_groups()
        is_inside = code.within([group - least], [dims.maximum(stop - least, 0)])
        if not dims.le(stop, least):
            with code.when(is_inside):
                self._write_pixels(index, first, is_inside=True)
        if isinstance(is_inside, Term):
            with code.when(~is_inside):
                self._write_pixels(index, first, is_inside=False)

    def _inner_groups(self) -> tuple[Dim, Dim]:
        params = self.node.params
        stride = params["strides"][-1]
        before = params["pads"][-1][0]
        span = ops.window_span(params["kernel"][-1], params["dilations"][-1])
        stop = dims.minimum((self.sizes[-1] + before - span) // stride + 1, self.node.output.shape[-2])
        return dims.ceildiv(before, stride * params["pixels"]), stop // params["pixels"]

    def _write_pixels(self, index: Sequence[Dim], first: Dim, is_inside: bool) -> None:
        code = self.reader.code
        result = self.node.output
        kernel = self.node.params["kernel"]
        columns = [first + pixel for pixel in range(self.node.params["pixels"])]
        read = self.read if is_inside else self._padded
        for channel in self.channels():
            totals = [
                Total(code, self.node.params["op"], result.dtype, dims.product(kernel), code.lanes) for _ in columns
            ]
            with code.loops(kernel[:-1]) as taps:
                line = [self._source(axis, index[1 + axis], tap) for axis, tap in enumerate(taps)]
                with code.when(code.within([*line, 0], self.sizes)):
                    for member in self._members():
                        for tap in self._taps_of_row():
                            for total, column in zip(totals, columns, strict=True):
                                pixel = (index[0], *line, self._source(-1, column, tap))
                                element = self._of_group(read, pixel, channel, member)
                                self._add(total, element, (*taps, tap, member, channel))
            results = code.scratch(len(totals) * code.lanes, result.dtype)
            for number, total in enumerate(totals):
                results.store(number * code.lanes, total.get())
            count = len(totals) if is_inside else dims.minimum(result.shape[-2] - first, len(totals))
            with code.loop(count) as offset:
                place = (*index, code.opaque(first + offset, result.shape[-2]), channel)
                self.reader.finish(place, results[offset * code.lanes + code.lane])

    @property
    def _group(self) -> int:
        """How many channels are mixed."""
        size = 1 if self.weights is None else self.weights.shape[-2]
        assert isinstance(size, int)
        return size

    def _members(self) -> Iterator[Dim]:
        """The places in a group. A shuffle needs a fixed one."""
        if self._group < self.reader.code.lanes:
            yield from range(self._group)
        else:
            with self.reader.code.loop(self._group) as member:
                yield member

    def _of_group(self, read: Callable[[Sequence[Dim]], Term], pixel: Sequence[Dim], channel: Dim, member: Dim) -> Term:
        """For each lane, one channel of its group."""
        code = self.reader.code
        group = self._group
        if group == 1:
            return read((*pixel, channel))
        if group >= code.lanes:
            return read((*pixel, (channel - code.lane) // group * group + member))
        assert isinstance(member, int)
        key = (self.node, member, *pixel, channel)
        if key not in code.computed:
            order = [lane - lane % group + member for lane in range(code.lanes)]
            code.computed[key] = read((*pixel, channel)).shuffled(order)
        return code.computed[key]

    def _padded(self, index: Sequence[Dim]) -> Term:
        """A column outside the row reads the nearest one, and then drops it."""
        code = self.reader.code
        key = (self.node, *index)
        if key not in code.computed:
            (*line, column, channel) = index
            width = self.sizes[-1]
            element = self.read((*line, code.opaque(dims.clamp(column, 0, width - 1), width), channel))
            exists = code.within([column], [width])
            identity = code.literal(ops.identity_element(self.node.params["op"], element.dtype), element.dtype)
            code.computed[key] = exists.select(element, identity) if isinstance(exists, Term) else element
        return code.computed[key]

    def _taps_of_row(self) -> Iterable[Dim]:
        taps = self.node.params["kernel"][-1]
        if taps <= _MAX_UNROLLED_TAPS:
            yield from range(taps)
        else:
            with self.reader.code.loop(taps) as tap:
                yield tap

    def _add(self, total: Total, element: Term, tap: Sequence[Dim]) -> None:
        if self.weights is None:
            total.add(element)
        else:
            total.add_product(element, self.reader.at(self.weights, tap))

    def _source(self, axis: int, position: Dim, tap: Dim) -> Dim:
        stride, dilation, (before, _) = (self.node.params[name][axis] for name in ("strides", "dilations", "pads"))
        source: Dim = position * stride + tap * dilation - before
        return source


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (x, *weights) = node.inputs
    assert isinstance(code, CpuCode)
    is_wide = reader.gains_by_wide_vectors and code.isa.registers >= 32 and all(w.shape[-2] == 1 for w in weights)
    channels = partial(code.vectors, x.shape[-1], lanes=code.vector_lanes * (2 if is_wide else 1))
    windows = Windows(reader, node, x.shape[1:-1], partial(reader.at, x), channels, next(iter(weights), None))
    operations = _operations(x, node.output.shape, weights, node.params["kernel"], code.vector_lanes)
    threads = node.params["threads"] and code.may_gain_by_threads(operations)
    rows = node.output.shape[:-2]
    if estimate(dims.product(rows[1:])) >= _ENOUGH_ROWS:
        with code.tasks(rows, threads) as index:
            windows.write_row(index)
    else:
        with code.tasks((*rows, windows.groups), threads) as (*index, group):
            windows.write_group(index, group)


STENCIL = KernelPrimitive("stencil", ops.shaped_type, template=Template(_write, (Need.DENSE,), has_epilogue=True))

"""Windows that keep the channels apart, over channels-last tensors: depthwise convolution and pooling."""

from collections.abc import Iterator, Sequence
from typing import Any

from relay_onnx.core import Dim, Node, Shape, Value, dims, ops
from relay_onnx.core.primitive import Primitive
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.code import Code
from relay_onnx.kernels.cpu.machine import CpuCode, is_worth_threads
from relay_onnx.kernels.cpu.plans import Planner
from relay_onnx.kernels.fusion import Need, Template
from relay_onnx.kernels.reader import Reader

_PIXELS = 4
"""Neighbours that are computed together, so that they share loads and hide each other's latency."""

_MAX_UNROLLED_TAPS = 7


STENCIL = Primitive("stencil", ops.shaped_type)


def stencil(x: Value, *weights: Value, op: str, shape: Shape, planner: Planner, **geometry: Any) -> Value:
    """The sum or max over each window. Weights, if given, are [*kernel, channels] and scale the terms of a sum."""
    _, inside = _inner_columns(x.shape[-2], shape[-2], **geometry)
    usual = _PIXELS + 1 if isinstance(inside, int) and inside % (_PIXELS + 1) < inside % _PIXELS else _PIXELS
    pixels = planner.knobs.choose("pixels", usual, (6, 3, 5, 4, 7, 8, 2, 10, 12))
    work = dims.product((*shape, *geometry["kernel"])) // planner.machine.lanes
    threads = planner.knobs.switch("threads", is_worth_threads(work))
    return STENCIL(x, *weights, op=op, shape=shape, pixels=pixels, threads=threads, **geometry)


def _inner_columns(
    source: Dim, width: Dim, *, kernel: Any, strides: Any, pads: Any, dilations: Any, **_: Any
) -> tuple[Dim, Dim]:
    """The first column whose window lies inside a row of `source` pixels, and how many such columns there are."""
    stride, before, span = strides[-1], pads[-1][0], ops.window_span(kernel[-1], dilations[-1])
    first = dims.minimum(dims.ceildiv(before, stride), width)
    return first, dims.maximum(dims.minimum((source + before - span) // stride + 1, width) - first, 0)


def _source(node: Node, axis: int, position: Dim, tap: Dim) -> Dim:
    stride, dilation, (before, _) = (node.params[name][axis] for name in ("strides", "dilations", "pads"))
    source: Dim = position * stride + tap * dilation - before
    return source


def _write(reader: Reader, node: Node) -> None:
    """Whole groups of pixels whose windows lie inside the row need no tests. The others go one at a time."""
    code, x, params = reader.code, node.inputs[0], node.params
    assert isinstance(code, CpuCode)
    (*outer, width, _), pixels = node.output.shape, params["pixels"]
    first, inside = _inner_columns(x.shape[-2], width, **params)
    groups = inside // pixels if params["kernel"][-1] <= _MAX_UNROLLED_TAPS else 0
    with code.tasks(outer, params["threads"]) as index:
        if groups != 0:
            with code.loop(groups) as group:
                columns = [first + group * pixels + pixel for pixel in range(pixels)]
                _write_pixels(reader, node, index, columns, is_inside=True)
        if width - groups * pixels != 0:
            with code.loop(width - groups * pixels) as edge:
                column = code.opaque(edge + groups * pixels * dims.less(first - 1, edge), width)
                _write_pixels(reader, node, index, [column], is_inside=False)


def _write_pixels(reader: Reader, node: Node, index: Sequence[Dim], columns: Sequence[Dim], is_inside: bool) -> None:
    code, (x, *weights), kernel, op = reader.code, node.inputs, node.params["kernel"], node.params["op"]
    identity = code.literal(ops.identity_element(op, x.dtype), x.dtype)
    for channel in code.vectors(node.output.shape[-1]):
        totals = [code.variable(identity, code.lanes) for _ in columns]
        with code.loops(kernel[:-1]) as taps:
            line = [_source(node, axis, index[1 + axis], tap) for axis, tap in enumerate(taps)]
            with code.when(code.within(line, x.shape[1:-2])):
                for tap in range(kernel[-1]) if is_inside else _existing_taps(code, node, columns[0]):
                    for total, column in zip(totals, columns, strict=True):
                        element = reader.at(x, (index[0], *line, _source(node, -1, column, tap), channel))
                        if weights:
                            total.set(
                                arithmetic.fma(element, reader.at(weights[0], (*taps, tap, channel)), total.get())
                            )
                        else:
                            total.set(arithmetic.COMBINERS[op](total.get(), element))
        for total, column in zip(totals, columns, strict=True):
            reader.finish((*index, code.opaque(column, node.output.shape[-2]), channel), total.get())


def _existing_taps(code: Code, node: Node, column: Dim) -> Iterator[Dim]:
    with (
        code.loop(node.params["kernel"][-1]) as tap,
        code.when(code.within([_source(node, -1, column, tap)], [node.inputs[0].shape[-2]])),
    ):
        yield tap


TEMPLATES = {"stencil": Template(_write, (Need.DENSE,), has_epilogue=True)}

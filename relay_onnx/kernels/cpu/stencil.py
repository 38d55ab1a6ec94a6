"""Windows that keep the channels apart, over channels-last tensors: depthwise convolution and pooling."""

from collections.abc import Callable, Sequence
from typing import Any

from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.primitive import Primitive
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.code import Term
from relay_onnx.kernels.fusion import Need, Template
from relay_onnx.kernels.reader import Reader

_PIXELS = 4
"""Neighbours that are computed together, so that they share loads and hide each other's latency."""

_MAX_UNROLLED_TAPS = 7


def _type(x: Value, *_: Value, shape: Shape, **_params: Any) -> TensorType:
    return TensorType(shape, x.dtype)


STENCIL = Primitive("stencil", _type)
"""The sum or max over each window. A second operand, [*kernel, channels], weights the terms of a sum."""


def _write(reader: Reader, node: Node) -> None:
    code, (x, *weights), params = reader.code, node.inputs, node.params
    *outer, width, channels = node.output.shape
    kernel, op = params["kernel"], params["op"]
    identity = code.literal(ops.identity_element(op, x.dtype), x.dtype)

    def source(axis: int, position: Dim, tap: Dim) -> Dim:
        return position * params["strides"][axis] + tap * params["dilations"][axis] - params["pads"][axis][0]  # type: ignore[no-any-return]

    def write_pixels(index: Sequence[Dim], columns: Sequence[Dim], each_tap: Callable[[Any], None]) -> None:
        for channel in code.vectors(channels):
            totals = [code.variable(identity, code.lanes) for _ in columns]
            with code.loops(kernel[:-1]) as taps:
                line = [source(axis, index[1 + axis], tap) for axis, tap in enumerate(taps)]

                def add_tap(tap: Dim) -> None:
                    for total, column in zip(totals, columns, strict=True):  # noqa: B023
                        element = reader.at(x, (index[0], *line, source(-1, column, tap), channel))  # noqa: B023
                        total.set(
                            _accumulate(
                                op, total.get(), element, [reader.at(w, (*taps, tap, channel)) for w in weights]
                            )
                        )

                with code.when(code.within(line, x.shape[1:-2])):
                    each_tap(add_tap)
            for total, column in zip(totals, columns, strict=True):
                reader.finish((*index, column, channel), total.get())

    def all_taps(add_tap: Callable[[Dim], None]) -> None:
        for tap in range(kernel[-1]):
            add_tap(tap)

    # Whole groups of pixels whose windows lie inside the row need no tests. The others go one at a time.
    stride, before = params["strides"][-1], params["pads"][-1][0]
    span = ops.window_span(kernel[-1], params["dilations"][-1])
    first = dims.minimum(dims.ceildiv(before, stride), width)
    inside = dims.maximum(dims.minimum((x.shape[-2] + before - span) // stride + 1, width) - first, 0)
    pixels = _PIXELS + 1 if isinstance(inside, int) and inside % (_PIXELS + 1) < inside % _PIXELS else _PIXELS
    groups = inside // pixels if kernel[-1] <= _MAX_UNROLLED_TAPS else 0
    with code.parallel(outer, width * channels * dims.product(kernel) // code.vector_lanes) as index:
        if groups != 0:
            with code.loop(groups) as group:
                start = first + group * pixels
                write_pixels(index, [code.opaque(start + pixel, width) for pixel in range(pixels)], all_taps)
        if width - groups * pixels != 0:
            with code.loop(width - groups * pixels) as edge:
                column = code.opaque(edge + groups * pixels * dims.less(first - 1, edge), width)

                def existing_taps(add_tap: Callable[[Dim], None]) -> None:
                    with code.loop(kernel[-1]) as tap, code.when(code.within([source(-1, column, tap)], [x.shape[-2]])):
                        add_tap(tap)

                write_pixels(index, [column], existing_taps)


def _accumulate(op: str, total: Term, element: Term, weight: Sequence[Term]) -> Term:
    return arithmetic.fma(element, weight[0], total) if weight else arithmetic.COMBINERS[op](total, element)


TEMPLATES = {"stencil": Template(_write, (Need.DENSE,), has_epilogue=True)}

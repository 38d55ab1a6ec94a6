"""Convolutions on the matrix unit, which needs the pixels under a tap to be a constant distance apart.

So the image is padded, and where there is a stride its lines are sorted by their place within that. The product then
runs along all the pixels, and those whose windows hang over the end of a line are dropped.
"""

from collections.abc import Sequence
from typing import Any

from relay_onnx.backends.cpu.amx import AmxProduct, Taps
from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import Planner
from relay_onnx.backends.cpu.tiles import pack
from relay_onnx.codegen.reader import Reader, flatten, unflatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.fusion import WORDS
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template


def conv(x: Value, w: Value, shape: Shape, planner: Planner, *, strides: Any, pads: Any, dilations: Any) -> Value:
    """x is channels-last, in bfloat16's bits. The weights are words, laid out as ONNX has them."""
    outputs, words, *kernel = w.shape
    spatial = range(len(kernel))
    sizes = [
        shape[1 + axis] + (ops.window_span(kernel[axis], dilations[axis]) - 1) // strides[axis] for axis in spatial
    ]
    ends = [sizes[axis] * strides[axis] - x.shape[1 + axis] - pads[axis][0] for axis in spatial]
    x = ops.pad(x, [*((pads[axis][0], dims.maximum(ends[axis], 0)) for axis in spatial), (0, 0)])
    for axis in spatial:
        x = ops.window(x, 1 + axis, 0, sizes[axis] * strides[axis])
    x = x.reshape(shape[0], *(n for pair in zip(sizes, strides, strict=True) for n in pair), 2 * words)
    x = x.transpose(
        *(2 + 2 * axis for axis in spatial[:-1]), 0, *(1 + 2 * axis for axis in spatial), x.rank - 2, x.rank - 1
    )

    rows = shape[0] * dims.product(sizes)
    row_bytes = 4 * words * dims.product(strides)
    plan = planner.product(1, rows, outputs, words * dims.product(kernel), row_bytes, Factors.BFLOAT16)
    with folding_everything():
        panels = pack(w.transpose(*range(2, w.rank), 1, 0), plan.tile.columns, len(kernel) + 1)
    return AMX_CONV(WORDS(x), panels[None], shape=shape, plan=plan, dilations=dilations).reshape(*shape)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    x, panels = node.inputs
    *extents, columns = node.params["shape"]
    dilations = node.params["dilations"]
    _, _, *kernel, words, _ = panels.shape
    strides = x.shape[: len(kernel) - 1]
    sizes = x.shape[len(strides) : -2]
    looped = [*kernel[:-1], 1] if dilations[-1] == 1 else kernel
    run = words * kernel[-1] // looped[-1]
    last = flatten([extent - 1 for extent in extents], sizes)
    rows = code.opaque(dims.maximum(last + 1, 0) * dims.minimum(dims.product(extents), 1))

    def taps(_: Sequence[Dim]) -> Taps:
        with code.loops(looped) as tap:
            *lines, pixel = (position * dilation for position, dilation in zip(tap, dilations, strict=True))
            places = [line % stride for line, stride in zip(lines, strides, strict=True)]
            shifts = [line // stride for line, stride in zip(lines, strides, strict=True)]
            offset = flatten((*places, 0, *shifts, 0, pixel, 0), x.shape)
            yield flatten(tap, looped) * run, reader.dense(x).shifted(offset)

    def finish(_: Sequence[Dim], row: Dim, column: Dim, result: Term) -> None:
        pixel = unflatten(row, sizes)
        with code.when(code.within(pixel[1:], extents[1:])):
            reader.finish((code.opaque(flatten(pixel, extents), node.output.shape[0]), column), result)

    plan = node.params["plan"]
    depth = words * dims.product(kernel)
    stride = x.shape[-2] * words
    product = AmxProduct(
        code, plan.tile, rows, columns, depth, reader.dense(panels), lambda _: 0, finish, taps, stride, run
    )
    product.write([], plan)


AMX_CONV = KernelPrimitive(
    "amx_conv",
    lambda *_, shape, **_params: TensorType((dims.product(shape[:-1]), shape[-1]), FLOAT32),
    template=Template(_write, (Need.DENSE,), has_epilogue=True),
)
"""The image is [*places within the outer strides, batch, *sizes in strides, pixels within the last stride, words]."""

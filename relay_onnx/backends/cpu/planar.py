"""Windows over channels-first tensors, with vectors along the rows. They serve where channels would not fill one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.codegen.reader import Index, Reader
from relay_onnx.codegen.terms import Memory
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Dim, Node, Value, dims, ops
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_ROW_BUFFER = 4096
"""The most elements that a pool holds at once."""

_TASK_COLUMNS = 512
_BAND = 16


def suits_pool(x: Value, node: Node, lanes: int) -> bool:
    """Whether rows fill vectors about as well as channels, unless the channels already lie last."""
    span = ops.window_span(node.params["kernel"][-1], node.params["dilations"][-1])
    channels = estimate(x.shape[1])
    width = estimate(node.output.shape[-1])
    if not dims.le(span, _ROW_BUFFER // 2):
        return False
    if x.made_by("transpose") and x.node and x.node.params["axes"][1] == x.rank - 1:
        return 2 * channels < min(lanes, width)
    if 2 * channels < lanes:
        return width >= channels
    row = width * node.params["strides"][-1]
    return bool(row > lanes * 3 // 2 or width % lanes == 0)


def _write_pool(reader: Reader, node: Node) -> None:
    """The rows of a window are combined first, into a padded row on the stack, and then its columns.

    A load that straddles recent stores has to wait for them, so a band of short rows goes through each step together.
    """
    code = reader.code
    assert isinstance(code, CpuCode)
    (x,) = node.inputs
    params = node.params
    op = params["op"]
    *line_taps, taps = params["kernel"]
    stride = params["strides"][-1]
    dilation = params["dilations"][-1]
    span = (taps - 1) * dilation + 1
    *planes, height, width = node.output.shape
    most = min((_ROW_BUFFER - span) // stride + 1, max(dims.bounds(width)[1], 1), max(_TASK_COLUMNS, span))
    pitch = math.ceil(((most - 1) * stride + span) / code.vector_lanes) * code.vector_lanes
    band = min(_ROW_BUFFER // pitch, _BAND)
    tasks = (*planes, dims.ceildiv(height, band), dims.ceildiv(width, most))
    work = band * min(estimate(width), most) * (stride * dims.product(line_taps) + taps) // code.vector_lanes
    with code.parallel(tasks, work) as (*plane, top, block):
        count = code.opaque(dims.minimum(width - block * most, most), most + 1)
        length = (count - 1) * stride + span
        start = block * most * stride - params["pads"][-1][0]
        first = code.opaque(dims.clamp(-start, 0, length))
        stop = code.opaque(dims.clamp(x.shape[-1] - start, first, length))
        rows = code.scratch(band * pitch, x.dtype)

        def lines() -> Iterator[tuple[Index, Memory]]:
            with code.loop(dims.minimum(height - top * band, band)) as place:
                yield (*plane, code.opaque(top * band + place, height)), rows.shifted(place * pitch)

        for line, row in lines():
            for offset, size in ((0, first), (stop, length - stop)):
                for position in code.vectors(size):
                    row[offset + position] = ops.identity_element(op, x.dtype)
            for position in _covering(code, stop - first):
                total = Total(code, op, x.dtype, dims.product(line_taps), code.lanes)
                with code.loops(line_taps) as tap:
                    source = _sources(line[2:], tap, params)
                    with code.when(code.within(source, x.shape[2:-1])):
                        total.add(reader.at(x, (*line[:2], *source, start + first + position)))
                row[first + position] = total.get()
        for line, row in lines():
            for position in _covering(code, count):
                total = Total(code, op, x.dtype, taps, code.lanes)
                with code.loop(taps) as column:
                    total.add(row[position * stride + column * dilation])
                reader.finish((*line, block * most + position), total.get())


def _covering(code: CpuCode, extent: Dim) -> Iterator[Dim]:
    """Like `vectors`, for work that may be done twice: the last vector moves back to fit."""
    lanes = code.vector_lanes
    if not dims.le(lanes, extent):
        with code.when(code.index(extent) < lanes):
            yield from code.rest(0, extent, extent)
    if not dims.le(extent + 1, lanes):
        with code.when(code.index(extent) >= lanes), code.loop(dims.ceildiv(extent, lanes)) as vector:
            start = code.opaque(dims.minimum(vector * lanes, extent - lanes))
            with code.vector(lanes) as lane:
                yield start + lane


def _sources(positions: Sequence[Dim], taps: Sequence[Dim], params: dict[str, Any]) -> list[Dim]:
    """Along as many axes as there are positions."""
    axes = zip(positions, taps, params["strides"], params["dilations"], params["pads"], strict=False)
    return [position * stride + tap * dilation - before for position, tap, stride, dilation, (before, _) in axes]


POOL = KernelPrimitive("planar_pool", ops.shaped_type, template=Template(_write_pool, (Need.DENSE,), has_epilogue=True))
"""The sum or max over each window."""

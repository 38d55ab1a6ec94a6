"""3x3 convolutions by Winograd's minimal filtering, F(4x4, 3x3) and F(2x2, 3x3).

Tiles of the image are transformed, multiplied by the transformed weights in one matrix product for each position of a
tile, and transformed back. That takes a quarter, or four ninths, of the multiplications.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu.gemm import gemm
from relay_onnx.backends.cpu.isa import CACHE_LINE
from relay_onnx.backends.cpu.plans import Planner
from relay_onnx.codegen.arithmetic import fma
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Reader, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, Shape, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_MIN_CHANNELS = 32
"""With fewer, the transforms cost more than the product saves."""

_MIN_TILES = 16
"""With fewer, reading the larger weights takes longer than the multiplications that they save."""

_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}

Transform = Callable[[Sequence[Term]], list[Term]]


def _transform_input(d: Sequence[Term]) -> list[Term]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even = fma(d[2], -4, d[4])
    odd = fma(d[1], -4, d[3])
    far_even = d[4] - d[2]
    far_odd = d[3] - d[1]
    first = fma(d[0], 4, even - d[2])
    last = fma(far_odd, -4, d[5] - d[3])
    return [first, even + odd, even - odd, fma(far_odd, 2, far_even), fma(far_odd, -2, far_even), last]


def _transform_output(m: Sequence[Term]) -> list[Term]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
    even = m[1] + m[2]
    odd = m[1] - m[2]
    far_even = m[3] + m[4]
    far_odd = m[3] - m[4]
    return [m[0] + even + far_even, fma(far_odd, 2, odd), fma(far_even, 4, even), fma(far_odd, 8, odd) + m[5]]


def tile_size(w: Value, shape: Shape, knobs: Knobs, *, strides: Any, dilations: Any, **_: Any) -> int:
    """The edge of an output tile, or 0 for the direct kernel."""
    if w.const is None or w.shape[2:] != (3, 3) or {*strides, *dilations} != {1}:
        return 0
    batch = shape[0] if isinstance(shape[0], int) else 1
    height, width = map(estimate, shape[1:3])
    sizes = (size for size in (4, 2) if batch * -(-height // size) * -(-width // size) >= _MIN_TILES)
    return knobs.choose("winograd", next(sizes, 0) if min(w.const.shape[:2]) >= _MIN_CHANNELS else 0, (4, 2, 0))


def convolve(x: Value, w: Value, shape: Shape, planner: Planner, size: int, pads: Any) -> Value:
    """x and `shape` are channels-last."""
    assert w.const is not None
    edge = size + 2
    (outputs, channels) = w.const.shape[:2]
    both_axes = np.kron(_WEIGHT_TRANSFORMS[size], _WEIGHT_TRANSFORMS[size]).astype(w.dtype)
    weights = (both_axes @ w.const.transpose(2, 3, 1, 0).reshape(9, -1)).reshape(edge * edge, channels, outputs)
    grid = (shape[0], dims.ceildiv(shape[1], size), dims.ceildiv(shape[2], size))
    tiles = TO_TILES(x, shape=(*grid, edge, edge, channels), pads=pads)
    tiles = tiles.reshape(dims.product(grid), edge * edge, channels).transpose(1, 0, 2)
    products = gemm(tiles, ops.constant(weights), planner).transpose(1, 0, 2)
    return FROM_TILES(products.reshape(*grid, edge, edge, outputs), shape=shape)


def _transformed(
    code: Code, edge: int, transform: Transform, read: Callable[[Dim, int], Term]
) -> Iterator[tuple[list[Term], Dim]]:
    """Transform the rows of a tile and then, within a loop, yield each transformed column and its position."""
    halfway = code.local(edge * edge * code.lanes, FLOAT32)
    with code.loop(edge) as row:
        results = transform([read(row, column) for column in range(edge)])
        for place, result in enumerate(results):
            halfway[(place * edge + row) * code.lanes + code.lane] = result
    with code.loop(len(results)) as column:
        yield transform([halfway[(column * edge + row) * code.lanes + code.lane] for row in range(edge)]), column


def _write_to_tiles(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    ((top, _), (left, _)) = node.params["pads"]
    *grid, edge, _, channels = node.output.shape
    assert isinstance(edge, int)
    with code.parallel(grid, edge * edge * channels) as (image, *tile):

        def read(channel: Dim, row: Dim, column: int) -> Term:
            source = [tile[0] * (edge - 2) + row - top, tile[1] * (edge - 2) + column - left]
            return reader.guarded(
                x, (image, *source, channel), code.within(source, x.shape[1:3]), code.literal(0, x.dtype)
            )

        for channel in code.vectors(channels, lanes=CACHE_LINE // 4):
            for results, column in _transformed(code, edge, _transform_input, partial(read, channel)):
                for row, result in enumerate(results):
                    reader.output[flatten((image, *tile, row, column, channel), node.output.shape)] = result


def _write_from_tiles(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    *grid, edge, _, channels = x.shape
    assert isinstance(edge, int)
    size = edge - 2
    (_, height, width, _) = node.output.shape
    with code.parallel(grid, edge * edge * channels) as (image, *tile):

        def read(channel: Dim, row: Dim, column: int) -> Term:
            return reader.at(x, (image, *tile, row, column, channel))

        for channel in code.vectors(channels, lanes=CACHE_LINE // 4):
            for results, column in _transformed(code, edge, _transform_output, partial(read, channel)):
                spilled = code.local(size * code.lanes, x.dtype)
                for place, result in enumerate(results):
                    spilled[place * code.lanes + code.lane] = result
                with code.loop(size) as row:
                    pixel = [tile[0] * size + row, tile[1] * size + column]
                    with code.when(code.within(pixel, [height, width])):
                        index = (image, *map(code.opaque, pixel, [height, width]), channel)
                        reader.finish(index, spilled[row * code.lanes + code.lane])


TO_TILES = KernelPrimitive("to_winograd", ops.shaped_type, template=Template(_write_to_tiles, (Need.DENSE,)))
"""[batch, height, width, channels] to [batch, tile row, tile column, row, column, channels]."""

FROM_TILES = KernelPrimitive(
    "from_winograd", ops.shaped_type, template=Template(_write_from_tiles, (Need.DENSE,), has_epilogue=True)
)

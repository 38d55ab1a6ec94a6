"""3x3 convolutions by Winograd's minimal filtering, F(4x4, 3x3) and F(2x2, 3x3).

Tiles of the image are transformed, multiplied by the transformed weights in one matrix product for each position of a
tile, and transformed back. That takes a quarter, or four ninths, of the multiplications.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu.gemm import gemm
from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import Planner
from relay_onnx.backends.cpu.tiles import Matrix, Product, Steps, as_words, pack, paired_rows
from relay_onnx.backends.narrow import at_full_width
from relay_onnx.codegen.arithmetic import fma
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Reader, unflatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, UINT16
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_MIN_CHANNELS = 32
"""With fewer, the transforms cost more than the product saves."""

_MIN_TILES = 16
"""With fewer, reading the larger weights takes longer than the multiplications that they save."""

_MANY_TILES = 96
"""From so many on, threads can share out blocks of tiles, and transformed images would not stay in the cache."""

_MIN_CHANNELS_IN_BLOCKS = 16
_BLOCK_TILES = 12
"""With fewer, each block would wait for the weights."""

_MOST_BLOCK_BYTES = 384 << 10
"""On the stack."""

_MOST_BLOCK_WEIGHTS = 1 << 20
_PRODUCT_KNOBS = {"order", "blocks", "prefetch"}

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


def _tile_count(shape: Shape, size: int) -> int:
    """An image of open size is taken to be some hundreds of pixels across."""
    batch = shape[0] if isinstance(shape[0], int) else 1
    lengths = (length if isinstance(length, int) else 4 * estimate(length) for length in shape[1:3])
    return batch * math.prod(math.ceil(length / size) for length in lengths)


def has_many_tiles(shape: Shape) -> bool:
    return _tile_count(shape, 4) >= _MANY_TILES


def tile_size(w: Value, shape: Shape, knobs: Knobs, *, strides: Any, dilations: Any, **_: Any) -> int:
    """The edge of an output tile, or 0 for the direct kernel."""
    if w.const is None or w.shape[2:] != (3, 3) or {*strides, *dilations} != {1}:
        return 0
    sizes = (size for size in (4, 2) if _tile_count(shape, size) >= _MIN_TILES)
    least_channels = _MIN_CHANNELS_IN_BLOCKS if has_many_tiles(shape) else _MIN_CHANNELS
    return knobs.choose("winograd", next(sizes, 0) if min(w.const.shape[:2]) >= least_channels else 0, (4, 2, 0))


def convolve(x: Value, w: Value, shape: Shape, planner: Planner, size: int, pads: Any) -> Value:
    """x and `shape` are channels-last."""
    weights = _transformed_weights(w, size)
    (_, channels, outputs) = weights.shape
    tile = planner.tile(dims.product(_grid(shape, size)), outputs)
    block = math.ceil(_BLOCK_TILES / tile.rows) * tile.rows
    if not dims.le(4 * (size + 2) ** 2 * block * (channels + tile.columns), _MOST_BLOCK_BYTES):
        block = tile.rows
    fits = dims.le(4 * (size + 2) ** 2 * block * (channels + tile.columns), _MOST_BLOCK_BYTES)
    gains = has_many_tiles(shape) and 4 * block >= 3 * _BLOCK_TILES and dims.le(weights.size, _MOST_BLOCK_WEIGHTS)
    if not (fits and planner.knobs.switch("in_blocks", gains and _PRODUCT_KNOBS.isdisjoint(planner.knobs.wanted))):
        return _in_stages(x, w, shape, size, pads, lambda tiles: gemm(tiles, weights, planner))
    with folding_everything():
        panels = pack(weights, planner.storage.panel_width(tile, weights))
    return IN_BLOCKS(x, panels, shape=shape, pads=pads, tile=tile, block=block)


def _grid(shape: Shape, size: int) -> Shape:
    return (shape[0], dims.ceildiv(shape[1], size), dims.ceildiv(shape[2], size))


def _transformed_weights(w: Value, size: int) -> Value:
    """[position in a tile, channels, outputs]"""
    assert w.const is not None
    (outputs, channels) = w.const.shape[:2]
    both_axes = np.kron(_WEIGHT_TRANSFORMS[size], _WEIGHT_TRANSFORMS[size]).astype(w.dtype)
    return ops.constant((both_axes @ w.const.transpose(2, 3, 1, 0).reshape(9, -1)).reshape(-1, channels, outputs))


def convolve_bfloat16(x: Value, w: Value, shape: Shape, planner: Planner, pads: Any) -> Value:
    """Both are bfloat16s, with an even number of channels. Only the smaller tiles bear the rounding."""
    with folding_everything():
        weights = paired_rows(ops.to_bfloat16(_transformed_weights(ops.from_half(w), 2)))

    def multiply(tiles: Value) -> Value:
        rounded = ops.to_bfloat16(tiles.transpose(1, 0, 2))
        return gemm(as_words(rounded, -1, UINT16).transpose(1, 0, 2), weights, planner, Factors.BFLOAT16)

    return _in_stages(x, w, shape, 2, pads, multiply)


def _in_stages(x: Value, w: Value, shape: Shape, size: int, pads: Any, multiply: Callable[[Value], Value]) -> Value:
    """`multiply` takes [position in a tile, tiles, channels]."""
    edge = size + 2
    (outputs, channels) = w.shape[:2]
    grid = _grid(shape, size)
    tiles = TO_TILES(x, shape=(*grid, edge, edge, channels), pads=pads)
    products = multiply(tiles.reshape(dims.product(grid), edge * edge, channels).transpose(1, 0, 2))
    return FROM_TILES(products.transpose(1, 0, 2).reshape(*grid, edge, edge, outputs), shape=shape)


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


def _input_tile(reader: Reader, node: Node, edge: int, tile: Sequence[Dim]) -> Iterator[tuple[int, Dim, Dim, Term]]:
    """Yields within its loops a row, a column, a channel and the transformed image there."""
    code = reader.code
    x = node.inputs[0]
    ((top, _), (left, _)) = node.params["pads"]
    (image, down, across) = tile

    def read(channel: Dim, row: Dim, column: int) -> Term:
        source = [down * (edge - 2) + row - top, across * (edge - 2) + column - left]
        exists = code.within(source, x.shape[1:3])
        return at_full_width(reader.guarded(x, (image, *source, channel), exists, code.literal(0, x.dtype)))

    for channel in code.vectors(x.shape[-1], lanes=CACHE_LINE // 4):
        for results, column in _transformed(code, edge, _transform_input, partial(read, channel)):
            for row, result in enumerate(results):
                yield row, column, channel, result


def _finish_tile(
    reader: Reader, node: Node, edge: int, tile: Sequence[Dim], channel: Dim, read: Callable[[Dim, int], Term]
) -> None:
    """`read` gives the product at a row and a column."""
    code = reader.code
    size = edge - 2
    extents = node.output.shape[1:3]
    (image, down, across) = tile
    for results, column in _transformed(code, edge, _transform_output, read):
        spilled = code.local(size * code.lanes, FLOAT32)
        for place, result in enumerate(results):
            spilled[place * code.lanes + code.lane] = result
        with code.loop(size) as row:
            pixel = [down * size + row, across * size + column]
            with code.when(code.within(pixel, extents)):
                index = (image, *map(code.opaque, pixel, extents), channel)
                reader.finish(index, spilled[row * code.lanes + code.lane])


def _write_to_tiles(reader: Reader, node: Node) -> None:
    *grid, edge, _, channels = node.output.shape
    assert isinstance(edge, int)
    with reader.code.parallel(grid, edge * edge * channels) as tile:
        for row, column, channel, result in _input_tile(reader, node, edge, tile):
            reader.finish((*tile, row, column, channel), result)


def _write_from_tiles(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    *grid, edge, _, channels = x.shape
    assert isinstance(edge, int)
    with code.parallel(grid, edge * edge * channels) as tile:

        def read(channel: Dim, row: Dim, column: int) -> Term:
            return reader.at(x, (*tile, row, column, channel))

        for channel in code.vectors(channels, lanes=CACHE_LINE // 4):
            _finish_tile(reader, node, edge, tile, channel, partial(read, channel))


def _write_in_blocks(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (_, panels) = node.inputs
    (positions, panel_count, channels, width) = panels.shape
    assert isinstance(positions, int) and isinstance(channels, int)
    tile = node.params["tile"]
    block = node.params["block"]
    edge = math.isqrt(positions)
    outputs = node.output.shape[-1]
    grid = _grid(node.output.shape, edge - 2)
    count = dims.product(grid)

    def planes(columns: int) -> Matrix:
        """A row for each position. They are an odd number of cache lines long, and so spread over the cache's sets."""
        line = CACHE_LINE // 4
        length = (math.ceil(block * columns / line) | 1) * line
        return Matrix(code.scratch(positions * length, FLOAT32), length)

    with code.parallel([dims.ceildiv(count, block)], block * panels.size // code.vector_lanes) as (number,):
        images = planes(channels)
        products = planes(tile.columns)

        def tile_at(place: Dim) -> Sequence[Dim]:
            """Places past the end repeat the last tile."""
            flat = code.opaque(dims.minimum(number * block + place, count - 1), count)
            return list(map(code.opaque, unflatten(flat, grid), grid))

        def steps(index: Sequence[Dim], rows: Sequence[Dim]) -> Steps:
            with code.loop(channels) as channel:
                yield channel, [partial(images.row(index[0]).load, row * channels + channel) for row in rows]

        def read(offset: Dim, row: Dim, column: int) -> Term:
            return products.row(row * edge + column)[offset]

        with code.loop(block) as place:
            for row, column, channel, result in _input_tile(reader, node, edge, tile_at(place)):
                images.row(row * edge + column)[place * channels + channel] = result
        with code.loop(dims.ceildiv(outputs, tile.columns)) as panel:
            first = panel * tile.columns
            with code.loop(positions) as position:
                kept = Matrix(products.row(position).shifted(-first), tile.columns)
                sizes = (block, outputs, channels)
                weights = reader.dense(panels)
                product = Product(
                    code, tile, *sizes, weights, lambda index: index[0] * panel_count, kept, steps, stored_width=width
                )
                product.write_panel([position], panel)
            with code.loop(dims.minimum(count - number * block, block), below=block) as place:
                at = tile_at(place)
                for output in product.columns_of(panel):
                    _finish_tile(reader, node, edge, at, output, partial(read, place * tile.columns + output - first))


TO_TILES = KernelPrimitive(
    "to_winograd",
    lambda _x, *, shape, **_params: TensorType(shape, FLOAT32),
    template=Template(_write_to_tiles, (Need.DENSE,), has_epilogue=True),
)
"""[batch, height, width, channels] to [batch, tile row, tile column, row, column, channels]."""

FROM_TILES = KernelPrimitive(
    "from_winograd", ops.shaped_type, template=Template(_write_from_tiles, (Need.DENSE,), has_epilogue=True)
)

IN_BLOCKS = KernelPrimitive(
    "winograd", ops.shaped_type, template=Template(_write_in_blocks, (Need.DENSE,), has_epilogue=True)
)
"""(image, packed weights): all three stages for one block of tiles after another, within the cache."""

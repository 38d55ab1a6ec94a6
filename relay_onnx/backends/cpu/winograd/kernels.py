"""The transforms of Winograd's tiles, as kernels of their own and around the products."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode
from relay_onnx.backends.cpu.tiles import Matrix, Product, Steps, depth_loop
from relay_onnx.backends.narrow import at_full_width
from relay_onnx.codegen.arithmetic import fma
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Reader, unflatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, Shape, TensorType, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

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


class Tiling(NamedTuple):
    """How a result is cut into tiles. With a dilation, the tiles of neighbouring pixels interleave."""

    shape: Shape
    """Channels-last."""
    size: int
    """The edge of an output tile."""
    dilations: Sequence[int]
    pads: Sequence[tuple[Dim, Dim]] = ()

    @staticmethod
    def of(node: Node) -> "Tiling":
        return Tiling(*(node.params[name] for name in ("result", "size", "dilations", "pads")))

    @property
    def params(self) -> dict[str, Any]:
        return {"result": self.shape, "size": self.size, "dilations": self.dilations, "pads": self.pads}

    @property
    def edge(self) -> int:
        """That of an input tile."""
        return self.size + 2

    @property
    def grid(self) -> Shape:
        axes = zip(self.shape[1:3], self.dilations, strict=True)
        return (self.shape[0], *(dims.ceildiv(length, self.size * step) * step for length, step in axes))

    def pixel(self, tile: Sequence[Dim], place: Sequence[Dim]) -> list[Dim]:
        """The row and the column of a place in a tile."""
        axes = zip(tile[1:], place, self.dilations, strict=True)
        return [number // step * self.size * step + number % step + offset * step for number, offset, step in axes]


def _transformed(
    code: Code, edge: int, transform: Transform, read: Callable[[Dim, int], Term]
) -> Iterator[tuple[list[Term], Dim]]:
    """Transform the rows of a tile and then, within a loop, yield each transformed column and its position."""
    halfway = code.scratch(edge * edge * code.lanes, FLOAT32)
    with code.loop(edge) as row:
        results = transform([read(row, column) for column in range(edge)])
        for place, result in enumerate(results):
            halfway[(place * edge + row) * code.lanes + code.lane] = result
    with code.loop(len(results)) as column:
        yield transform([halfway[(column * edge + row) * code.lanes + code.lane] for row in range(edge)]), column


def _input_tile(reader: Reader, node: Node, tile: Sequence[Dim]) -> Iterator[tuple[int, Dim, Dim, Term]]:
    """Yields within its loops a row, a column, a channel and the transformed image there."""
    code = reader.code
    x = node.inputs[0]
    tiling = Tiling.of(node)

    def read(channel: Dim, row: Dim, column: int) -> Term:
        source = [at - before for at, (before, _) in zip(tiling.pixel(tile, (row, column)), tiling.pads, strict=True)]
        exists = code.within(source, x.shape[1:3])
        return at_full_width(reader.guarded(x, (tile[0], *source, channel), exists, code.literal(0, x.dtype)))

    for channel in code.vectors(x.shape[-1], lanes=CACHE_LINE // 4):
        for results, column in _transformed(code, tiling.edge, _transform_input, partial(read, channel)):
            for row, result in enumerate(results):
                yield row, column, channel, result


def _finish_tile(
    reader: Reader, node: Node, tile: Sequence[Dim], channel: Dim, read: Callable[[Dim, int], Term]
) -> None:
    """`read` gives the product at a row and a column."""
    code = reader.code
    tiling = Tiling.of(node)
    size = tiling.size
    extents = node.output.shape[1:3]
    for results, column in _transformed(code, tiling.edge, _transform_output, read):
        spilled = code.scratch(size * code.lanes, FLOAT32)
        for place, result in enumerate(results):
            spilled[place * code.lanes + code.lane] = result
        with code.loop(size) as row:
            pixel = tiling.pixel(tile, (row, column))
            with code.when(code.within(pixel, extents)):
                index = (tile[0], *map(code.opaque, pixel, extents), channel)
                reader.finish(index, spilled[row * code.lanes + code.lane])


def _write_to_tiles(reader: Reader, node: Node) -> None:
    *grid, edge, _, channels = node.output.shape
    with reader.code.parallel(grid, edge * edge * channels) as tile:
        for row, column, channel, result in _input_tile(reader, node, tile):
            reader.finish((*tile, row, column, channel), result)


def _write_from_tiles(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    *grid, edge, _, channels = x.shape
    with code.parallel(grid, edge * edge * channels) as tile:

        def read(channel: Dim, row: Dim, column: int) -> Term:
            return reader.at(x, (*tile, row, column, channel))

        lanes = max(CACHE_LINE // 4, 2 * code.vector_lanes * reader.gains_by_wide_vectors)
        for channel in code.vectors(channels, lanes=lanes):
            _finish_tile(reader, node, tile, channel, partial(read, channel))


def _write_in_blocks(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (_, panels) = node.inputs
    (positions, panel_count, channels, width) = panels.shape
    assert isinstance(positions, int) and isinstance(channels, int)
    tile = node.params["tile"]
    block = node.params["block"]
    edge = Tiling.of(node).edge
    outputs = node.output.shape[-1]
    grid = Tiling.of(node).grid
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
            with depth_loop(code, tile, channels) as channel:
                yield channel, [partial(images.row(index[0]).load, row * channels + channel) for row in rows]

        def read(offset: Dim, row: Dim, column: int) -> Term:
            return products.row(row * edge + column)[offset]

        with code.loop(block) as place:
            for row, column, channel, result in _input_tile(reader, node, tile_at(place)):
                images.row(row * edge + column)[place * channels + channel] = result
        with code.loop(dims.ceildiv(outputs, tile.columns)) as panel:
            first = panel * tile.columns
            with code.loop(positions) as position:
                kept = Matrix(products.row(position).shifted(-first), tile.columns)
                sizes = (block, outputs, channels)
                weights = reader.dense(panels)
                product = Product(
                    code,
                    tile,
                    *sizes,
                    weights,
                    lambda index: index[0] * panel_count,
                    kept,
                    steps,
                    stored_width=width,
                    is_wide=reader.gains_by_wide_vectors,
                )
                product.write_panel([position], panel)
            with code.loop(dims.minimum(count - number * block, block), below=block) as place:
                at = tile_at(place)
                for output in product.columns_of(panel):
                    _finish_tile(reader, node, at, output, partial(read, place * tile.columns + output - first))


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

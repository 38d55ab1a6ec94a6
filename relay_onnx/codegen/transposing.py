"""Reading across the rows of an operand: a tile of it is loaded along its rows, and transposed in registers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relay_onnx.codegen.code import Code
from relay_onnx.codegen.loads import Load, MergedAxes, loads_of
from relay_onnx.codegen.reader import Index, Reader
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, UINT8
from relay_onnx.schedule.fusion import LEAST_TILE_SIDE, estimate

_TILES_ALONG_A_TASK = 4
"""On each side. The lines that a tile uses only in part are still in the cache for its neighbours."""


class Crossing(NamedTuple):
    """Two merged axes. The result is contiguous `along` one, and an operand `across` the other."""

    across: int
    along: int
    """The last, or the one before a few numbers that stay together, as the parts of a complex number do."""


def find_crossing(axes: MergedAxes) -> Crossing | None:
    sizes = list(map(estimate, axes.shape))
    is_tuple = len(sizes) > 2 and isinstance(axes.shape[-1], int) and sizes[-1] < LEAST_TILE_SIDE
    along = len(sizes) - 1 - is_tuple
    unit = sizes[-1] if is_tuple else 1
    for place, (load, stride) in enumerate(zip(axes.loads, axes.strides[along], strict=False)):
        if (load.memory or load.padded) and stride not in (None, 0, 1, unit, -unit):
            for across, strides in enumerate(axes.strides[:along]):
                if strides[place] == unit and min(sizes[across], sizes[along]) >= LEAST_TILE_SIDE:
                    return Crossing(across, along)
    return None


def tile_side(code: Code, size: Dim) -> int:
    return min(code.vector_lanes, 1 << (estimate(size).bit_length() - 1))


def by_tiles(reader: Reader, value: Value, axes: MergedAxes, crossing: Crossing, work: int) -> Iterator[Index]:
    """Visit every index, with vectors along the last axis. Neither axis of the crossing is shorter than a tile."""
    code = reader.code
    across, along = crossing
    height = tile_side(code, axes.shape[across])
    width = tile_side(code, axes.shape[along])
    tasks = ops.replaced(axes.shape[:along], across, dims.ceildiv(axes.shape[across], height * _TILES_ALONG_A_TASK))
    blocks = dims.ceildiv(axes.shape[along], width * _TILES_ALONG_A_TASK)
    with code.parallel((*tasks, blocks), work * height * width * _TILES_ALONG_A_TASK**2) as (*task, block):
        for top in _tile_starts(code, task[across], axes.shape[across], height):
            for left in _tile_starts(code, block, axes.shape[along], width):
                if along == len(axes.shape) - 1:
                    row = dims.Symbol("row", height)
                    with code.vector(width) as lane:
                        index = axes.split((*ops.replaced(task, across, top + row.dim), left + lane))
                        yield from _rows_of_tile(reader, value, index, row, height)
                else:
                    with code.loops((height, width)) as (down, column):
                        for part in code.vectors(axes.shape[-1]):
                            yield axes.split((*ops.replaced(task, across, top + down), left + column, part))


def _rows_of_tile(reader: Reader, value: Value, index: Index, row: dims.Symbol, height: int) -> Iterator[Index]:
    code = reader.code
    loads = loads_of(reader, value, index)
    staged = [(load.padded or load, tile) for load in loads if (tile := _staged(reader, load, row, height))]
    with code.loop(height) as position:
        code.define(row, code.index(position))
        for load, tile in staged:
            vector = tile[position * code.lanes + code.lane].astype(load.value.dtype)
            code.computed[(load.value, *load.index)] = vector  # where the reader looks first
        yield index


def _tile_starts(code: Code, block: Dim, extent: Dim, side: int) -> Iterator[Dim]:
    """The last tile moves back to fit, and computes some elements again."""
    first = block * _TILES_ALONG_A_TASK
    count = dims.ceildiv(extent, side)
    with code.loop(dims.minimum(first + _TILES_ALONG_A_TASK, count), first, below=count) as tile:
        yield code.opaque(dims.minimum(tile * side, extent - side), extent - side + 1)


def _staged(reader: Reader, load: Load, row: dims.Symbol, height: int) -> Memory | None:
    """A tile's worth of a load that is contiguous down the tile, in the order of the tile's rows."""
    code = reader.code
    stride = load.stride(code.lane, [row.dim])
    if stride is None or stride in (0, 1) or load.stride(row.dim, [code.lane]) != 1:
        return None
    if load.memory:
        start = load.offset - row.dim - stride * code.lane
        columns = [load.memory.load(start + column * stride, height) for column in range(code.lanes)]
    elif load.padded and not _is_padded_along(load.padded, row):
        columns = [_column(reader, load.padded, column, row, height) for column in range(code.lanes)]
    else:
        return None
    dtype = UINT8 if columns[0].dtype == BOOL else columns[0].dtype
    columns = [column.astype(dtype) for column in columns]
    tile = code.scratch(height * code.lanes, dtype)
    for place, vector in enumerate(_interleaved(columns)):
        tile.store(place * height, vector)
    return tile


def _is_padded_along(padded: Load, row: dims.Symbol) -> bool:
    assert padded.value.node
    axes = zip(padded.index, padded.value.node.params["widths"], strict=True)
    return row in dims.symbols(*(position for position, width in axes if width != (0, 0)))


def _column(reader: Reader, load: Load, column: int, row: dims.Symbol, height: int) -> Term:
    """What one lane reads in all the rows of a tile."""
    (lane,) = dims.symbols(reader.code.lane)
    with reader.code.vector(height) as down:
        index = [dims.substitute(position, {lane: column, row: down}) for position in load.index]
        return reader.at(load.value, index).widened(height)


def _interleaved(vectors: Sequence[Term]) -> Sequence[Term]:
    """The first lane of each vector, then the second of each, and so on. Their number is a power of two."""
    lanes = vectors[0].lanes
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    half = len(vectors) // 2
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffled(order, b) for a, b in pairs for order in (zipped[:lanes], zipped[lanes:])]
    return vectors

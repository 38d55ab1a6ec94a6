"""Reading across the rows of an operand: a tile of it is loaded along its rows, and transposed in registers."""

from collections.abc import Iterator, Sequence

from relay_onnx.codegen.code import Code
from relay_onnx.codegen.loads import Load, MergedAxes, loads_of
from relay_onnx.codegen.reader import Index, Reader
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, UINT8
from relay_onnx.schedule.fusion import LEAST_TILE_SIDE, estimate

_TILES_ALONG_A_TASK = 4
"""On each side. The lines that a tile uses only in part are still in the cache for its neighbours."""


def crossing_axis(axes: MergedAxes) -> int | None:
    """One along which an operand is contiguous that is not so along the last."""
    sizes = list(map(estimate, axes.shape))
    for place, (load, stride) in enumerate(zip(axes.loads, axes.strides[-1], strict=False)):
        if load.memory and stride not in (None, 0, 1, -1):
            for axis, strides in enumerate(axes.strides):
                if strides[place] == 1 and min(sizes[axis], sizes[-1]) >= LEAST_TILE_SIDE:
                    return axis
    return None


def tile_side(code: Code, size: Dim) -> int:
    return min(code.vector_lanes, 1 << (estimate(size).bit_length() - 1))


def by_tiles(reader: Reader, value: Value, axes: MergedAxes, across: int, work: int) -> Iterator[Index]:
    """Visit every index, with vectors along the last axis. Neither it nor the one `across` is shorter than a tile."""
    code = reader.code
    extents = axes.shape[across], axes.shape[-1]
    height, width = sides = [tile_side(code, extent) for extent in extents]
    tiles = [dims.ceildiv(extent, side) for extent, side in zip(extents, sides, strict=True)]
    blocks = [dims.ceildiv(count, _TILES_ALONG_A_TASK) for count in tiles]
    tasks = (*ops.replaced(axes.shape[:-1], across, blocks[0]), blocks[1])
    with code.parallel(tasks, work * height * width * _TILES_ALONG_A_TASK**2) as task:
        for top in _tile_starts(code, task[across], extents[0], height):
            for left in _tile_starts(code, task[-1], extents[1], width):
                row = dims.Symbol("row", height)
                with code.vector(width) as lane:
                    index = axes.split((*ops.replaced(task[:-1], across, top + row.dim), left + lane))
                    loads = loads_of(reader, value, index)
                    staged = [(load, tile) for load in loads if (tile := _staged(code, load, row, height))]
                    with code.loop(height) as position:
                        code.define(row, code.index(position))
                        for load, tile in staged:
                            vector = tile[position * width + lane].astype(load.value.dtype)
                            code.computed[(load.value, *load.index)] = vector  # where the reader looks first
                        yield index


def _tile_starts(code: Code, block: Dim, extent: Dim, side: int) -> Iterator[Dim]:
    """The last tile moves back to fit, and computes some elements again."""
    first = block * _TILES_ALONG_A_TASK
    count = dims.ceildiv(extent, side)
    with code.loop(dims.minimum(first + _TILES_ALONG_A_TASK, count), first, below=count) as tile:
        yield code.opaque(dims.minimum(tile * side, extent - side), extent - side + 1)


def _staged(code: Code, load: Load, row: dims.Symbol, height: int) -> Memory | None:
    """A tile's worth of a load that is contiguous down the tile, in the order of the tile's rows."""
    stride = load.stride(code.lane, [row.dim])
    if not load.memory or stride is None or stride in (0, 1) or load.stride(row.dim, [code.lane]) != 1:
        return None
    start = load.offset - row.dim - stride * code.lane
    dtype = UINT8 if load.value.dtype == BOOL else load.value.dtype
    columns = [load.memory.load(start + column * stride, height).astype(dtype) for column in range(code.lanes)]
    tile = code.local(height * code.lanes, dtype)
    for place, vector in enumerate(_interleaved(columns)):
        tile.store(place * height, vector)
    return tile


def _interleaved(vectors: Sequence[Term]) -> Sequence[Term]:
    """The first lane of each vector, then the second of each, and so on. Their number is a power of two."""
    lanes = vectors[0].lanes
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    half = len(vectors) // 2
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffled(order, b) for a, b in pairs for order in (zipped[:lanes], zipped[lanes:])]
    return vectors

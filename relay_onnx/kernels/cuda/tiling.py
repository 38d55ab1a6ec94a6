"""Cutting a matrix product into blocks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from relay_onnx.core import Dim
from relay_onnx.core.dtypes import FLOAT32, DType
from relay_onnx.kernels.cuda.grid import MULTIPROCESSORS
from relay_onnx.kernels.fusion import estimate


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    """Of a slab."""
    height: int
    """With `width`, how much of the tile each thread has."""
    width: int
    threads: int = 256


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    parts: int
    """The depth is cut into this many, whose results are added afterwards, when there are too few tiles otherwise."""
    on_tensor_cores: bool

    def sum_dtype(self, operands: DType) -> DType:
        return FLOAT32 if self.on_tensor_cores else operands


_SCALAR_TILES = (
    Tile(64, 64, 32, 8, 4),
    Tile(64, 64, 16, 4, 4),
    Tile(64, 32, 32, 8, 4),
    Tile(32, 64, 32, 8, 4),
    Tile(32, 32, 32, 4, 4),
    Tile(64, 16, 32, 4, 4),
    Tile(16, 64, 32, 4, 4),
    Tile(16, 32, 64, 4, 4),
)
_WIDE_TILES = (Tile(64, 64, 16, 4, 4), Tile(32, 32, 16, 4, 4))
"""For elements of 8 bytes."""

_TENSOR_TILES = (Tile(128, 128, 32, 8, 8), Tile(64, 64, 32, 4, 4), Tile(32, 64, 64, 2, 4), Tile(32, 32, 64, 2, 2))
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class _Cycles(NamedTuple):
    """What each thing costs a multiprocessor. They are fitted to the times of 47 products on an H100."""

    product: float
    fetched: float
    result: float
    slab: float
    block: float
    wait: float
    """For each slab. Blocks that share a multiprocessor wait at the same time."""
    adding_parts: float
    result_of_part: float


_ON_SCALARS = _Cycles(1 / 110, 0.0735, 0.15, 50, 560, 94, 1670, 0.002)
_ON_TENSOR_CORES = _Cycles(1 / 1024, 0.028, 0.1, 20, 150, 208, 1800, 0.00123)


def choose_tiling(batch: Dim, rows: Dim, columns: Dim, depth: Dim, dtype: DType, on_tensor_cores: bool) -> Tiling:
    """The least time for the busiest multiprocessor."""
    count, m, n, k = (max(estimate(size), 1) for size in (batch, rows, columns, depth))
    cost = _ON_TENSOR_CORES if on_tensor_cores else _ON_SCALARS

    def cycles(tiling: Tiling) -> float:
        tile, parts = tiling.tile, tiling.parts
        blocks = count * math.ceil(m / tile.rows) * math.ceil(n / tile.columns) * parts
        slabs, area = math.ceil(k / (tile.depth * parts)), tile.rows * tile.columns
        slab = tile.depth * (area * cost.product + (tile.rows + tile.columns) * cost.fetched) + cost.slab
        block = slabs * slab + area * cost.result + cost.block
        adding = 0 if parts == 1 else cost.adding_parts + count * m * n * parts * cost.result_of_part
        return math.ceil(blocks / MULTIPROCESSORS) * block + slabs * cost.wait + adding

    tiles = _TENSOR_TILES if on_tensor_cores else _SCALAR_TILES if dtype.itemsize <= 4 else _WIDE_TILES
    return min((Tiling(tile, parts, on_tensor_cores) for tile in tiles for parts in _PARTS), key=cycles)

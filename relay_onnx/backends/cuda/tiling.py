"""Cutting a matrix product into blocks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from relay_onnx.backends.cuda.grid import MULTIPROCESSORS
from relay_onnx.core import Dim
from relay_onnx.core.dtypes import FLOAT32, DType
from relay_onnx.schedule.fusion import estimate


class BlockTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    """Of a k-tile, which is as much of the operands as is multiplied at a time."""
    height: int
    """With `width`, how much of the tile each thread has."""
    width: int


@dataclass(frozen=True)
class Tiling:
    tile: BlockTile
    parts: int
    """The depth is cut into this many, whose results are added afterwards, when there are too few tiles otherwise."""
    on_tensor_cores: bool

    def sum_dtype(self, operands: DType) -> DType:
        return FLOAT32 if self.on_tensor_cores else operands


_SCALAR_TILES = (
    BlockTile(128, 128, 16, 8, 8),
    BlockTile(128, 64, 16, 8, 4),
    BlockTile(64, 64, 32, 8, 4),
    BlockTile(64, 32, 32, 8, 4),
    BlockTile(32, 64, 32, 8, 4),
    BlockTile(32, 32, 32, 4, 4),
    BlockTile(64, 16, 32, 4, 4),
    BlockTile(16, 64, 32, 4, 4),
    BlockTile(16, 32, 64, 4, 4),
)
_WIDE_TILES = (BlockTile(64, 64, 16, 4, 4), BlockTile(32, 32, 16, 4, 4))
"""For elements of 8 bytes."""

_TENSOR_TILES = (
    BlockTile(128, 128, 32, 8, 8),
    BlockTile(128, 64, 32, 8, 4),
    BlockTile(64, 64, 64, 4, 4),
    BlockTile(32, 32, 64, 2, 2),
)
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16)


def choose_tiling(batch: Dim, rows: Dim, columns: Dim, depth: Dim, dtype: DType, on_tensor_cores: bool) -> Tiling:
    """The least time for the busiest multiprocessor."""
    count, m, n, k = (max(estimate(size), 1) for size in (batch, rows, columns, depth))

    def cycles(tiling: Tiling) -> float:
        tile = tiling.tile
        parts = tiling.parts
        blocks = count * math.ceil(m / tile.rows) * math.ceil(n / tile.columns) * parts
        area = tile.rows * tile.columns
        edge = tile.rows + tile.columns
        step = (
            area / 1024 + edge / 12
            if on_tensor_cores
            else area / 128 * (1 + (tile.height + tile.width) / (tile.height * tile.width) / 2) + edge / 32
        )
        block = math.ceil(k / (tile.depth * parts)) * (tile.depth * step + 100) + area / 4 + 400
        adding_up = 0 if parts == 1 else 2500 + count * m * n * parts / 600
        return math.ceil(blocks / MULTIPROCESSORS) * block + adding_up

    tiles = _TENSOR_TILES if on_tensor_cores else _SCALAR_TILES if dtype.itemsize <= 4 else _WIDE_TILES
    return min((Tiling(tile, parts, on_tensor_cores) for tile in tiles for parts in _PARTS), key=cycles)

"""Cutting a matrix product into blocks."""

from dataclasses import dataclass
from typing import NamedTuple

from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import FLOAT32, DType
from relay_onnx.kernels.cuda.grid import BLOCKS_TO_FILL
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


def choose_tiling(batch: Dim, rows: Dim, columns: Dim, depth: Dim, dtype: DType, on_tensor_cores: bool) -> Tiling:
    tiles = estimate(batch * dims.ceildiv(rows, 32) * dims.ceildiv(columns, 32))
    parts = max(min(BLOCKS_TO_FILL // max(tiles, 1), estimate(depth) // 128), 1)
    return Tiling(Tile(32, 32, 32, 2, 2) if on_tensor_cores else Tile(32, 32, 32, 4, 4), parts, on_tensor_cores)

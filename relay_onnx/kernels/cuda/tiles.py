"""The loops of a matrix product, which matmul, convolution and attention share.

A block computes one tile of the result, and each thread a small part of that in registers. The operands pass through
shared memory, a slab of the depth at a time, and the next slab is fetched while the current one is multiplied.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import FLOAT32, DType
from relay_onnx.kernels.cuda.grid import BLOCKS_TO_FILL, THREADS, CudaCode
from relay_onnx.kernels.cuda.multipliers import SIDE, SLAB, Multiplier, Scalars, TensorCores
from relay_onnx.kernels.fusion import estimate
from relay_onnx.kernels.reader import Index
from relay_onnx.kernels.terms import Memory, Term

_TILES = ((128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (16, 64), (64, 16), (16, 16))
_LEAST_PART = 8 * SLAB
_LAUNCH_COST, _SUMS_PER_STEP = 3000, 300  # of the kernel that adds up the parts


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    parts: int
    """The depth is cut into this many, whose results are added afterwards, when there are too few tiles otherwise."""
    on_tensor_cores: bool

    def sum_dtype(self, operands: DType) -> DType:
        return FLOAT32 if self.on_tensor_cores else operands


def choose_tiling(batch: Dim, rows: Dim, columns: Dim, depth: Dim, dtype: DType, on_tensor_cores: bool) -> Tiling:
    """The least work for the busiest multiprocessor, by a rough count of its instructions."""
    batch, rows, columns, depth = (max(estimate(size), 1) for size in (batch, rows, columns, depth))

    def cost(tiling: Tiling) -> Dim:
        blocks = batch * dims.ceildiv(rows, tiling.rows) * dims.ceildiv(columns, tiling.columns) * tiling.parts
        height, width = tiling.rows // SIDE, tiling.columns // SIDE
        step = height * width + 3 * (height + width)
        adding_up = 0 if tiling.parts == 1 else _LAUNCH_COST + batch * rows * columns * tiling.parts // _SUMS_PER_STEP
        return dims.ceildiv(blocks, BLOCKS_TO_FILL) * dims.ceildiv(depth, tiling.parts) * step + adding_up

    fitting = _TILES if dtype.itemsize <= 4 else _TILES[2:]  # wider sums would not fit the registers
    tiles = [tile for tile in fitting if min(tile) >= 2 * SIDE or not on_tensor_cores]
    cuts = [parts for parts in (1, 2, 4, 8, 16) if parts == 1 or parts * _LEAST_PART <= depth]
    tilings = (Tiling(*tile, parts, on_tensor_cores) for tile in tiles for parts in cuts)
    return min(tilings, key=lambda tiling: estimate(cost(tiling)))


Element: TypeAlias = Callable[[Index, Dim, Dim], Term]
"""An operand's element, from the index in the batch, the row or the column, and the position in the depth."""


@dataclass(frozen=True)
class Operand:
    element: Element
    dtype: DType
    extent: Dim
    """How many rows the left operand has, or how many columns the right one."""
    is_along_depth: bool
    """Whether neighbours in memory are neighbours in the depth. Neighbouring threads fetch them."""


class Slab:
    """The part of an operand that a block is working on: some depth of `width` rows or columns, from `start` on."""

    def __init__(
        self, multiplier: Multiplier, operand: Operand, width: int, batch: Index, start: Dim, depth: Dim
    ) -> None:
        self._code, self._operand, self._width = multiplier.code, operand, width
        self._batch, self._start, self._depth = batch, start, depth
        self._place = partial(multiplier.place, width)
        self._fetched = self._code.local(width * SLAB // THREADS, operand.dtype)
        self.shared = self._code.local(estimate(self._place(width - 1, SLAB - 1)) + 1, operand.dtype, "shared")

    def _places(self) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Each element that this thread carries: its register, its row or column, and its depth."""
        with self._code.unrolled(self._width * SLAB // THREADS) as register:
            place = register * THREADS + self._code.thread
            if self._operand.is_along_depth:
                yield register, place // SLAB, place % SLAB
            else:
                yield register, place % self._width, place // self._width

    def fetch(self, start: Dim) -> None:
        """What lies outside the operand is zero."""
        code, extent, depth = self._code, self._operand.extent, self._depth
        for register, across, along in self._places():
            line, position = self._start + across, start + along
            self._fetched[register] = 0
            with code.when(code.within([line, position], [extent, depth])):
                line, position = code.opaque(line, extent), code.opaque(position, depth)
                self._fetched[register] = self._operand.element(self._batch, line, position)

    def publish(self) -> None:
        for register, across, along in self._places():
            self.shared[self._place(across, along)] = self._fetched[register]


def each_slab(code: CudaCode, slabs: Sequence[Slab], start: Dim, count: Dim) -> Iterator[Dim]:
    """Bring `count` slabs of each operand into shared memory in turn, from the depth `start` on, and give their number.

    A barrier comes before the first and after the last.
    """
    with code.loop(count + 1) as turn:  # turn n fetches slab n while slab n - 1 is in use
        has_next = code.index(turn) < code.index(count)
        with code.when(has_next):
            for slab in slabs:
                slab.fetch(start + code.opaque(turn, count) * SLAB)
        with code.when(code.index(turn) > 0):
            yield code.opaque(turn - 1, count)
        code.barrier()
        with code.when(has_next):
            for slab in slabs:
                slab.publish()
        code.barrier()


def product_tile(multiplier: Multiplier, a: Slab, b: Slab, start: Dim, count: Dim, dtype: DType) -> Memory:
    """This thread's sums over `count` slabs."""
    sums = multiplier.code.registers(multiplier.rows * multiplier.columns // THREADS, dtype, 0)
    for _ in each_slab(multiplier.code, (a, b), start, count):
        multiplier.multiply(a.shared, b.shared, sums)
    return sums


def each_result(multiplier: Multiplier, corner: Index, extents: Index) -> Iterator[tuple[Dim, Dim, Dim]]:
    """Those of this thread's sums that are within the result: the place among the sums, the row and the column."""
    code, width = multiplier.code, multiplier.columns // SIDE
    with code.unrolled(multiplier.rows // SIDE) as i, code.unrolled(width) as j:
        row, column = corner[0] + multiplier.row(i), corner[1] + multiplier.column(j)
        with code.when(code.within([row, column], extents)):
            yield i * width + j, code.opaque(row, extents[0]), code.opaque(column, extents[1])


def write_product(
    code: CudaCode,
    tiling: Tiling,
    batch: Sequence[Dim],
    left: Operand,
    right: Operand,
    depth: Dim,
    finish: Callable[[Dim, Index, Dim, Dim, Term], None],
) -> None:
    """`finish` takes the part, the index in the batch, the row, the column and the sum."""
    grid = (tiling.parts, *batch, dims.ceildiv(left.extent, tiling.rows), dims.ceildiv(right.extent, tiling.columns))
    slabs = dims.ceildiv(depth, SLAB * tiling.parts)
    with code.blocks(grid) as (part, *outer, down, across):
        index, top, side = tuple(outer), down * tiling.rows, across * tiling.columns
        multiplier = (TensorCores if tiling.on_tensor_cores else Scalars)(code, tiling.rows, tiling.columns)
        a = Slab(multiplier, left, tiling.rows, index, top, depth)
        b = Slab(multiplier, right, tiling.columns, index, side, depth)
        sums = product_tile(multiplier, a, b, part * slabs * SLAB, slabs, tiling.sum_dtype(left.dtype))
        for place, row, column in each_result(multiplier, (top, side), (left.extent, right.extent)):
            finish(part, index, row, column, sums[place])

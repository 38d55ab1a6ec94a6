"""The loops of a matrix product, which matmul and convolution share.

A block computes one tile of the result, and each thread a small part of that in registers. The operands pass through
shared memory, a slab of the depth at a time, and the next slab is fetched while the current one is multiplied.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import DType
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.code import Term
from relay_onnx.kernels.cuda.grid import BLOCKS_TO_FILL, THREADS, CudaCode
from relay_onnx.kernels.fusion import estimate
from relay_onnx.kernels.reader import Index, unflatten

_SIDE = 16
"""A block's threads form a square of this side."""

_SLAB = 16
_SKEW = 4
"""Padding of each line in shared memory. It spreads a column over the banks, and keeps lines aligned for vectors."""

_TILES = ((128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (16, 64), (64, 16), (16, 16))
_LEAST_PART = 8 * _SLAB


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    parts: int
    """The depth is cut into this many, whose results are added afterwards, when there are too few tiles otherwise."""


def choose_tiling(batch: Dim, rows: Dim, columns: Dim, depth: Dim, dtype: DType) -> Tiling:
    """The least work for the busiest multiprocessor, by a rough count of its instructions."""
    batch, rows, columns, depth = (max(estimate(size), 1) for size in (batch, rows, columns, depth))

    def cost(tiling: Tiling) -> Dim:
        blocks = batch * dims.ceildiv(rows, tiling.rows) * dims.ceildiv(columns, tiling.columns) * tiling.parts
        height, width = tiling.rows // _SIDE, tiling.columns // _SIDE
        step = height * width + 3 * (height + width)
        adding_up = 0 if tiling.parts == 1 else 1000 + 20 * height * width * tiling.parts
        return dims.ceildiv(blocks, BLOCKS_TO_FILL) * dims.ceildiv(depth, tiling.parts) * step + adding_up

    tiles = _TILES if dtype.itemsize <= 4 else _TILES[2:]  # wider sums would not fit the registers
    cuts = [parts for parts in (1, 2, 4, 8, 16) if parts == 1 or parts * _LEAST_PART <= depth]
    return min((Tiling(*tile, parts) for tile in tiles for parts in cuts), key=lambda tiling: estimate(cost(tiling)))


Element: TypeAlias = Callable[[Index, Dim, Dim], Term]
"""An operand's element, from the index in the batch, the row or the column, and the position in the depth."""


@dataclass(frozen=True)
class Operand:
    element: Element
    extent: Dim
    """How many rows the left operand has, or how many columns the right one."""
    is_along_depth: bool
    """Whether neighbours in memory are neighbours in the depth. Neighbouring threads fetch them."""


class _Slab:
    """The part of an operand that a block is working on."""

    def __init__(self, code: CudaCode, operand: Operand, dtype: DType, width: int, start: Dim) -> None:
        self._code, self._operand, self._width, self._start = code, operand, width, start
        self._fetched = code.local(width * _SLAB // THREADS, dtype)
        self._shared = code.local(_SLAB * (width + _SKEW), dtype, "shared")
        self.share = width // _SIDE
        self.registers = code.local(self.share, dtype)

    def _places(self) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Each element that this thread carries: its register, its row or column, and its depth."""
        with self._code.unrolled(self._width * _SLAB // THREADS) as register:
            place = register * THREADS + self._code.thread
            if self._operand.is_along_depth:
                yield register, place // _SLAB, place % _SLAB
            else:
                yield register, place % self._width, place // self._width

    def fetch(self, batch: Index, start: Dim, depth: Dim) -> None:
        """What lies outside the operand is zero."""
        code, extent = self._code, self._operand.extent
        for register, across, along in self._places():
            line, position = self._start + across, start + along
            self._fetched[register] = 0
            with code.when(code.within([line, position], [extent, depth])):
                line, position = code.opaque(line, extent), code.opaque(position, depth)
                self._fetched[register] = self._operand.element(batch, line, position)

    def publish(self) -> None:
        for register, across, along in self._places():
            self._shared[along * (self._width + _SKEW) + across] = self._fetched[register]

    def line(self, member: Dim, register: Dim) -> Dim:
        """A thread's rows or columns come in runs of up to four, so that a warp reads shared memory in one piece."""
        run = min(self.share, 4)
        return register // run * (_SIDE * run) + member * run + register % run

    def read(self, member: Dim, along: Dim) -> None:
        with self._code.unrolled(self.share) as register:
            self.registers[register] = self._shared[along * (self._width + _SKEW) + self.line(member, register)]


def write_product(
    code: CudaCode,
    tiling: Tiling,
    dtype: DType,
    batch: Sequence[Dim],
    left: Operand,
    right: Operand,
    depth: Dim,
    finish: Callable[[Dim, Index, Dim, Dim, Term], None],
) -> None:
    """`finish` takes the part, the index in the batch, the row, the column and the sum."""
    grid = (tiling.parts, *batch, dims.ceildiv(left.extent, tiling.rows), dims.ceildiv(right.extent, tiling.columns))
    slabs = dims.ceildiv(depth, _SLAB * tiling.parts)
    with code.blocks(dims.product(grid)) as block:
        part, *outer, down, across = map(code.opaque, unflatten(block, grid), grid)
        index, top, side = tuple(outer), down * tiling.rows, across * tiling.columns
        a, b = _Slab(code, left, dtype, tiling.rows, top), _Slab(code, right, dtype, tiling.columns, side)
        y, x = (code.opaque(place, _SIDE) for place in unflatten(code.thread, (_SIDE, _SIDE)))
        sums = code.local(a.share * b.share, dtype)
        with code.unrolled(a.share * b.share) as place:
            sums[place] = 0

        # Turn n fetches slab n and multiplies slab n - 1.
        with code.loop(slabs + 1) as turn:
            with code.when(code.index(turn) < code.index(slabs)):
                start = (part * slabs + code.opaque(turn, slabs)) * _SLAB
                a.fetch(index, start, depth)
                b.fetch(index, start, depth)
            with code.when(code.index(turn) > 0), code.unrolled(_SLAB) as along:
                a.read(y, along)
                b.read(x, along)
                with code.unrolled(a.share) as i, code.unrolled(b.share) as j:
                    sums[i * b.share + j] = arithmetic.fma(a.registers[i], b.registers[j], sums[i * b.share + j])
            code.barrier()
            with code.when(code.index(turn) < code.index(slabs)):
                a.publish()
                b.publish()
            code.barrier()

        with code.unrolled(a.share) as i, code.unrolled(b.share) as j:
            row, column = top + a.line(y, i), side + b.line(x, j)
            with code.when(code.within([row, column], [left.extent, right.extent])):
                row, column = code.opaque(row, left.extent), code.opaque(column, right.extent)
                finish(part, index, row, column, sums[i * b.share + j])

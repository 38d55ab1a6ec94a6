"""How a block multiplies two k-tiles that are in shared memory, and which results each of its threads then holds.

A thread's sums, `height` by `width`, are in row-major order. The threads that have the same rows form a row group.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from relay_onnx.backends.cuda.grid import WARP, CudaCode
from relay_onnx.backends.cuda.staging import SharedLayout
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim
from relay_onnx.core.dtypes import FLOAT16, UINT32


@dataclass(frozen=True)
class _Multiplier:
    code: CudaCode
    left: SharedLayout
    right: SharedLayout
    height: int
    width: int

    @property
    def row_groups(self) -> int:
        return self.left.lines // self.height

    @property
    def row_group_size(self) -> int:
        return self.right.lines // self.width

    @property
    def slices(self) -> int:
        """With more threads than the tile needs, each slice of them takes a share of every k-tile's depth."""
        return self.code.threads // (self.row_groups * self.row_group_size)

    @property
    def slice(self) -> Dim:
        return self._digit(self.row_groups * self.row_group_size, self.slices)

    def _digit(self, unit: int, base: int) -> Dim:
        return self.code.opaque(self.code.thread // unit % base, base)


class Scalars(_Multiplier):
    """Each thread multiplies by itself.

    Two row groups take turns among the lanes: shared memory serves vectors twice as fast if neighbours want the same.
    """

    @property
    def row_group(self) -> Dim:
        return self._digit(2 * self.row_group_size, self.row_groups // 2) * 2 + self._digit(1, 2)

    def row(self, row_group: Dim, i: Dim) -> Dim:
        return _line(self.left, row_group, i, self.height)

    def column(self, j: Dim) -> Dim:
        return _line(self.right, self._digit(2, self.row_group_size), j, self.width)

    @property
    def adjacent(self) -> int:
        """How many of a thread's columns come in a run."""
        return _run(self.right, self.width)

    def multiply(self, a: Memory, b: Memory, sums: Memory) -> None:
        code = self.code
        share = self.left.depth // self.slices
        depth = min(share, self.left.vector)
        with code.unrolled(share // depth) as step:
            start = self.slice * share + step * depth
            left = self._load(a, self.left, partial(self.row, self.row_group), self.height, start, depth)
            right = self._load(b, self.right, self.column, self.width, start, depth)
            with code.unrolled(depth) as k, code.unrolled(self.height) as i, code.unrolled(self.width) as j:
                sums[i * self.width + j] = arithmetic.fma(left(i, k), right(j, k), sums[i * self.width + j])

    def _load(
        self, k_tile: Memory, layout: SharedLayout, line: Callable[[Dim], Dim], count: int, start: Dim, depth: int
    ) -> Callable[[Dim, Dim], Term]:
        """Some depth of this thread's lines, in registers."""
        code = self.code
        held = self.code.local(count * depth, k_tile.dtype)
        run = _run(layout, count)
        deep = depth if layout.is_along_depth else 1

        def place(i: Dim, k: Dim) -> Dim:
            return i * depth + k if layout.is_along_depth else k * count + i

        with code.unrolled(count // run) as i, code.unrolled(depth // deep) as k:
            source = k_tile.address(layout.place(line(i * run), start + k))
            code.call(f"load_vector<{run * deep * layout.itemsize}>", held.address(place(i * run, k)), source)
        return lambda i, k: held[place(i, k)]


def _run(layout: SharedLayout, count: int) -> int:
    return 1 if layout.is_along_depth else min(count, layout.vector)


def _line(layout: SharedLayout, member: Dim, number: Dim, count: int) -> Dim:
    """One of a thread's `count` rows or columns. They come in runs where a run is a vector in the k-tile."""
    run = _run(layout, count)
    return (number // run * (layout.lines // count) + member) * run + number % run


class TensorCores(_Multiplier):
    """The warps, in two rows of four, multiply halves into float32 sums with PTX's mma.m16n8k16.

    Of each 16 rows and 8 columns, lane 4g + t has rows g and g + 8 in columns 2t and 2t + 1.
    """

    adjacent = 2

    @property
    def row_group(self) -> Dim:
        return self._digit(4 * WARP, 2) * 8 + self._digit(4, 8)

    def row(self, row_group: Dim, i: Dim) -> Dim:
        return row_group // 8 * (self.left.lines // 2) + 8 * i + row_group % 8

    def column(self, j: Dim) -> Dim:
        return self._first_column(j // 2) + 2 * self._digit(1, 4) + j % 2

    def _first_column(self, group: Dim) -> Dim:
        return self._digit(WARP, 4) * (self.right.lines // 4) + 8 * group

    def multiply(self, a: Memory, b: Memory, sums: Memory) -> None:
        code = self.code
        width = self.width
        instruction = "mma_f16" if a.dtype == FLOAT16 else "mma_bf16"
        with code.unrolled(self.left.depth // 16) as step:
            rows = code.local(4, UINT32)
            columns = code.local(width, UINT32)
            odd, high = 8 * self._digit(8, 2), 8 * self._digit(16, 2)  # which matrix this lane points into
            with code.unrolled(width // 2) as j:
                self._load(columns.shifted(2 * j), 2, b, self.right, self._first_column(j), 16 * step + odd)
            with code.unrolled(self.height // 2) as i:
                self._load(rows, 4, a, self.left, self.row(self.row_group // 8 * 8, 2 * i) + odd, 16 * step + high)
                with code.unrolled(width // 2) as j:
                    results = (sums.address((2 * i + half) * width + 2 * j) for half in (0, 1))
                    code.call(instruction, *results, rows.address(), columns.address(2 * j))

    def _load(self, to: Memory, count: int, k_tile: Memory, layout: SharedLayout, line: Dim, position: Dim) -> None:
        own = self._digit(1, 8)
        place = layout.place(line + own, position) if layout.is_along_depth else layout.place(line, position + own)
        self.code.call(f"load_matrices<{count}, {int(not layout.is_along_depth)}>", to.address(), k_tile.address(place))


Multiplier: TypeAlias = Scalars | TensorCores

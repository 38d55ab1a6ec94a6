"""How a block multiplies two slabs that are in shared memory, and which results each of its threads then holds."""

from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from relay_onnx.core import Dim
from relay_onnx.core.dtypes import FLOAT16, UINT32
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.cuda.grid import WARP, CudaCode
from relay_onnx.kernels.terms import Memory

SLAB = 16
"""The depth of a slab."""

SIDE = 16
"""A thread holds this part of the tile's rows, and of its columns. Its sums are in row-major order."""


@dataclass(frozen=True)
class Scalars:
    """Each thread multiplies by itself. The threads form a square."""

    code: CudaCode
    rows: int
    columns: int

    @staticmethod
    def place(width: int, across: Dim, along: Dim) -> Dim:
        """Where a row or column has some depth. Padding spreads it over the banks, and keeps vectors aligned."""
        return along * (width + 4) + across

    def row(self, i: Dim) -> Dim:
        return self._line(self.rows, self.code.thread // SIDE, i)

    def column(self, j: Dim) -> Dim:
        return self._line(self.columns, self.code.thread % SIDE, j)

    def _line(self, width: int, member: Dim, number: Dim) -> Dim:
        """A thread's lines come in runs of up to four, which it reads as one vector."""
        run = min(width // SIDE, 4)
        return number // run * (SIDE * run) + self.code.opaque(member, SIDE) * run + number % run

    def multiply(self, a: Memory, b: Memory, sums: Memory) -> None:
        code, width = self.code, self.columns // SIDE
        with code.unrolled(SLAB) as along, code.unrolled(self.rows // SIDE) as i:
            left = a[self.place(self.rows, self.row(i), along)]
            with code.unrolled(width) as j:
                right = b[self.place(self.columns, self.column(j), along)]
                sums[i * width + j] = arithmetic.fma(left, right, sums[i * width + j])


@dataclass(frozen=True)
class TensorCores:
    """The warps, in two rows of four, multiply halves into float32 sums with PTX's mma.m16n8k8.

    Lane 4g + t gives depths 2t and 2t + 1 of rows g and g + 8 and of column g. It gets the sums of those rows in
    columns 2t and 2t + 1.
    """

    code: CudaCode
    rows: int
    columns: int

    @staticmethod
    def place(width: int, across: Dim, along: Dim) -> Dim:
        """With this padding, the lanes of a warp read from different banks."""
        return across * (SLAB + 8) + along

    def row(self, i: Dim) -> Dim:
        return self._digit(4 * WARP, 2) * (self.rows // 2) + 8 * i + self._digit(4, 8)

    def column(self, j: Dim) -> Dim:
        return self._first_column(j // 2) + 2 * self._digit(1, 4) + j % 2

    def _first_column(self, group: Dim) -> Dim:
        return self._digit(WARP, 4) * (self.columns // 4) + 8 * group

    def _digit(self, unit: int, base: int) -> Dim:
        return self.code.opaque(self.code.thread // unit % base, base)

    def multiply(self, a: Memory, b: Memory, sums: Memory) -> None:
        code, width = self.code, self.columns // SIDE
        instruction = "mma_f16" if a.dtype == FLOAT16 else "mma_bf16"
        left, right = (code.memory(slab.address(), UINT32) for slab in (a, b))
        with code.unrolled(SLAB // 8) as step, code.unrolled(self.rows // SIDE // 2) as i:
            along = 8 * step + 2 * self._digit(1, 4)
            upper, lower = (left[self.place(self.rows, self.row(2 * i + half), along) // 2] for half in (0, 1))
            with code.unrolled(width // 2) as j:
                pair = right[self.place(self.columns, self._first_column(j) + self._digit(4, 8), along) // 2]
                results = (sums.address((2 * i + half) * width + 2 * j) for half in (0, 1))
                code.emit(
                    tirx.Evaluate(tirx.call_extern("void", instruction, *results, upper.expr, lower.expr, pair.expr))
                )


Multiplier: TypeAlias = Scalars | TensorCores

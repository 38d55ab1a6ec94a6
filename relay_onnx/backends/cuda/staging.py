"""Bringing a k-tile of an operand, which is some depth of a tile's rows or columns, into shared memory."""

from collections.abc import Callable
from dataclasses import dataclass

from relay_onnx.backends.cuda.grid import on_gpu
from relay_onnx.codegen.reader import Index, Reader
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Value, dims

VECTOR_BYTES = 16
"""The widest load. The engine sees to it that every tensor starts at a multiple of it."""


@dataclass(frozen=True)
class Operand:
    value: Value
    index: Callable[[Index, Dim, Dim], Index]
    """Where an element is in the value, from the index in the batch, its row or column, and its depth."""
    extent: Dim
    """How many rows the left operand has, or how many columns the right one."""
    depth: Dim
    is_along_depth: bool
    """Whether neighbours in memory are neighbours in the depth."""
    padded: tuple[int, ...] = ()
    """The axes on which the index may lie outside the value."""
    compute: Callable[[Index], Term] | None = None
    """An element from its index, if the value only stands for a matrix that is stored in some other way."""

    def layout(self, lines: int, depth: int) -> "SharedLayout":
        return SharedLayout(lines, depth, self.is_along_depth, self.value.dtype.itemsize)


@dataclass(frozen=True)
class SharedLayout:
    """A k-tile keeps the order of its operand, with padding that spreads it over the banks."""

    lines: int
    depth: int
    is_along_depth: bool
    itemsize: int

    @property
    def size(self) -> int:
        return (self.lines if self.is_along_depth else self.depth) * self._stride

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize

    @property
    def vector(self) -> int:
        """How many elements a thread loads at once."""
        return min(VECTOR_BYTES // self.itemsize, 4)

    @property
    def _stride(self) -> int:
        return (self.depth if self.is_along_depth else self.lines) + VECTOR_BYTES // self.itemsize

    def place(self, line: Dim, position: Dim) -> Dim:
        return line * self._stride + position if self.is_along_depth else position * self._stride + line


@dataclass(frozen=True)
class Panel:
    """The rows or columns of an operand that a block is working on. What lies outside the operand is zero."""

    reader: Reader
    operand: Operand
    layout: SharedLayout
    batch: Index
    first_line: Dim

    def fetch(self, k_tile: Memory, start: Dim) -> None:
        """Start to copy a k-tile, which begins at a multiple of its depth."""
        code = on_gpu(self.reader)
        operand = self.operand
        layout = self.layout
        run = self._longest_run()
        across, along = (1, run) if layout.is_along_depth else (run, 1)
        down = layout.lines // across
        deep = layout.depth // along
        with code.unrolled(-(-down * deep // code.threads)) as turn:
            number = turn * code.threads + code.thread
            i, j = (number // deep, number % deep) if layout.is_along_depth else (number % down, number // down)
            with code.when(code.within([number], [down * deep])):
                place = layout.place(i * across, j * along)
                runs = self.first_line // across + i, start // along + j
                counts = operand.extent // across, operand.depth // along
                line, position = map(code.opaque, runs, counts)
                index = operand.index(self.batch, line * across, position * along)
                edges = [index[axis] for axis in operand.padded], [operand.value.shape[a] for a in operand.padded]
                exists = code.within([*runs, *edges[0]], [*counts, *edges[1]])
                source = self.reader.locate(operand.value, index)
                if source and run * layout.itemsize >= 4:
                    code.start_copy(k_tile.shifted(place), source, run, exists)
                elif operand.compute:
                    k_tile[place] = 0
                    with code.when(exists):
                        k_tile[place] = operand.compute(index)
                else:
                    k_tile[place] = self.reader.guarded(operand.value, index, exists, code.literal(0, k_tile.dtype))

    def _longest_run(self) -> int:
        """How many neighbours in the k-tile are always one aligned vector in memory, and exist together."""
        operand = self.operand
        for run in (size // self.layout.itemsize for size in (16, 8, 4) if size > self.layout.itemsize):
            inner, outer = (operand.depth, operand.extent)[:: 1 if operand.is_along_depth else -1]
            lane = dims.Symbol("lane", run)
            at = dims.Symbol("run", inner // run).dim * run + lane.dim, dims.Symbol("line", outer).dim
            index = operand.index(self.batch, *at[:: -1 if operand.is_along_depth else 1])
            source = self.reader.locate(operand.value, index)
            if source is None or inner % run != 0:
                continue
            first = source.base - lane.dim
            if first % run == 0 and lane not in dims.symbols(first, *(index[axis] for axis in operand.padded)):
                return run
        return 1

"""The register-tiled matrix product that GEMM and convolution share.

The right operand is packed into panels of [depth, columns of a tile]. A tile of the result stays in registers while
one element of each of its rows is broadcast against one row of a panel. Where several CPU levels share the weights,
those are stored in panels of one width for all, which `Product` puts together or splits as it reads them.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode
from relay_onnx.backends.cpu.microkernels import Factors, widened_pair
from relay_onnx.backends.cpu.plans import FEW_ROWS, Plan, Tile, operations_of, shared_out
from relay_onnx.backends.narrow import at_full_width
from relay_onnx.codegen.terms import Memory, Term, Variable
from relay_onnx.codegen.totals import DeepSums, is_deep
from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT16, FLOAT32, INT32, UINT16, UINT32, DType
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.fusion import WORDS

_LEFTOVER_SUMS = 8
"""The tiles that finish an open number of rows have about so many, since fewer would only wait for each other."""

_MOST_WIDENED_BYTES = 192 << 10
"""Of a panel on the stack."""


def pack(b: Value, width: int, depth_axes: int = 1) -> Value:
    """[..., *depth, columns] as [..., panels, *depth, width], with zeros to fill the last panel."""
    panels = dims.ceildiv(b.shape[-1], width)
    spare = dims.maximum(panels * width - b.shape[-1], 0)
    b = ops.RESHAPE(ops.pad(b, [(0, spare)]), shape=(*b.shape[:-1], panels, width))
    return ops.moveaxis(b, -2, -2 - depth_axes)


def place_in_panels(tile: Tile, across: Dim, vector: int, columns: Dim, width: Dim) -> tuple[Dim, Dim]:
    """For one vector of the tile that is so far `across` the columns: its panel, and its first column there.

    One that lies past the last panel repeats that.
    """
    if width == tile.columns:
        return across, vector * tile.lanes
    column = across * tile.columns + vector * tile.lanes
    count = dims.ceildiv(columns, width)
    is_there = dims.le(
        (dims.ceildiv(columns, tile.columns) - 1) * tile.columns + vector * tile.lanes + 1, count * width
    )
    return column // width if is_there else dims.minimum(column // width, count - 1), column % width


def lies_by_columns(x: Value) -> bool:
    """Whether it is a transpose whose columns run along memory."""
    view = x.made_by("transpose")
    return view is not None and view.params["axes"][-2] == x.rank - 1


def as_words(x: Value, axis: int, dtype: DType) -> Value:
    """The axis, padded with zeros, in words of `dtype`s."""
    per_word = 4 // dtype.itemsize
    with folding_everything():
        narrow = ops.pad(ops.moveaxis(x, axis, -1).astype(dtype), [(0, -x.shape[axis] % per_word)])
        return ops.moveaxis(WORDS(narrow), -1, axis)


def paired_rows(b: Value) -> Value:
    """An even number of rows of uint16s, as half as many rows of words. It reads along the rows, as vectors can."""
    with folding_everything():
        even, odd = (ops.window(b, b.rank - 2, first, b.shape[-2] // 2, 2).astype(UINT32) for first in (0, 1))
        return ops.bitcast(even | odd << 16, INT32)


def _unrolled_steps(code: CpuCode, tile: Tile, depth: Dim) -> int:
    """With vectors of eight, counting and prefetching at every step would cost a tenth or more.

    LLVM unrolls by itself only for some CPUs. It spills the sums of an unrolled tile that has no register to spare.
    """
    in_use = tile.rows * tile.vectors + tile.vectors + 1
    is_roomy = in_use < code.isa.registers
    gains = code.isa.lanes == 8 and tile.factors is Factors.FLOAT32 and tile.rows > FEW_ROWS and is_roomy
    return next((steps for steps in (8, 4) if gains and depth % steps == 0), 1)


@contextlib.contextmanager
def depth_loop(code: CpuCode, tile: Tile, depth: Dim) -> Iterator[Dim]:
    """The innermost loop of a product's `Steps`."""
    steps = _unrolled_steps(code, tile, depth)
    with code.loops((depth // steps, steps)) as (group, step):
        yield group * steps + step
        if tile.rows == 1 and tile.vectors >= 4 and code.isa.lanes >= 8:  # or the prefetcher loses the longer strides
            code.keep_rolled()


Sums: TypeAlias = list[list[Variable]]
"""For each row of a tile, a total for each vector of its panels."""

Steps: TypeAlias = Iterator[tuple[Dim, Sequence[Callable[[], Term]]]]
"""Writes the loops over the depth, and yields within them the position and a way to read each row there."""


class Matrix(NamedTuple):
    """One on the stack, whose rows hold whole panels."""

    memory: Memory
    columns: int

    def row(self, number: Dim) -> Memory:
        return self.memory.shifted(number * self.columns)


@dataclass(frozen=True)
class TiledProduct:
    """One kernel's matrix products, all of one size: the loops over their tiles."""

    code: CpuCode
    tile: Tile
    rows: Dim
    columns: Dim
    depth: Dim
    panels: Memory
    first_panel: Callable[[Sequence[Dim]], Dim]
    """Which of the panels a batch index starts at."""
    finish: Callable[[Sequence[Dim], Dim, Dim, Term], None] | Matrix
    """Takes the batch index, the row, the column and the result, or simply keeps the results."""
    is_wide: bool = field(default=False, kw_only=True)
    """`finish` is better given a whole row of a tile than one vector of it."""

    def write(self, batch: Sequence[Dim], plan: Plan) -> None:
        code = self.code
        tile = self.tile
        tiles = dims.ceildiv(self.rows, tile.rows)
        panels = dims.ceildiv(self.columns, tile.columns)
        tasks = partial(code.tasks, threads=self._threads(batch, plan), around=self.prepared)
        if plan.order == "rows":
            with tasks((*batch, tiles)) as (*index, row_tile), code.loop(panels) as panel:
                self._write_rows(index, row_tile, panel, None)
            return
        blocks = dims.ceildiv(tiles, plan.block)
        if plan.order == "blocks":
            with tasks((*batch, blocks, panels)) as (*index, block, panel):
                self._write_block(index, block, panel, plan)
        elif plan.order == "bands":
            with tasks((blocks, *batch, panels)) as (block, *index, panel):
                self._write_block(index, block, panel, plan)
        else:
            with tasks((*batch, panels, blocks)) as (*index, panel, block):
                self._write_block(index, block, panel, plan)

    def _threads(self, batch: Sequence[Dim], plan: Plan) -> Term | bool:
        return plan.threads

    def prepared(self) -> contextlib.AbstractContextManager[None]:
        """What a thread needs around its tiles."""
        return contextlib.nullcontext()

    def _write_block(self, index: Sequence[Dim], block: Dim, panel: Dim, plan: Plan) -> None:
        tiles = dims.ceildiv(self.rows, self.tile.rows)
        first = block * plan.block
        # An open number of rows may be far below a block, and only whole tiles fetch.
        whole = self.rows // self.tile.rows - first
        turns = plan.block if isinstance(self.rows, int) else self.code.opaque(dims.clamp(whole, 1, plan.block))
        with self.code.loop(dims.minimum(first + plan.block, tiles), first, below=tiles) as row_tile:
            self._write_rows(index, row_tile, panel, (row_tile - first, turns) if plan.prefetch else None)

    def write_serially(self, index: Sequence[Dim]) -> None:
        """One product of few rows, within a task of the caller's."""
        with self.code.loop(dims.ceildiv(self.columns, self.tile.columns)) as panel:
            self.write_panel(index, panel)

    def write_panel(self, index: Sequence[Dim], panel: Dim) -> None:
        with self.code.loop(dims.ceildiv(self.rows, self.tile.rows)) as row_tile:
            self._write_rows(index, row_tile, panel, None)

    def _write_rows(self, index: Sequence[Dim], row_tile: Dim, panel: Dim, turn: tuple[Dim, Dim] | None) -> None:
        """One tile. `turn` is its place in its block and the block's size, if it is to prefetch."""
        raise NotImplementedError

    def finish_rows(self, index: Sequence[Dim], start: Dim, count: Dim, panel: Dim, results: Memory) -> None:
        assert not isinstance(self.finish, Matrix)
        width = self.tile.columns
        with self.code.loop(count) as row:
            for column in self.columns_of(panel):
                result = results[row * width + column - panel * width]
                self.finish(index, self.code.opaque(start + row, self.rows), column, result)

    def _prefetch_next_panel(self, base: Dim, position: Dim, turn: Dim, turns: Dim, words: int = 1) -> None:
        """Each tile of a block fetches its share of the next panel, so that nothing waits for memory.

        This is the part for as many `words` of the depth.
        """
        share = self.code.opaque(dims.ceildiv(self.tile.columns, turns))
        start = base + self.depth * self.tile.columns + (turn * self.depth + position) * share
        line = CACHE_LINE // self.panels.dtype.itemsize
        if isinstance(share, int) or words == 1:
            for offset in range(0, share * words if isinstance(share, int) else 1, line):
                self.code.prefetch(self.panels, start + offset)
            return
        with self.code.loop(dims.ceildiv(share * words, line)) as fetch:
            self.code.prefetch(self.panels, start + fetch * line)

    def columns_of(self, panel: Dim) -> Iterator[Dim]:
        """Those that exist."""
        code = self.code
        tile = self.tile
        if not self.is_wide or dims.le(self.columns, tile.columns - 1):
            yield from self._vectors_of(panel)
            return
        whole = self.columns // tile.columns
        is_whole = self.columns % tile.columns == 0 or code.within([panel], [whole])
        with code.when(is_whole), code.vector(tile.columns) as lane:
            yield code.opaque(panel, whole) * tile.columns + lane
        if isinstance(is_whole, Term):
            with code.when(~is_whole):
                yield from self._vectors_of(panel)

    def _vectors_of(self, panel: Dim) -> Iterator[Dim]:
        code = self.code
        tile = self.tile
        whole = self.columns // tile.lanes
        first = panel * tile.vectors
        if whole != 0:
            with code.loop(dims.minimum(tile.vectors, whole - first)) as vector, code.vector(tile.lanes) as lane:
                yield code.opaque(first + vector, whole) * tile.lanes + lane
        rest = self.columns - whole * tile.lanes
        if rest != 0:
            with code.when(code.index(panel).equals(code.index(self.columns // tile.columns))):
                yield from code.rest(whole * tile.lanes, rest, self.columns)


@dataclass(frozen=True)
class RegisterProduct(TiledProduct):
    """In vector registers."""

    residuals: Sequence[Memory] = field(default=(), kw_only=True)
    """Matrices of the results' size that `finish` reads. A tile fetches its part of them while it multiplies."""

    def write(self, batch: Sequence[Dim], plan: Plan) -> None:
        if plan.streams == 1:
            super().write(batch, plan)
        elif dims.le(self.rows, FEW_ROWS):
            self._write_streams(batch, plan)
        elif dims.le(FEW_ROWS + 1, self.rows):
            super().write(batch, plan)
        else:
            has_few = self.code.index(self.rows) <= FEW_ROWS
            with self.code.when(has_few):
                self._write_streams(batch, plan)
            with self.code.when(~has_few):
                super().write(batch, plan)

    def _multiply(
        self, index: Sequence[Dim], rows: Sequence[Dim], panels: Sequence[Dim], turn: tuple[Dim, Dim] | None
    ) -> Sums:
        """Several panels are each a stream."""
        raise NotImplementedError

    def _write_streams(self, batch: Sequence[Dim], plan: Plan) -> None:
        """A task's panels are far apart, and those of the next task follow them in memory."""
        code = self.code
        count = dims.ceildiv(self.columns, self.tile.columns)
        length = dims.ceildiv(count, plan.streams)
        with code.tasks((*batch, length), self._threads(batch, plan)) as (*index, first), code.loop(self.rows) as row:
            panels = [dims.minimum(first + stream * length, count - 1) for stream in range(plan.streams)]
            results = self._stored(self._multiply(index, [row], panels, None))
            with code.loop(plan.streams) as stream, code.when(code.within([first + stream * length], [count])):
                panel = code.opaque(first + stream * length, count)
                self.finish_rows(index, row, 1, panel, results.shifted(stream * self.tile.columns))

    def _stored(self, sums: Sums) -> Memory:
        totals = [total for row_totals in sums for total in row_totals]
        results = self.code.scratch(len(totals) * self.tile.lanes, self.tile.factors.sum_dtype)
        for place, total in enumerate(totals):
            results.store(place * self.tile.lanes, total.get())
        return results

    def _write_rows(self, index: Sequence[Dim], row_tile: Dim, panel: Dim, turn: tuple[Dim, Dim] | None) -> None:
        code = self.code
        height = self.tile.rows
        start = row_tile * height
        if isinstance(self.rows, int):
            # The last tile moves up to fit, and computes a few rows again.
            start = code.opaque(dims.minimum(start, self.rows - height), self.rows - height + 1)
            self._write_tile(index, [start + row for row in range(height)], start, height, panel, turn)
            return
        is_whole = code.index(start + height) <= code.index(self.rows)
        with code.when(is_whole):
            self._write_tile(
                index, [code.opaque(start + row, self.rows) for row in range(height)], start, height, panel, turn
            )
        low = max(min(_LEFTOVER_SUMS // self.tile.vectors, height // 2), 2)
        with code.when(~is_whole), code.loop(dims.ceildiv(self.rows - start, low)) as leftover:
            start += leftover * low
            rows = [code.opaque(dims.minimum(start + row, self.rows - 1), self.rows) for row in range(low)]
            self._write_tile(index, rows, start, dims.minimum(self.rows - start, low), panel, None)

    def _write_tile(
        self,
        index: Sequence[Dim],
        rows: Sequence[Dim],
        start: Dim,
        count: Dim,
        panel: Dim,
        turn: tuple[Dim, Dim] | None,
    ) -> None:
        self._prefetch_residuals(rows, panel)
        sums = self._multiply(index, rows, [panel], turn)
        if not isinstance(self.finish, Matrix):
            results = self._stored(sums)
            self._make_room()
            self.finish_rows(index, start, count, panel, results)
            return
        for row, totals in zip(rows, sums, strict=True):
            for vector, total in enumerate(totals):
                self.finish.row(row).store(panel * self.tile.columns + vector * self.tile.lanes, total.get())
        self._make_room()

    def _prefetch_residuals(self, rows: Sequence[Dim], panel: Dim) -> None:
        width = self.tile.columns
        for residual, row in itertools.product(self.residuals, rows):
            for column in range(0, width, CACHE_LINE // residual.dtype.itemsize):
                self.code.prefetch(residual, row * self.columns + panel * width + column, level=1)

    def _make_room(self) -> None:
        """LLVM would keep the many constants of a long epilogue in registers throughout, and spill the sums."""
        if self.is_wide:
            self.code.free_vector_registers()


@dataclass(frozen=True)
class Product(RegisterProduct):
    """Of floats, or of words of narrow factors."""

    steps: Callable[[Sequence[Dim], Sequence[Dim]], Steps]
    """From a batch index and a tile's rows."""
    steps_taken: Dim | None = None
    """How many `steps` there are, if that is less than the panels' depth."""
    stored_width: Dim | None = None
    """That of the stored panels, which `first_panel` counts, if it is not the tile's."""

    def write(self, batch: Sequence[Dim], plan: Plan) -> None:
        """An open number of rows is cut into equal blocks when it is known."""
        tiles = dims.ceildiv(self.rows, self.tile.rows)
        if plan.threads and plan.order != "rows" and not isinstance(tiles, int) and dims.product(batch) == 1:
            count = self.code.opaque(shared_out(dims.ceildiv(tiles, plan.block), self.rows))
            plan = replace(plan, block=self.code.opaque(dims.ceildiv(tiles, count)))
        super().write(batch, plan)

    def _threads(self, batch: Sequence[Dim], plan: Plan) -> Term | bool:
        operations = operations_of(self.rows, dims.ceildiv(self.columns, self.tile.lanes), self.depth)
        return plan.threads and self.code.may_gain_by_threads(dims.product(batch) * operations)

    def _write_block(self, index: Sequence[Dim], block: Dim, panel: Dim, plan: Plan) -> None:
        """Weights that take several instructions to widen are widened once for all the block's rows."""
        code = self.code
        tile = self.tile
        is_int8 = tile.factors is Factors.INT16_BY_INT8
        is_narrow = is_int8 or (self.panels.dtype == FLOAT16 and not code.isa.widens_halves)
        size = self.depth * tile.columns
        if not is_narrow or plan.block == 1 or not isinstance(size, int) or 4 * size > _MOST_WIDENED_BYTES:
            super()._write_block(index, block, panel, plan)
            return
        wide = code.scratch(size, tile.factors.sum_dtype)
        starts = self._starts(index, panel)
        with code.loop(self.depth // tile.factors.left_words) as word:
            for position in (word * tile.factors.left_words + half for half in range(tile.factors.left_words)):
                for place, vector in enumerate(self._load(starts, position)):
                    wide.store(position * tile.columns + place * tile.lanes, vector)
        tile = replace(tile, factors=Factors.INT16) if is_int8 else tile
        widened = replace(self, tile=tile, panels=wide, first_panel=lambda _: -panel, stored_width=None)
        widened._write_block(index, block, panel, replace(plan, prefetch=False))

    def _multiply(
        self, index: Sequence[Dim], rows: Sequence[Dim], panels: Sequence[Dim], turn: tuple[Dim, Dim] | None
    ) -> Sums:
        code = self.code
        tile = self.tile
        starts = [start for panel in panels for start in self._starts(index, panel)]
        zero = code.literal(0, tile.factors.sum_dtype)
        totals = [[code.variable(zero, tile.lanes) for _ in starts] for _ in rows]
        sums = [total for row_totals in totals for total in row_totals]
        depth = self.depth if self.steps_taken is None else self.steps_taken
        deep = DeepSums(sums, code.scratch(len(sums) * tile.lanes, zero.dtype)) if is_deep(depth, zero.dtype) else None
        for position, readers in self.steps(index, rows):
            if turn and tile.factors.left_words == 1:
                words = _unrolled_steps(code, tile, self.depth)
                with code.when(words == 1 or code.index(position % words).equals(code.index(0))):
                    self._prefetch_next_panel(starts[0], position, *turn, words)
            right = self._load(starts, position)
            for read, row_totals in zip(readers, totals, strict=True):
                left = read()
                for total, vector in zip(row_totals, right, strict=True):
                    total.set(code.multiply_add(left, vector, total.get(), tile.factors))
            if deep:
                deep.step()
        if deep:
            deep.finish()
        if self._is_paired:
            order = [lane + side for lane in range(tile.lanes) for side in (0, tile.lanes)]
            for evens, odds in zip(sums[::2], sums[1::2], strict=True):
                columns = evens.get().shuffled(order, odds.get())
                evens.set(columns.part(0, tile.lanes))
                odds.set(columns.part(tile.lanes, tile.lanes))
        return totals

    @property
    def _is_paired(self) -> bool:
        """One instruction widens half of the bfloat16s in a vector of words: the even columns, or the odd ones."""
        return self.panels.dtype == UINT16 and self.tile.vectors % 2 == 0

    def _starts(self, index: Sequence[Dim], panel: Dim) -> list[Dim]:
        """Where each vector of a tile has its first weights."""
        width = self.stored_width or self.tile.columns
        size = self.depth // self.tile.factors.left_words * width
        places = (place_in_panels(self.tile, panel, vector, self.columns, width) for vector in range(self.tile.vectors))
        return [(self.first_panel(index) + stored) * size + column for stored, column in places]

    def _load(self, starts: Sequence[Dim], position: Dim) -> list[Term]:
        lanes = self.tile.lanes
        offset = position // self.tile.factors.left_words * (self.stored_width or self.tile.columns)
        if self._is_paired:
            words = [self.panels.load(start + offset, 2 * lanes).view(UINT32) for start in starts[::2]]
            return [half.view(FLOAT32) for word in words for half in (word << 16, word & 0xFFFF0000)]
        stored = [self.panels.load(start + offset, lanes) for start in starts]
        if self.tile.factors is Factors.INT16_BY_INT8:
            return [widened_pair(quads, self.code.index(position % 2)) for quads in stored]
        return list(map(at_full_width, stored))

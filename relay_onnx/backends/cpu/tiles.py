"""The register-tiled matrix product that GEMM and convolution share.

The right operand is packed into panels of [depth, columns of a tile]. A tile of the result stays in registers while
one element of each of its rows is broadcast against one row of a panel.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode, InstructionSet
from relay_onnx.backends.cpu.plans import Plan, Tile
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.codegen.totals import DeepSums, is_deep
from relay_onnx.codegen.weights import sample
from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT16, FLOAT32, INT32, UINT32, DType
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.fusion import WORDS

_LEFTOVER_ROWS = 2
"""The height of the tiles that finish an open number of rows."""

_LEAST_NARROWED = 1 << 12


def pack(b: Value, tile: Tile, depth_axes: int = 1) -> Value:
    """[..., *depth, columns] as [..., panels, *depth, columns of a tile], with zeros to fill the last panel."""
    panels = dims.ceildiv(b.shape[-1], tile.columns)
    spare = dims.maximum(panels * tile.columns - b.shape[-1], 0)
    b = ops.RESHAPE(ops.pad(b, [(0, spare)]), shape=(*b.shape[:-1], panels, tile.columns))
    return ops.moveaxis(b, -2, -2 - depth_axes)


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


def at_own_width(weights: Value, isa: InstructionSet) -> Value:
    """Weights that were float16 before they were widened for computing, as float16 again."""
    wide = weights.const
    if wide is None or wide.dtype != FLOAT32 or wide.size < _LEAST_NARROWED or not isa.widens_halves:
        return weights
    with np.errstate(over="ignore"):
        if not np.array_equal(sample(wide).astype(FLOAT16), sample(wide)):
            return weights
        narrow = wide.astype(FLOAT16)
    return ops.constant(narrow) if np.array_equal(narrow, wide) else weights


Steps: TypeAlias = Iterator[tuple[Dim, Sequence[Callable[[], Term]]]]
"""Writes the loops over the depth, and yields within them the position and a way to read each row there."""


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
    finish: Callable[[Sequence[Dim], Dim, Dim, Term], None]
    """Takes the batch index, the row, the column and the result."""

    def write(self, batch: Sequence[Dim], plan: Plan) -> None:
        code = self.code
        tile = self.tile
        tiles = dims.ceildiv(self.rows, tile.rows)
        panels = dims.ceildiv(self.columns, tile.columns)
        tasks = partial(code.tasks, threads=plan.threads, around=self.prepared)
        if plan.order == "rows":
            with tasks((*batch, tiles)) as (*index, row_tile), code.loop(panels) as panel:
                self._write_rows(index, row_tile, panel, None)
            return
        blocks = dims.ceildiv(tiles, plan.block)
        if plan.order == "blocks":
            with tasks((*batch, blocks, panels)) as (*index, block, panel):
                self._write_block(index, block, panel, plan)
        else:
            with tasks((*batch, panels, blocks)) as (*index, panel, block):
                self._write_block(index, block, panel, plan)

    def prepared(self) -> contextlib.AbstractContextManager[None]:
        """What a thread needs around its tiles."""
        return contextlib.nullcontext()

    def _write_block(self, index: Sequence[Dim], block: Dim, panel: Dim, plan: Plan) -> None:
        tiles = dims.ceildiv(self.rows, self.tile.rows)
        first = block * plan.block
        with self.code.loop(dims.minimum(first + plan.block, tiles), first, below=tiles) as row_tile:
            self._write_rows(index, row_tile, panel, (row_tile - first, plan.block) if plan.prefetch else None)

    def write_serially(self, index: Sequence[Dim]) -> None:
        """One product of few rows, within a task of the caller's."""
        extents = dims.ceildiv(self.columns, self.tile.columns), dims.ceildiv(self.rows, self.tile.rows)
        with self.code.loops(extents) as (panel, row_tile):
            self._write_rows(index, row_tile, panel, None)

    def _write_rows(self, index: Sequence[Dim], row_tile: Dim, panel: Dim, turn: tuple[Dim, int] | None) -> None:
        """One tile. `turn` is its place in its block and the block's size, if it is to prefetch."""
        raise NotImplementedError

    def _finish_rows(self, index: Sequence[Dim], start: Dim, count: Dim, panel: Dim, results: Memory) -> None:
        width = self.tile.columns
        with self.code.loop(count) as row:
            for column in self._columns(panel):
                result = results[row * width + column - panel * width]
                self.finish(index, self.code.opaque(start + row, self.rows), column, result)

    def _prefetch_next_panel(self, base: Dim, position: Dim, turn: Dim, turns: int, words: int = 1) -> None:
        """Each tile of a block fetches its share of the next panel, so that nothing waits for memory.

        This is the part for as many `words` of the depth.
        """
        share = math.ceil(self.tile.columns / turns)
        start = base + self.depth * self.tile.columns + (turn * self.depth + position) * share
        for line in range(0, share * words, CACHE_LINE // self.panels.dtype.itemsize):
            self.code.prefetch(self.panels, start + line)

    def _columns(self, panel: Dim) -> Iterator[Dim]:
        """The columns of a panel that exist: whole vectors, then the rest."""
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
class Product(TiledProduct):
    """In vector registers."""

    steps: Callable[[Sequence[Dim], Sequence[Dim]], Steps]
    """From a batch index and a tile's rows."""
    steps_taken: Dim | None = None
    """How many `steps` there are, if that is less than the panels' depth."""

    def _write_rows(self, index: Sequence[Dim], row_tile: Dim, panel: Dim, turn: tuple[Dim, int] | None) -> None:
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
        with code.when(~is_whole), code.loop(dims.ceildiv(self.rows - start, _LEFTOVER_ROWS)) as pair:
            start += pair * _LEFTOVER_ROWS
            rows = [code.opaque(dims.minimum(start + row, self.rows - 1), self.rows) for row in range(_LEFTOVER_ROWS)]
            self._write_tile(index, rows, start, dims.minimum(self.rows - start, _LEFTOVER_ROWS), panel, None)

    def _write_tile(
        self,
        index: Sequence[Dim],
        rows: Sequence[Dim],
        start: Dim,
        count: Dim,
        panel: Dim,
        turn: tuple[Dim, int] | None,
    ) -> None:
        code = self.code
        tile = self.tile
        base = (self.first_panel(index) + panel) * self.depth * tile.columns
        zero = code.literal(0, tile.factors.sum_dtype)
        totals = [[code.variable(zero, tile.lanes) for _ in range(tile.vectors)] for _ in rows]
        sums = [total for row_totals in totals for total in row_totals]
        depth = self.depth if self.steps_taken is None else self.steps_taken
        size = len(sums) * tile.lanes
        deep = DeepSums(sums, code.scratch(size, zero.dtype)) if is_deep(depth, zero.dtype) else None
        for position, readers in self.steps(index, rows):
            if turn:
                self._prefetch_next_panel(base, position, *turn)
            offset = base + position * tile.columns
            stored = [self.panels.load(offset + vector * tile.lanes, tile.lanes) for vector in range(tile.vectors)]
            right = [vector.astype(FLOAT32) for vector in stored] if self.panels.dtype == FLOAT16 else stored
            for read, row_totals in zip(readers, totals, strict=True):
                left = read()
                for total, vector in zip(row_totals, right, strict=True):
                    total.set(code.multiply_add(left, vector, total.get(), tile.factors))
            if deep:
                deep.step()
        if deep:
            deep.finish()
        results = code.scratch(size, zero.dtype)
        for place, total in enumerate(sums):
            results.store(place * tile.lanes, total.get())
        self._finish_rows(index, start, count, panel, results)

"""The register-tiled matrix product that GEMM and convolution share.

The right operand is packed into panels of [depth, columns of a tile]. A tile of the result stays in registers while
one element of each of its rows is broadcast against one row of a panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.kernels.cpu.machine import CACHE_BYTES, CACHE_LINE, CpuCode, Machine
from relay_onnx.kernels.fusion import estimate
from relay_onnx.kernels.terms import Memory, Term

_LATENCY = 9
"""How many independent multiply-adds keep the vector units busy."""

_DIVISIBLE = 1680
"""Stands in for an open dim, since every tile divides it."""

_LEFTOVER_ROWS = 2
"""The height of the tiles that finish an open number of rows."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    group: int = 1
    """How many steps along the depth one element holds: 1 for float32, and 2 or 4 for integers packed in an int32."""

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cost(self, rows: int, columns: int) -> float:
        """Issue slots for one step along the depth of a whole product, counting what the edges waste."""
        products, loads = self.rows * self.vectors, self.rows + self.vectors
        step = max(products, loads, _LATENCY) + 0.3 * loads
        return math.ceil(rows / self.rows) * math.ceil(columns / self.columns) * step


def choose_tile(machine: Machine, rows: Dim, columns: Dim, group: int = 1) -> Tile:
    """The cheapest tile that fits the registers."""
    height, width = (max(size, 1) if isinstance(size, int) else _DIVISIBLE for size in (rows, columns))
    spare = 1 if group == 2 or (group == 1 and not machine.has_fma) else 0  # holds a product until it is added
    # One row uses each vector of the panel once, so it needs no registers for them.
    shapes = [(r, v) for r in range(1, min(height, 14) + 1) for v in range(1, 9 if r == 1 else 5)]
    tiles = [Tile(r, v, machine.lanes, group) for r, v in shapes if (r + (r > 1)) * v + spare < machine.registers]
    return min(tiles, key=lambda tile: tile.cost(height, width))


def pack(b: Value, tile: Tile, depth_axes: int = 1) -> Value:
    """[..., *depth, columns] as [..., panels, *depth, columns of a tile], with zeros to fill the last panel."""
    panels = dims.ceildiv(b.shape[-1], tile.columns)
    spare = dims.maximum(panels * tile.columns - b.shape[-1], 0)
    b = ops.RESHAPE(ops.pad(b, [(0, spare)]), shape=(*b.shape[:-1], panels, tile.columns))
    return ops.moveaxis(b, -2, -2 - depth_axes)


Steps: TypeAlias = Iterator[tuple[Dim, Sequence[Callable[[], Term]]]]
"""Writes the loops over the depth, and yields within them the position and a way to read each row there."""


@dataclass(frozen=True)
class Product:
    """One kernel's matrix products, all of one size."""

    code: CpuCode
    tile: Tile
    rows: Dim
    columns: Dim
    depth: Dim
    row_bytes: Dim
    """How much of the left operand each further row brings into the cache."""
    panels: Memory
    first_panel: Callable[[Sequence[Dim]], Dim]
    """Which of the panels a batch index starts at."""
    steps: Callable[[Sequence[Dim], Sequence[Dim]], Steps]
    """From a batch index and a tile's rows."""
    finish: Callable[[Sequence[Dim], Dim, Dim, Term], None]
    """Takes the batch index, the row, the column and the result."""

    def write(self, batch: Sequence[Dim]) -> None:
        """A block of rows stays in the cache while the panels stream past it."""
        code, tile = self.code, self.tile
        tiles, panels = dims.ceildiv(self.rows, tile.rows), dims.ceildiv(self.columns, tile.columns)
        weights_stay = 4 * estimate(self.depth * self.columns) <= CACHE_BYTES // 2
        most = 1 if weights_stay else max(CACHE_BYTES // (tile.rows * max(estimate(self.row_bytes), 1)), 4)
        blocks = dims.ceildiv(tiles, most)
        per_block = dims.ceildiv(tiles, blocks) if isinstance(tiles, int) else most
        if weights_stay and estimate(dims.product(batch) * tiles) >= 16:
            work = self.depth * tile.rows * tile.vectors * panels
            with code.parallel((*batch, tiles), work) as (*index, row_tile), code.loop(panels) as panel:
                self._write_rows(index, row_tile, panel, None)
            return
        work = self.depth * tile.rows * tile.vectors * min(estimate(per_block), estimate(tiles))
        with code.parallel((*batch, blocks, panels), work) as (*index, block, panel):
            first = block * per_block
            with code.loop(dims.minimum(first + per_block, tiles), first, below=tiles) as row_tile:
                turns = estimate(per_block)
                self._write_rows(
                    index, row_tile, panel, None if weights_stay or turns < 3 else (row_tile - first, turns)
                )

    def write_serially(self, index: Sequence[Dim]) -> None:
        """One product of few rows, within a task of the caller's."""
        extents = dims.ceildiv(self.columns, self.tile.columns), dims.ceildiv(self.rows, self.tile.rows)
        with self.code.loops(extents) as (panel, row_tile):
            self._write_rows(index, row_tile, panel, None)

    def _write_rows(self, index: Sequence[Dim], row_tile: Dim, panel: Dim, turn: tuple[Dim, int] | None) -> None:
        code, height = self.code, self.tile.rows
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
        code, tile = self.code, self.tile
        base = (self.first_panel(index) + panel) * self.depth * tile.columns
        zero = code.literal(0, self.panels.dtype)
        totals = [[code.variable(zero, tile.lanes) for _ in range(tile.vectors)] for _ in rows]
        for position, readers in self.steps(index, rows):
            if turn:
                self._prefetch_next_panel(base, position, *turn)
            offset = base + position * tile.columns
            right = [self.panels.load(offset + vector * tile.lanes, tile.lanes) for vector in range(tile.vectors)]
            for read, row_totals in zip(readers, totals, strict=True):
                left = read()
                for total, vector in zip(row_totals, right, strict=True):
                    total.set(code.multiply_add(left, vector, total.get(), tile.group))
        results = code.local(len(rows) * tile.columns, self.panels.dtype)
        for place, total in enumerate(total for row_totals in totals for total in row_totals):
            results.store(place * tile.lanes, total.get())
        with code.loop(count) as row:
            for column in self._columns(panel):
                result = results[row * tile.columns + column - panel * tile.columns]
                self.finish(index, code.opaque(start + row, self.rows), column, result)

    def _prefetch_next_panel(self, base: Dim, position: Dim, turn: Dim, turns: int) -> None:
        """Each tile of a block fetches its share of the next panel, so that nothing waits for memory."""
        share = math.ceil(self.tile.columns / turns)
        start = base + self.depth * self.tile.columns + (turn * self.depth + position) * share
        for line in range(0, share, CACHE_LINE // 4):
            self.code.prefetch(self.panels, start + line)

    def _columns(self, panel: Dim) -> Iterator[Dim]:
        """The columns of a panel that exist: whole vectors, then the rest."""
        code, tile = self.code, self.tile
        whole, first = self.columns // tile.lanes, panel * tile.vectors
        if whole != 0:
            with code.loop(dims.minimum(tile.vectors, whole - first)) as vector, code.vector(tile.lanes) as lane:
                yield code.opaque(first + vector, whole) * tile.lanes + lane
        rest = self.columns - whole * tile.lanes
        if rest != 0:
            with code.when(code.index(panel).equals(code.index(self.columns // tile.columns))):
                yield from code.rest(whole * tile.lanes, rest, self.columns)

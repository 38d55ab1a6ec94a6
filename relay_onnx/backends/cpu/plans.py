"""How a matrix product is cut up: into tiles for the registers, blocks for the cache, and tasks for the threads."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from relay_onnx.backends.choices import Choices, Knobs
from relay_onnx.backends.cpu.isa import CACHE_BYTES, CACHE_LINE, WORTH_THREADS, InstructionSet
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.core import Dim, Value, dims
from relay_onnx.core.dtypes import FLOAT32, UINT16, Array
from relay_onnx.schedule.fusion import estimate

_LATENCY = 9
"""How many independent multiply-adds keep the vector units busy."""

_DIVISIBLE = 1680
"""Stands in for an open dim, since every tile divides it."""

FEW_ROWS = 3
STREAMS = 4
"""A product of few rows waits for memory, and a core fetches half again as fast from so many places as from one."""

_STREAMED_BYTES = 1 << 20
"""Smaller weights may stay in the cache, if nothing else displaces them."""

_WAITING_ROWS = 32

_LEAST_BLOCK = 10
"""With fewer tiles, fetching each panel again costs more than the rows' leaving the cache does."""

_LEAST_SHARED_ROWS = 96

_MOST_BANDED_BYTES = 2 << 20
"""Of weights, all of which each band reads again."""

_LARGEST_PANEL = 640 << 10

_WIDE_PANEL = 64

_LEAST_PANELS = 4
"""For threads to share, where there is one row."""

_L1_WAYS = 8
_L1_WAY_BYTES = 4096

_TILE_OPTIONS = 10
_BLOCK_COUNTS = (2, 1, 4, 6, 8, 16, 32)


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    factors: Factors = Factors.FLOAT32

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cost(self, rows: int, columns: int) -> float:
        """Issue slots for one step along the depth of a whole product, counting what the edges waste."""
        products = self.rows * self.vectors
        loads = self.rows + self.vectors
        step = max(products, loads, _LATENCY) + 0.3 * loads
        return math.ceil(rows / self.rows) * math.ceil(columns / self.columns) * step


AMX_TILE = Tile(32, 2, 16, Factors.BFLOAT16)
"""Four of the matrix unit's registers. No tile of vectors is so tall."""


@dataclass(frozen=True)
class Plan:
    tile: Tile
    order: str
    """What the outermost loop goes over, and so what the threads share out.

    With "rows", one tile of rows meets every panel. Otherwise a block of rows meets one panel: with "blocks" it then
    stays in the cache for the next panel, and with "panels" the panel stays for the next block. With "bands",
    one block of every matrix in the batch comes before the next. Where their rows are interleaved, each thread then
    reads what it wrote itself.
    """
    block: Dim
    """Tiles of rows in a block."""
    prefetch: bool
    threads: bool
    streams: int = 1
    """If more than 1, then few rows do without all the above, and each meets so many panels at once."""


def operations_of(rows: Dim, vectors: Dim, depth: Dim) -> Dim:
    """The work of a product. Few rows wait for their weights as long as one more would."""
    return dims.maximum(rows, FEW_ROWS + 1) * vectors * depth


def shared_out(blocks: Dim, rows: Dim) -> Dim:
    """Enough rows get an even number of blocks. Then threads split them as the kernels around do, and keep theirs."""
    return blocks + blocks % 2 * dims.less(_LEAST_SHARED_ROWS - 1, rows)


def best_tiles(isa: InstructionSet, rows: Dim, columns: Dim, factors: Factors = Factors.FLOAT32) -> list[Tile]:
    """Those that fit the registers, cheapest first."""
    height, width = (max(size, 1) if isinstance(size, int) else _DIVISIBLE for size in (rows, columns))
    # A spare register holds a product until it is added.
    is_int16 = factors in (Factors.INT16, Factors.INT16_BY_INT8)
    spare = 1 if is_int16 or (factors is Factors.FLOAT32 and not isa.has_fma) else 0
    # One row uses each vector of the panel once, so it needs no registers for them.
    shapes = [(r, v) for r in range(1, min(height, 14) + 1) for v in range(1, 9 if r == 1 else 5)]
    if isa.system == "wasm":  # V8 makes all of a step's loads before its first product
        shapes = [(r, v) for r, v in shapes if r * v + r + v < isa.registers]
    if factors is Factors.CROSSED:  # two steps at a time, and the sums of their factors
        shapes = [(r, v) for r, v in shapes if (r + 2) * v + 4 <= isa.registers]
    lanes = isa.lanes * 4 // factors.sum_dtype.itemsize
    tiles = [Tile(r, v, lanes, factors) for r, v in shapes if (r + (r > 1)) * v + spare < isa.registers]
    return sorted(tiles, key=lambda tile: tile.cost(height, width))[:_TILE_OPTIONS]


@dataclass(frozen=True)
class Storage:
    """How weights are stored. The CPU levels of one library agree on it, and so share them."""

    is_shared: bool = False
    has_float16: bool = False
    has_int8: bool = False
    is_balanced: bool = False
    """Some level has crossed products, and the others read the weights of those."""

    def panel_width(self, tile: Tile, weights: Value, is_for_one_row: bool = False) -> int:
        """A shared panel is one cache line wide, and a tile takes as many as it needs."""
        if not self.is_shared or weights.const is None or tile == AMX_TILE:
            return tile.columns
        if is_for_one_row and self.has_wide_panels(weights.const):
            return _WIDE_PANEL
        return CACHE_LINE // weights.dtype.itemsize

    def has_wide_panels(self, weights: Array) -> bool:
        """For one row, which reads cached weights at full speed only from one panel at a time."""
        is_cached = weights.dtype == FLOAT32 and weights.nbytes <= _STREAMED_BYTES
        return self.is_shared and is_cached and weights.shape[-1] % _WIDE_PANEL == 0


@dataclass(frozen=True)
class Planner:
    """Decides for one kernel."""

    isa: InstructionSet
    knobs: Knobs
    storage: Storage = Storage()

    def tile(
        self,
        rows: Dim,
        columns: Dim,
        factors: Factors = Factors.FLOAT32,
        knob: str = "tile",
        multiple: int = 1,
        widest: int | None = None,
        row_bytes: Dim = 1,
        tallest: float = math.inf,
    ) -> Tile:
        """The default is the cheapest one whose columns are a `multiple`, of at most `widest` vectors, if any is."""
        if factors is Factors.BFLOAT16 and self.isa.has_amx:
            return AMX_TILE
        tiles = {f"{tile.rows}x{tile.vectors}": tile for tile in best_tiles(self.isa, rows, columns, factors)}
        if self.storage.is_shared and self.isa.lanes == 8:  # or a tile would use only half of some cache lines
            multiple = max(multiple, 16)
            widest = widest if dims.le(rows, FEW_ROWS) else 2  # a wider tile is too low to reuse what it loads
        fitting = (name for name, tile in tiles.items() if tile.vectors <= (widest or tile.vectors))
        if row_bytes % _L1_WAY_BYTES == 0:  # or its rows would evict each other
            tallest = min(tallest, _L1_WAYS)
        usual = min(fitting, key=lambda name: (tiles[name].columns % multiple != 0, tiles[name].rows > tallest))
        return tiles[self.knobs.choose(knob, usual, tiles)]

    def threads(self, operations: Dim) -> bool:
        """For much work there is no choice, so that tuning on a busy machine cannot take the threads away."""
        work = estimate(operations)
        may_gain = work >= WORTH_THREADS or not isinstance(operations, int)
        return work >= 8 * WORTH_THREADS or self.knobs.switch("threads", may_gain)

    def product_by_weights(self, rows: Dim, weights: Array, factors: Factors) -> Plan:
        """One matrix by a constant one, which a single row may have to fetch from memory."""
        depth, columns = weights.shape
        is_large = 4 * weights.size > (_STREAMED_BYTES if rows == 1 else CACHE_BYTES)
        is_float32 = factors in (Factors.FLOAT32, Factors.CROSSED)
        is_streamed = is_large and is_float32 and (rows == 1 or not isinstance(rows, int))
        pairs = 2 * self.isa.lanes if weights.dtype == UINT16 else 1  # bfloat16s are widened two vectors at a time
        widest = self._widest_cached(depth)
        if rows == 1 and dims.le(WORTH_THREADS, operations_of(rows, columns // self.isa.lanes, depth)):
            widest = 2 if is_streamed else max(columns // (_LEAST_PANELS * self.isa.lanes), 4)
        if rows == 1 and self.storage.has_wide_panels(weights):
            widest = min(widest, _WIDE_PANEL // self.isa.lanes)
        depth *= factors.left_words
        if factors is Factors.CROSSED:
            tile = self.tile(rows, columns, factors, "crossed_tile", widest=2)
        else:
            tile = self.tile(rows, columns, factors, multiple=pairs, widest=widest, row_bytes=4 * depth)
        plan = self._plan(tile, 1, rows, columns, depth, 4 * depth)
        if not is_streamed:
            return plan
        half_the_panels = max(math.ceil(columns / tile.columns) // 2, 2)  # or one thread would take them all
        usual = min(STREAMS, self.isa.registers // 2 // tile.vectors, half_the_panels)
        return replace(plan, streams=self.knobs.choose("streams", usual, (n for n in (1, 2, 4) if n <= usual)))

    def product(
        self,
        batch: Dim,
        rows: Dim,
        columns: Dim,
        depth: Dim,
        row_bytes: Dim,
        factors: Factors,
        tallest: float = math.inf,
        is_interleaved: bool = False,
    ) -> Plan:
        """`row_bytes` is how much of the left operand each further row brings into the cache."""
        # While few rows wait for memory, a wide tile's loads of whole lines would compete with the prefetches.
        is_waiting = self.isa.lanes == 16 and dims.le(FEW_ROWS + 1, rows) and dims.le(rows, _WAITING_ROWS)
        is_narrow = is_waiting and estimate(4 * batch * depth * columns) > 4 * CACHE_BYTES
        widest = 2 if is_narrow else self._widest_cached(depth)
        tile = self.tile(rows, columns, factors, widest=widest, row_bytes=row_bytes, tallest=tallest)
        is_tall = dims.le(_LEAST_SHARED_ROWS, rows)
        is_banded = is_interleaved and is_tall and dims.le(4 * batch * depth * columns, _MOST_BANDED_BYTES)
        return self._plan(tile, batch, rows, columns, depth, row_bytes, is_banded)

    def _widest_cached(self, depth: Dim) -> int:
        """The most vectors with which a panel stays in the cache from one tile of rows to the next."""
        return max(_LARGEST_PANEL // (4 * self.isa.lanes * max(estimate(depth), 1)), 2)

    def _plan(
        self, tile: Tile, batch: Dim, rows: Dim, columns: Dim, depth: Dim, row_bytes: Dim, is_banded: bool = False
    ) -> Plan:
        knobs = self.knobs
        tiles = dims.ceildiv(rows, tile.rows)
        panels = dims.ceildiv(columns, tile.columns)
        threads = self.threads(batch * operations_of(rows, panels * tile.vectors, depth))
        weight_bytes = 4 * estimate(depth * columns)
        is_widened = tile.factors is Factors.INT16_BY_INT8  # once for a whole block
        is_fetched = estimate(batch) * weight_bytes > 4 * CACHE_BYTES and estimate(tiles) < 16
        stays_cached = weight_bytes <= CACHE_BYTES and not is_fetched
        usual = "rows" if stays_cached and estimate(batch * tiles) >= 16 and not is_widened else "blocks"
        order = knobs.choose("order", "bands" if is_banded else usual, ("blocks", "rows", "panels"))
        if order == "rows":
            return Plan(tile, order, 1, False, threads)
        row_bytes *= batch if order == "bands" else 1
        block = max(CACHE_BYTES // (tile.rows * max(estimate(row_bytes), 1)), _LEAST_BLOCK)
        if isinstance(tiles, int) and tiles:
            counts = (count for count in _BLOCK_COUNTS if count <= tiles)
            count = math.ceil(tiles / block)
            count = estimate(shared_out(count, rows)) if threads and (batch == 1 or order == "bands") else count
            block = math.ceil(tiles / knobs.choose("blocks", count, counts))
        is_large = is_fetched or weight_bytes > CACHE_BYTES // 2
        prefetch = order != "panels" and knobs.switch("prefetch", (is_large or order == "bands") and block >= 2)
        return Plan(tile, order, block, prefetch, threads)


@dataclass(frozen=True)
class CpuOptions:
    """What the lowering of each node is given."""

    isa: InstructionSet
    choices: Choices
    storage: Storage

    @contextlib.contextmanager
    def planning(self, operation: str, *operands: Value, **params: Any) -> Iterator[Planner]:
        with self.choices.of(operation, *operands, **params) as knobs:
            yield Planner(self.isa, knobs, self.storage)

"""Several queries, which are bound by arithmetic.

The rows of a block run across the lanes, so the keys are the operand that is broadcast, and need no packing. Each row
keeps its highest score so far, and scales down what it has summed when that rises.
"""

from relay_onnx.backends.cpu.cached.operands import LEAST_PEAK, Operands
from relay_onnx.backends.cpu.plans import Tile
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index
from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import FLOAT32

_SPAN = 192
"""How many keys go together."""

_ROWS = 48
"""In a block, for each 8 lanes. Every tile's side divides it."""

_MOST_BLOCK_BYTES = 384 << 10
"""On the stack."""

_ROWS_OF_WIDE_HEADS = 32
"""Where the usual block would take more."""


def _block_rows(operands: Operands) -> int:
    usual = _ROWS * max(operands.code.vector_lanes // 8, 1)
    row_bytes = (operands.depth + _SPAN) * FLOAT32.itemsize + operands.width * operands.sum_dtype.itemsize
    return usual if usual * row_bytes <= _MOST_BLOCK_BYTES else _ROWS_OF_WIDE_HEADS


def write(operands: Operands) -> None:
    code = operands.code
    size = _block_rows(operands)
    rows = operands.queries * operands.group
    blocks = dims.ceildiv(rows, size)
    with code.parallel((*operands.caches, blocks), size * operands.keys * operands.width) as (*cache, turn):
        # Later queries see more keys, so early and late blocks take turns, and the threads get equal shares.
        start = code.opaque(turn // 2 + turn % 2 * (blocks - turn), blocks) * size
        count = code.opaque(code.index(dims.minimum(rows - start, size)), size + 1)
        _Block(operands, tuple(cache), start, count, size).write()


class _Block:
    """Its rows are one query's heads after another's. Those that only fill up a tile repeat the last."""

    def __init__(self, operands: Operands, cache: Index, start: Dim, count: Dim, size: int) -> None:
        self.operands = operands
        self.code = code = operands.code
        self.cache = cache
        self.start = start
        self.count = count
        self.size = size
        isa = code.isa
        self.score_tile = Tile(6 if isa.has_fma else 4, 2, isa.lanes)
        """Keys by vectors of rows."""
        height = self.score_tile.rows if size % self.score_tile.rows == 0 else 4
        self.value_tile = Tile(height, 4 if isa.registers > 16 else 2, isa.lanes)
        self.value_tiles = dims.ceildiv(count, self.value_tile.rows)
        self.score_tiles = code.opaque(dims.ceildiv(self.value_tiles * self.value_tile.rows, self.score_tile.columns))
        self.queries = code.scratch(operands.depth * size, FLOAT32)
        self.scores = code.scratch(_SPAN * size, FLOAT32)
        self.sums = code.scratch(size * operands.width, operands.sum_dtype)
        self.totals = code.scratch(size, operands.sum_dtype)
        self.peaks = code.scratch(size, FLOAT32)
        self.decays = code.scratch(size, FLOAT32)

    def write(self) -> None:
        code = self.code
        operands = self.operands
        first, end = self._begin()
        with code.loop(dims.ceildiv(end - first, _SPAN)) as number:
            start = code.opaque(first + number * _SPAN, operands.keys)
            length = code.opaque(dims.minimum(end - start, _SPAN), _SPAN + 1)
            self._score(start, length)
            for row in code.vectors(self.score_tiles * self.score_tile.columns):
                self._weigh(row, start, length)
            operands.add_values(
                self.cache,
                (start, length),
                self.value_tile,
                self.value_tiles,
                lambda row, key: self.scores[key * self.size + row],
                self.decays,
                self.sums,
            )
        with code.loop(self.count) as row:
            sums = self.sums.shifted(row * operands.width)
            operands.finish(self._row(row), self.totals[row].astype(FLOAT32), lambda at: sums[at].astype(FLOAT32))

    def _row(self, number: Dim) -> Index:
        flat = self.start + dims.minimum(number, self.count - 1)
        return self.operands.row(self.cache, flat % self.operands.group, flat // self.operands.group)

    def _begin(self) -> tuple[Dim, Dim]:
        """Gives the range of the keys that some row sees."""
        code = self.code
        operands = self.operands
        first = code.variable(code.index(operands.keys))
        end = code.variable(code.index(0))
        with code.loop(self.score_tiles * self.score_tile.columns) as row:
            own_first, own_end = operands.visible(self._row(row))
            first.set(arithmetic.at_most(first.get(), own_first))
            end.set(arithmetic.at_least(end.get(), own_end))
            with code.loop(operands.depth) as feature:
                self.queries[feature * self.size + row] = operands.query(self._row(row), feature)
            for feature in code.vectors(operands.width):
                self.sums[row * operands.width + feature] = 0
            self.peaks[row] = LEAST_PEAK
            self.totals[row] = 0
        return code.opaque(first.get()), code.opaque(end.get())

    def _score(self, start: Dim, length: Dim) -> None:
        code = self.code
        tile = self.score_tile
        with code.loop(dims.ceildiv(length, tile.rows)) as number:
            places = [number * tile.rows + place for place in range(tile.rows)]
            keys = [code.opaque(start + dims.minimum(place, length - 1)) for place in places]
            with code.loop(tile.rows) as place:
                self.operands.prefetch_value(self.cache, start + places[0] + place)
                self.operands.prefetch_key(self.cache, start + places[0] + place + tile.rows)
            with code.loop(self.score_tiles) as across:
                rows = [across * tile.columns + vector * tile.lanes for vector in range(tile.vectors)]
                totals = [[code.variable(code.literal(0, FLOAT32), tile.lanes) for _ in rows] for _ in keys]
                with code.loop(self.operands.depth) as feature:
                    queries = [self.queries.load(feature * self.size + row, tile.lanes) for row in rows]
                    for key, key_totals in zip(keys, totals, strict=True):
                        element = self.operands.key(self.cache, key, feature)
                        for total, vector in zip(key_totals, queries, strict=True):
                            total.set(arithmetic.fma(vector, element, total.get()))
                for place, key_totals in zip(places, totals, strict=True):
                    for row, total in zip(rows, key_totals, strict=True):
                        self.scores.store(place * self.size + row, total.get())

    def _weigh(self, row: Dim, start: Dim, length: Dim) -> None:
        """For a vector of rows."""
        code = self.code
        earlier = self.peaks[row]
        highest = code.variable(earlier)
        with code.loop(length) as key:
            score = self.operands.score(self._row(row), start + key, self.scores[key * self.size + row])
            self.scores[key * self.size + row] = score
            highest.set(arithmetic.at_least(highest.get(), score))  # it skips a NaN, which reaches the total anyway
        peak = highest.get()
        total = code.variable(code.literal(0, FLOAT32), code.lanes)
        with code.loop(length) as key:
            weight = arithmetic.exp_of_negative(self.scores[key * self.size + row] - peak)
            self.scores[key * self.size + row] = weight
            total.set(total.get() + weight)
        self.peaks[row] = peak
        self.decays[row] = arithmetic.exp_of_negative(earlier - peak)
        self.totals[row] = self.operands.carried(self.totals[row], self.decays[row], total.get())

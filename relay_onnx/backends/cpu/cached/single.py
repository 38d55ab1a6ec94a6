"""One query for each head, which is bound by memory.

The threads share out parts of the keys, and each goes through all the heads of a few keys at a time, since a state
stores those together. A second pass puts the parts' sums together.
"""

import math
from collections.abc import Sequence

from relay_onnx.backends.cpu.cached.operands import LEAST_PEAK, Operands
from relay_onnx.backends.cpu.plans import best_tiles
from relay_onnx.backends.cpu.rows import store_and_find_peak
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, flatten
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Shape, dims
from relay_onnx.core.dtypes import FLOAT32

_SPAN = 64
"""How many keys go together."""

_MOST_PARTS = 32
_MOST_SUMS = 1 << 14
"""Of all the heads that go together, on the stack."""

_MOST_HEADS = 256
"""However narrow its values, each has its scores on the stack too."""


def workspace_shape(result: Shape, keys: Dim) -> Shape:
    """For each head and each part of the keys: the sums, the highest score, and the total of the weights."""
    parts = dims.minimum(2 * dims.ceildiv(keys, 4 * _SPAN), _MOST_PARTS)
    return (*result[:-2], parts, result[-1] + 2)


def suits(operands: Operands) -> bool:
    return operands.depth % 4 == 0 and _fits_stack(operands.group, operands.width)


def _fits_stack(heads: int, width: int) -> bool:
    return heads <= _MOST_HEADS and heads * width <= _MOST_SUMS


def write(operands: Operands) -> None:
    code = operands.code
    (*outer, heads) = operands.caches or (None,)
    if not (isinstance(heads, int) and _fits_stack(heads * operands.group, operands.width)):
        outer = list(operands.caches)
        heads = None
    parts = operands.workspace.shape[-2]
    work = (heads or 1) * operands.group * operands.width * _SPAN
    with code.parallel((*outer, parts), work) as (*index, part):
        _Part(operands, tuple(index), heads, part).write()
    with code.parallel((*operands.caches, operands.group), parts * operands.width // 4) as (*cache, head):
        _join_parts(operands, operands.row(tuple(cache), head, 0))


def _record(operands: Operands, row: Index, part: Dim) -> Memory:
    workspace = operands.workspace
    return operands.reader.dense(workspace).shifted(flatten((*row[:-1], part, 0), workspace.shape))


def _join_parts(operands: Operands, row: Index) -> None:
    code = operands.code
    width = operands.width
    parts = operands.workspace.shape[-2]
    peak = code.variable(code.literal(LEAST_PEAK, FLOAT32))
    with code.loop(parts) as part:
        peak.set(arithmetic.at_least(peak.get(), _record(operands, row, part)[width]))
    total = code.variable(code.literal(0, FLOAT32))
    sums = code.scratch(width, FLOAT32)
    for feature in code.vectors(width):
        sums[feature] = 0
    with code.loop(parts) as part:
        record = _record(operands, row, part)
        decay = arithmetic.exp_of_negative(record[width] - peak.get())
        total.set(arithmetic.fma(record[width + 1], decay, total.get()))
        for feature in code.vectors(width):
            sums[feature] = arithmetic.fma(record[feature], decay, sums[feature])
    operands.finish(row, total.get(), sums.__getitem__)


def _sums_of_lanes(vectors: Sequence[Term]) -> Term:
    """As many vectors as they have lanes, each added up into one lane. The first steps stay within 128 bits."""
    lanes = len(vectors)
    while len(vectors) > 1:
        if len(vectors) > lanes // 4:
            evens = [side + quad + at for quad in range(0, lanes, 4) for side in (0, lanes) for at in (0, 2)]
            odds = [place + 1 for place in evens]
        else:
            evens = [quad + at for quad in range(0, 2 * lanes, 8) for at in range(4)]
            odds = [place + 4 for place in evens]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffled(evens, b) + a.shuffled(odds, b) for a, b in pairs]
    return vectors[0]


class _Part:
    """Each row is one head. It keeps its highest score so far, and scales down what it has summed when that rises."""

    def __init__(self, operands: Operands, index: Index, caches: int | None, number: Dim) -> None:
        self.operands = operands
        self.code = code = operands.code
        self.index = index
        self.has_axis = caches is not None
        self.caches = caches or 1
        self.number = number
        tiles = best_tiles(code.isa, operands.group, operands.width)
        self.tile = next(
            tile for tile in [*tiles, *best_tiles(code.isa, 1, operands.width)] if operands.group % tile.rows == 0
        )
        self.rows = rows = self.caches * operands.group
        self.scores = code.scratch(rows * _SPAN, FLOAT32)
        self.sums = code.scratch(rows * operands.width, operands.sum_dtype)
        self.totals = code.scratch(rows, operands.sum_dtype)
        self.peaks = code.scratch(rows, FLOAT32)
        self.decays = code.scratch(rows, FLOAT32)

    def write(self) -> None:
        code = self.code
        operands = self.operands
        width = operands.width
        first, end = self._begin()
        with code.loop(dims.ceildiv(end - first, _SPAN)) as number:
            start = code.opaque(first + number * _SPAN, operands.keys)
            length = code.opaque(dims.minimum(end - start, _SPAN), _SPAN + 1)
            self._score(start, length)
            with code.loop(self.rows) as row:
                self._weigh(row, start, length)
            with code.loop(self.caches) as cache:
                with code.loop(length) as key:
                    operands.prefetch_key(self._cache(cache), start + _SPAN + key)
                top = cache * operands.group
                operands.add_values(
                    self._cache(cache),
                    (start, length),
                    self.tile,
                    operands.group // self.tile.rows,
                    lambda row, key: self.scores[(top + row) * _SPAN + key],
                    self.decays.shifted(top),
                    self.sums.shifted(top * width),
                )
        with code.loop(self.rows) as row:
            record = _record(operands, self._row(row), self.number)
            for feature in code.vectors(width):
                record[feature] = self.sums[row * width + feature].astype(FLOAT32)
            record[width] = self.peaks[row]
            record[width + 1] = self.totals[row].astype(FLOAT32)

    def _cache(self, number: Dim) -> Index:
        return (*self.index, *[number] * self.has_axis)

    def _row(self, number: Dim) -> Index:
        group = self.operands.group
        return self.operands.row(self._cache(number // group), number % group, 0)

    def _begin(self) -> tuple[Dim, Dim]:
        """Gives this part's share of the keys that some head sees."""
        code = self.code
        operands = self.operands
        first = code.variable(code.index(operands.keys))
        end = code.variable(code.index(0))
        with code.loop(self.rows) as row:
            own_first, own_end = operands.visible(self._row(row))
            first.set(arithmetic.at_most(first.get(), own_first))
            end.set(arithmetic.at_least(end.get(), own_end))
            for feature in code.vectors(operands.width):
                self.sums[row * operands.width + feature] = 0
            self.peaks[row] = LEAST_PEAK
            self.totals[row] = 0
        parts = code.index(operands.workspace.shape[-2])
        start, stop = (
            first.get() + (end.get() - first.get()) * code.index(number) / parts
            for number in (self.number, self.number + 1)
        )
        return code.opaque(start), code.opaque(stop)

    def _score(self, start: Dim, length: Dim) -> None:
        code = self.code
        operands = self.operands
        lanes = math.gcd(operands.depth, code.vector_lanes)
        products = code.scratch(self.rows * lanes * lanes, FLOAT32)
        with code.loop(dims.ceildiv(length, lanes)) as number:
            with code.loop(lanes) as place, code.loop(self.caches) as cache:
                key = code.opaque(start + dims.minimum(number * lanes + place, length - 1))
                operands.prefetch_value(self._cache(cache), key)
                with code.loop(operands.group) as head:
                    total = code.variable(code.literal(0, FLOAT32), lanes)
                    for feature in code.vectors(operands.depth, lanes=lanes):
                        query = operands.query(operands.row(self._cache(cache), head, 0), feature)
                        total.set(arithmetic.fma(query, operands.key(self._cache(cache), key, feature), total.get()))
                    products.store(((cache * operands.group + head) * lanes + place) * lanes, total.get())
            with code.loop(self.rows) as row:
                vectors = [products.load((row * lanes + place) * lanes, lanes) for place in range(lanes)]
                self.scores.store(row * _SPAN + number * lanes, _sums_of_lanes(vectors))

    def _weigh(self, row: Dim, start: Dim, length: Dim) -> None:
        code = self.code
        line = self.scores.shifted(row * _SPAN)
        earlier = self.peaks[row]
        highest = store_and_find_peak(
            code, line, length, lambda key: self.operands.score(self._row(row), start + key, line[key])
        )
        peak = arithmetic.at_least(highest, earlier)
        for key in code.vectors(-length % code.vector_lanes, lanes=1):
            line[length + key] = -math.inf
        total = code.variable(code.literal(0, FLOAT32), code.vector_lanes)
        for key in code.vectors(dims.ceildiv(length, code.vector_lanes) * code.vector_lanes):
            weight = line[key] = arithmetic.exp_of_negative(line[key] - peak)
            total.set(total.get() + weight)
        self.peaks[row] = peak
        self.decays[row] = arithmetic.exp_of_negative(earlier - peak)
        added = arithmetic.across_lanes(Term.__add__, total.get())
        self.totals[row] = self.operands.carried(self.totals[row], self.decays[row], added)

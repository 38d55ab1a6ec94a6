"""Attention that reads its keys and values where they lie, as a language model's cache must be read.

The queries of a block run across the lanes, so that the keys are the operand that is broadcast and need no packing. The
heads of a group share a block, and so each key that is fetched. Keys that a whole block cannot see are left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode, InstructionSet
from relay_onnx.backends.cpu.plans import CpuOptions, Tile, best_tiles
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader, broadcast_index
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import is_deep
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

import os
_SPAN = int(os.environ.get("SPAN", 192))
"""About how many keys go together."""
_SPAN1 = int(os.environ.get("SPAN1", 64))

_SCORE_TILES = int(os.environ.get("ST", 3))
"""Side by side in a block of many queries."""


@dataclass(frozen=True)
class _Blocking:
    rows: int
    """Of a block. A row is one head's query."""
    score_tile: Tile
    """Keys by vectors of rows."""
    value_tile: Tile
    """Rows by vectors of features."""
    span: int

    @staticmethod
    def for_one_query(isa: InstructionSet, group: int, width: int) -> "_Blocking":
        rows = min(group, isa.lanes)
        return _Blocking(rows, Tile(8, 1, isa.lanes), best_tiles(isa, rows, width)[0], _SPAN1)

    @staticmethod
    def for_many_queries(isa: InstructionSet) -> "_Blocking":
        tile = Tile(6, 2, isa.lanes) if isa.has_fma else Tile(4, 2, isa.lanes)
        values = Tile(6, 4, isa.lanes) if isa.registers > 16 else tile
        return _Blocking(_SCORE_TILES * tile.columns, tile, values, _SPAN)


def suits(node: Node) -> bool:
    """Where the keys are the queries' own, packing them once is as good."""
    (q, k, v, *_) = node.inputs
    return k.shape[-1] != q.shape[-2] or _group_size(node.output, k, v) > 1 or bool(os.environ.get("ALL"))


def _group_size(result: Value, k: Value, v: Value) -> int:
    """How many heads, on the last axis of the batch, share their keys and values."""
    heads = result.shape[-3] if result.rank > 2 else 1
    return heads if isinstance(heads, int) and all(x.shape[-3:-2] in ((), (1,)) for x in (k, v)) else 1


def lower(_options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    q, k, v, *others = inputs
    visible = ops.visible_keys(node.params["steps"], others, k.shape[-1])
    return CACHED_ATTENTION(q, k, v, *visible, *others, shape=node.output.shape, **node.params)


class _QueryBlock:
    """The work on one block of rows. Each keeps its highest score so far, and scales down its sums when that rises."""

    def __init__(self, reader: Reader, node: Node, plan: _Blocking, outer: Index, start: Dim, count: Dim) -> None:
        assert isinstance(reader.code, CpuCode)
        self.reader = reader
        self.code = code = reader.code
        self.node = node
        self.plan = plan
        self.outer = outer
        self.start = start
        self.count = count
        self.q, self.k, self.v, self.firsts, self.ends, *self.others = node.inputs
        self.group = _group_size(node.output, self.k, self.v)
        depth = self.q.shape[-1]
        width = self.v.shape[-1]
        assert isinstance(depth, int) and isinstance(width, int)
        self.depth = depth
        self.width = width
        self.row_tiles = dims.ceildiv(count, plan.value_tile.rows)
        self.score_tiles = dims.ceildiv(self.row_tiles * plan.value_tile.rows, plan.score_tile.columns)
        self.stride = dims.bounds(self.score_tiles)[1] * plan.score_tile.columns
        """Rows, with those that fill up the tiles. Those repeat the last one."""
        self.sum_dtype = FLOAT64 if is_deep(self.k.shape[-1], FLOAT32) else FLOAT32
        self.queries = code.scratch(depth * self.stride, FLOAT32)
        self.scores = code.scratch((plan.span + plan.score_tile.rows) * self.stride, FLOAT32)
        self.sums = code.scratch(self.stride * width, self.sum_dtype)
        self.totals = code.scratch(self.stride, self.sum_dtype)
        self.peaks = code.scratch(self.stride, FLOAT32)
        self.decays = code.scratch(self.stride, FLOAT32)

    def write(self) -> None:
        code = self.code
        span = self.plan.span
        keys = self.k.shape[-1]
        first, end = self._begin()
        with code.loop(dims.ceildiv(end - first, span)) as number:
            start = code.opaque(first + number * span, keys)
            length = code.opaque(dims.minimum(end - start, span), span + 1)
            self._score(start, length)
            for row in code.vectors(self.score_tiles * self.plan.score_tile.columns):
                self._weigh(row, start, length)
            self._sum(start, length)
        with code.loop(self.count) as row:
            self._finish(row)

    def _place(self, row: Dim) -> Index:
        """A row's index in the result, but for the feature."""
        flat = self.start + dims.minimum(row, self.count - 1)
        query = 0 if self.start == 0 and dims.le(self.count, self.group) else flat // self.group
        return (*self.outer, *[flat - query * self.group] * (self.group > 1), query)

    def _at(self, x: Value, row: Dim, last: Dim) -> Term:
        return self.reader.at(x, broadcast_index((*self._place(row), last), x.shape))

    def _of_group(self, x: Value, *within: Dim) -> Index:
        return (*broadcast_index((*self.outer, *[0] * (self.group > 1)), x.shape[:-2]), *within)

    def _begin(self) -> tuple[Dim, Dim]:
        """Gives the range of the keys that some row sees."""
        code = self.code
        keys = code.index(self.k.shape[-1])
        first = code.variable(keys)
        end = code.variable(code.index(0))
        with code.loop(self.score_tiles * self.plan.score_tile.columns) as row:
            first.set(arithmetic.at_most(first.get(), self._at(self.firsts, row, 0).astype(keys.dtype)))
            end.set(arithmetic.at_least(end.get(), self._at(self.ends, row, 0).astype(keys.dtype)))
            with code.loop(self.depth) as feature:
                self.queries[feature * self.stride + row] = self._at(self.q, row, feature)
            for feature in code.vectors(self.width):
                self.sums[row * self.width + feature] = 0
            self.peaks[row] = float(np.finfo(FLOAT32).min)  # -inf would make NaN of a span that is masked entirely
            self.totals[row] = keys.equals(0).astype(self.sum_dtype)  # no keys give 0, not 0 / 0
        return code.opaque(first.get()), code.opaque(end.get())

    def _score(self, start: Dim, length: Dim) -> None:
        code = self.code
        tile = self.plan.score_tile
        with code.loop(dims.ceildiv(length, tile.rows)) as number:
            places = [number * tile.rows + place for place in range(tile.rows)]
            keys = [code.opaque(start + dims.minimum(place, length - 1)) for place in places]
            with code.loop(tile.rows) as place:
                self._prefetch(start + number * tile.rows + place)
            with code.loop(self.score_tiles) as across:
                rows = [across * tile.columns + vector * tile.lanes for vector in range(tile.vectors)]
                totals = [[code.variable(code.literal(0, FLOAT32), tile.lanes) for _ in rows] for _ in keys]
                with code.loop(self.depth) as feature:
                    queries = [self.queries.load(feature * self.stride + row, tile.lanes) for row in rows]
                    for key, key_totals in zip(keys, totals, strict=True):
                        element = self.reader.at(self.k, self._of_group(self.k, feature, key))
                        for total, vector in zip(key_totals, queries, strict=True):
                            total.set(arithmetic.fma(vector, element, total.get()))
                for place, key_totals in zip(places, totals, strict=True):
                    for row, total in zip(rows, key_totals, strict=True):
                        self.scores.store(place * self.stride + row, total.get())

    def _prefetch(self, key: Dim) -> None:
        """Its value, and a later key."""
        step = CACHE_LINE // FLOAT32.itemsize
        wanted = [(self.v, (key, feature)) for feature in range(0, self.width, step)]
        wanted += [(self.k, (feature, key + int(os.environ.get("KA", 2)) * self.plan.score_tile.rows)) for feature in range(0, self.depth, step)]
        for x, within in wanted:
            if memory := self.reader.locate(x, self._of_group(x, *within)):
                self.code.prefetch(memory, 0)

    def _weigh(self, row: Dim, start: Dim, length: Dim) -> None:
        """For a vector of rows."""
        code = self.code
        earlier = self.peaks[row]
        highest = code.variable(earlier)
        with code.loop(length) as key:
            others = [self._at(x, row, start + key) for x in self.others]
            score = ops.apply_steps(self.node.params["steps"], arithmetic.apply, self.scores[key * self.stride + row], others)
            self.scores[key * self.stride + row] = score
            highest.set(arithmetic.at_least(highest.get(), score))  # it skips a NaN, which reaches the total anyway
        peak = highest.get()
        total = code.variable(code.literal(0, FLOAT32), code.lanes)
        with code.loop(length) as key:
            weight = arithmetic.exp_of_negative(self.scores[key * self.stride + row] - peak)
            self.scores[key * self.stride + row] = weight
            total.set(total.get() + weight)
        self.peaks[row] = peak
        self.decays[row] = arithmetic.exp_of_negative(earlier - peak)
        self.totals[row] = self._carried(self.totals[row], self.decays[row], total.get())

    def _sum(self, start: Dim, length: Dim) -> None:
        code = self.code
        tile = self.plan.value_tile
        whole, rest = divmod(self.width, tile.columns)
        if whole:
            with code.loop(whole) as panel:
                self._sum_features(start, length, panel * tile.columns, tile.columns)
        if rest:
            self._sum_features(start, length, whole * tile.columns, rest)

    def _sum_features(self, start: Dim, length: Dim, first: Dim, count: int) -> None:
        code = self.code
        tile = self.plan.value_tile
        vectors = [(first + offset, min(tile.lanes, count - offset)) for offset in range(0, count, tile.lanes)]
        with code.loop(self.row_tiles) as number:
            rows = [number * tile.rows + place for place in range(tile.rows)]
            totals = [[code.variable(code.literal(0, FLOAT32), lanes) for _, lanes in vectors] for _ in rows]
            with code.loop(length) as key:
                values = [self._value(start + key, feature, lanes) for feature, lanes in vectors]
                for row, row_totals in zip(rows, totals, strict=True):
                    weight = self.scores[key * self.stride + row]
                    for total, vector in zip(row_totals, values, strict=True):
                        total.set(arithmetic.fma(vector, weight, total.get()))
            for row, row_totals in zip(rows, totals, strict=True):
                for (feature, lanes), total in zip(vectors, row_totals, strict=True):
                    place = row * self.width + feature
                    self.sums.store(place, self._carried(self.sums.load(place, lanes), self.decays[row], total.get()))

    def _value(self, key: Dim, feature: Dim, lanes: int) -> Term:
        with self.code.vector(lanes) as lane:
            return self.reader.at(self.v, self._of_group(self.v, key, feature + lane)).widened(lanes)

    def _carried(self, earlier: Term, decay: Term, added: Term) -> Term:
        return arithmetic.fma(earlier, decay.astype(self.sum_dtype), added.astype(self.sum_dtype))

    def _finish(self, row: Dim) -> None:
        code = self.code
        total = self.totals[row].astype(FLOAT32)
        clears_nan = self.node.params["clears_nan"]
        scale = 1 / (total.equals(0).select(1, total) if clears_nan else total)
        place = tuple(map(code.opaque, self._place(row), self.node.output.shape))
        for feature in code.vectors(self.width):
            result = self.sums[row * self.width + feature].astype(FLOAT32) * scale
            self.reader.finish((*place, feature), arithmetic.isnan(total).select(0, result) if clears_nan else result)


def _write_blocks(reader: Reader, node: Node, plan: _Blocking, queries: Dim) -> None:
    code = reader.code
    (_, k, v, *_) = node.inputs
    group = _group_size(node.output, k, v)
    outer = node.output.shape[: -3 if group > 1 else -2]
    rows = queries * group
    blocks = dims.ceildiv(rows, plan.rows)
    with code.parallel((*outer, blocks), plan.rows * k.shape[-1] * v.shape[-1]) as (*index, turn):
        # Later queries see more keys, so early and late blocks take turns, and the threads get equal shares.
        is_late = turn % 2
        number = code.opaque(turn // 2 + is_late * (blocks - turn), blocks)
        start = number * plan.rows
        count = plan.rows if rows % plan.rows == 0 else code.opaque(dims.minimum(rows - start, plan.rows), plan.rows + 1)
        _QueryBlock(reader, node, plan, tuple(index), start, count).write()


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (_, k, v, *_) = node.inputs
    (queries, width) = node.output.shape[-2:]
    assert isinstance(width, int)
    is_one = dims.equal(queries, 1)
    if is_one != 0:
        with code.when(code.index(is_one).equals(1)):
            _write_blocks(reader, node, _Blocking.for_one_query(code.isa, _group_size(node.output, k, v), width), 1)
    if is_one != 1:
        with code.when(code.index(is_one).equals(0)):
            _write_blocks(reader, node, _Blocking.for_many_queries(code.isa), queries)


CACHED_ATTENTION = KernelPrimitive(
    "cached_attention",
    lambda *_, shape, **_params: TensorType(shape, FLOAT32),
    template=Template(_write, (Need.STRIDED,), has_epilogue=True),
)
"""(Q, K, V, the two results of `visible_keys`, *others), with the parameters of `ops.attention`."""

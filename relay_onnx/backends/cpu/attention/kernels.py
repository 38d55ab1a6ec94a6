"""softmax(f(Q K)) V in one kernel, whose scores stay in the cache and are never stored.

A block of queries meets one span of keys after another. Each query keeps its highest score so far, and when that rises,
scales down what it has summed.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from relay_onnx.backends.cpu import amx
from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import AMX_TILE, Tile
from relay_onnx.backends.cpu.rows import store_and_find_peak
from relay_onnx.backends.cpu.tiles import Matrix, Product, Steps, depth_loop
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader, broadcast_index, flatten
from relay_onnx.codegen.terms import Memory, Term, Variable
from relay_onnx.codegen.totals import is_deep
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_LOG2_E = math.log2(math.e)

_TWO_ONES = 0x3F803F80
"""A word of bfloat16s."""

_LARGEST_TOTAL = 2.0**30
"""A query's weights may add up to this, or to its inverse, and the values still have nearly all their range."""

_LARGEST_PEAK = 1024.0
"""In magnitude. A larger one must be subtracted from a score before either is scaled, or their difference is lost."""


@dataclass(frozen=True)
class Blocking:
    block: int
    """How many queries go together."""
    span: int
    """How many keys go together: whole panels of K."""
    score_tile: Tile
    value_tile: Tile

    @property
    def step(self) -> int:
        """How many elements of their depth the products take at a time."""
        return self.score_tile.factors.per_word * (amx.EDGE if self.score_tile == AMX_TILE else 1)


class _Panels(NamedTuple):
    memory: Memory
    depth: Dim
    columns: Dim


class _QueryBlock:
    """The work on one block of queries."""

    def __init__(self, reader: Reader, node: Node, batch: Sequence[Dim], number: Dim) -> None:
        assert isinstance(reader.code, CpuCode)
        self.reader = reader
        self.code = reader.code
        self.node = node
        self.batch = batch
        self.plan: Blocking = node.params["plan"]
        self.q, self.k, self.v, *self.others = node.inputs
        code = self.code
        block = self.plan.block
        (queries, width) = node.output.shape[-2:]
        depth = self.q.shape[-1]
        assert isinstance(depth, int) and isinstance(width, int)
        self.depth = depth
        self.width = width
        self.keys: Dim = node.params["keys"]
        self.per_word = self.plan.score_tile.factors.per_word
        if isinstance(queries, int):  # the last block moves up to fit
            self.start = code.opaque(dims.minimum(number * block, queries - block), queries - block + 1)
            self.rows: Dim = block
        else:
            self.start = number * block
            self.rows = code.opaque(dims.minimum(queries - self.start, block), block + 1)
        self.sum_dtype = FLOAT64 if is_deep(self.keys, FLOAT32) else FLOAT32  # of what is carried between spans
        self.queries = self._matrix(depth + -depth % self.plan.step, self.q.dtype)
        self.wide_lanes = 2 * code.vector_lanes
        """Two vectors of exponentials side by side hide each other's latency."""
        self.granule = max(self.plan.step, self.wide_lanes)
        """A span's scores are filled up to a multiple of this."""
        self.scores = self._matrix(self.plan.span + self.granule)
        self.weights = self.scores
        self.sums = self._matrix(width, self.sum_dtype)
        self.peaks = code.scratch(block, FLOAT32)
        self.decays = code.scratch(block, FLOAT32)
        self.span_peaks = code.scratch(block, FLOAT32)
        """What the current span needs at least: its highest score, or another peak that is known to serve."""
        self.totals = self._matrix(code.vector_lanes, self.sum_dtype)
        """Of the weights in each lane."""

    def write(self) -> None:
        code = self.code
        span = self.plan.span
        with code.loop(self.rows) as row:
            self._begin(row)
        with code.loop(dims.ceildiv(self.keys, span)) as number:
            is_even = self.keys % span == 0
            length = span if is_even else code.opaque(dims.minimum(self.keys - number * span, span), span + 1)
            self._score(number, length)
            self._weigh(number * span, length)
            self._sum(number * span, length)
        with code.loop(self.rows) as row:
            self._finish(row)

    def _begin(self, row: Dim) -> None:
        code = self.code
        matrix = broadcast_index(self.batch, self.q.shape[:-2])
        for column in code.vectors(self.depth):
            self.queries.row(row)[column] = self.reader.at(self.q, (*matrix, self.start + row, column))
        for column in code.vectors(self.queries.columns - self.depth):
            self.queries.row(row)[self.depth + column] = 0
        for column in code.vectors(self.width):
            self.sums.row(row)[column] = 0
        self.peaks[row] = float(np.finfo(FLOAT32).min)  # -inf would make NaN of a span that is masked entirely
        has_no_keys = code.index(self.keys).equals(0)  # they give 0, not 0 / 0
        for lane in code.vectors(code.vector_lanes):
            self.totals.row(row)[lane] = has_no_keys.astype(self.sum_dtype)

    def _score(self, number: Dim, length: Dim) -> None:
        span = self.plan.span
        tile = self.plan.score_tile
        words = self.k.shape[-2]
        panels = self._panels(self.k).shifted(number * span * words)
        columns = dims.ceildiv(length, tile.columns) * tile.columns
        self._multiply(tile, self.queries, words, _Panels(panels, words, columns), self.scores)

    def _weigh(self, first_key: Dim, length: Dim) -> None:
        for row in self._rows_to_weigh():
            score = partial(self._stepped, row, first_key)
            self.span_peaks[row] = store_and_find_peak(self.code, self.scores.row(row), length, score)
            self._fill_up(self.scores.row(row), length)
        self._raise_peaks()
        for row in self._rows_to_weigh():
            self._weigh_by_peak(row, length)

    def _rows_to_weigh(self) -> Iterator[Dim]:
        with self.code.loop(self.rows) as row:
            yield row

    def _stepped(self, row: Dim, first_key: Dim, column: Dim) -> Term:
        """A score after the scales and masks."""
        index = (*self.batch, self.start + row, first_key + column)
        others = [self.reader.at(x, broadcast_index(index, x.shape)) for x in self.others]
        return ops.apply_steps(self.node.params["steps"], arithmetic.apply, self.scores.row(row)[column], others)

    def _fill_up(self, scores: Memory, length: Dim) -> None:
        if length % self.granule != 0:
            for column in self.code.vectors(self.granule):
                scores[length + column] = -math.inf

    def _raise_peaks(self) -> None:
        is_only_span = dims.le(self.keys, self.plan.span)
        for row in self.code.vectors(self.rows):
            old = self.peaks[row]
            peak = arithmetic.at_least(self.span_peaks[row], old)
            self.peaks[row] = peak
            self.decays[row] = 1 if is_only_span else arithmetic.exp_of_negative(old - peak)

    def _weigh_by_peak(self, row: Dim, length: Dim) -> None:
        code = self.code
        peak = self.peaks[row]
        total = self._new_total()
        for column in code.vectors(dims.ceildiv(length, self.granule) * self.granule, lanes=self.wide_lanes):
            self._keep(row, column, self._exp(self.scores.row(row)[column] - peak), total)
        self.totals.row(row).store(0, self._totals_with(total, row, self.decays[row]))

    def _exp(self, x: Term) -> Term:
        return arithmetic.exp_of_negative(x)

    def _new_total(self) -> Variable:
        """With a lane for each word of a wide vector of weights."""
        return self.code.variable(self.code.literal(0, FLOAT32), self.wide_lanes // self.per_word)

    def _keep(self, row: Dim, column: Dim, weight: Term, total: Variable) -> None:
        self.weights.row(row)[column] = weight
        total.set(total.get() + weight)

    def _totals_with(self, total: Variable, row: Dim, decay: Term) -> Term:
        lanes = self.code.vector_lanes
        added = reduce(Term.__add__, (total.get().part(start, lanes) for start in range(0, total.lanes, lanes)))
        return self._carried(self.totals.row(row).load(0, lanes), decay, added)

    def _sum(self, first_key: Dim, length: Dim) -> None:
        code = self.code
        tile = self.plan.value_tile
        width = self.width
        terms = self._matrix(width + -width % tile.columns)
        panels = self._panels(self.v).shifted(first_key * tile.columns // self.per_word)
        words = dims.ceildiv(length, self.plan.step) * self.plan.step // self.per_word
        self._multiply(tile, self.weights, words, _Panels(panels, self.v.shape[-2], width), terms)
        with code.loop(self.rows) as row:
            sums = self.sums.row(row)
            for column in code.vectors(width):
                sums[column] = self._carried(sums[column], self.decays[row], terms.row(row)[column])

    def _carried(self, earlier: Term, decay: Term, added: Term) -> Term:
        return arithmetic.fma(earlier, decay.astype(self.sum_dtype), added.astype(self.sum_dtype))

    def _finish(self, row: Dim) -> None:
        lane_totals = self.totals.row(row).load(0, self.code.vector_lanes)
        total = arithmetic.across_lanes(Term.__add__, lane_totals).astype(FLOAT32)
        clears_nan = self.node.params["clears_nan"]
        scale = 1 / (total.equals(0).select(1, total) if clears_nan else total)
        for column in self.code.vectors(self.width):
            result = self.sums.row(row)[column].astype(FLOAT32) * scale
            result = arithmetic.isnan(total).select(0, result) if clears_nan else result
            self.reader.finish((*self.batch, self.start + row, column), result)

    def _panels(self, packed: Value) -> Memory:
        matrix = broadcast_index(self.batch, packed.shape[:-3])
        return self.reader.dense(packed).shifted(flatten((*matrix, 0, 0, 0), packed.shape))

    def _matrix(self, columns: int, dtype: DType = FLOAT32) -> Matrix:
        """With one row for each query of the block."""
        return Matrix(self.code.scratch(self.plan.block * columns, dtype), columns)

    def _multiply(self, tile: Tile, left: Matrix, depth: Dim, right: _Panels, result: Matrix) -> None:
        """The depth is in words."""

        def word(row: Dim, position: Dim) -> Term:
            elements = left.row(row).load(position * self.per_word, self.per_word)
            return elements if self.per_word == 1 else elements.view(INT32)

        def steps(_: Sequence[Dim], rows: Sequence[Dim]) -> Steps:
            with depth_loop(self.code, tile, depth) as position:
                yield position, [partial(word, row, position) for row in rows]

        def taps(_: Sequence[Dim]) -> amx.Taps:
            yield 0, self.code.memory(left.memory.address(), INT32)

        common = (self.code, tile, self.rows, right.columns, right.depth, right.memory, lambda _: 0, result)
        if tile == AMX_TILE:
            amx.AmxProduct(*common, taps, left.columns // self.per_word, depth).write_serially(())
        else:
            Product(*common, steps, depth).write_serially(())


class _RoundedQueryBlock(_QueryBlock):
    """Products of bfloat16s are so fast that the search for the highest score matters, so most queries go without it.

    Any peak serves that keeps the weights in range. A query tries the one that it has, or 0, and then checks its total.
    """

    def __init__(self, reader: Reader, node: Node, batch: Sequence[Dim], number: Dim) -> None:
        super().__init__(reader, node, batch, number)
        self.weights = self._matrix(self.scores.columns, self.q.dtype)
        self.is_weighed = self.code.local(self.plan.block, BOOL)
        self.last_scores = self._matrix(2 * self.granule)
        """Those of a span that do not fill a granule."""

    def _weigh(self, first_key: Dim, length: Dim) -> None:
        code = self.code
        whole = length // self.granule * self.granule
        if length != whole:
            with code.when(code.within([whole], [length])), code.loop(self.rows) as row:
                for column in code.vectors(length - whole):
                    self.last_scores.row(row)[column] = self._stepped(row, first_key, whole + column)
                self._fill_up(self.last_scores.row(row), length - whole)
        self._guess_peaks()
        with code.loop(self.rows) as row:
            self._try_to_weigh(row, first_key, whole, dims.ceildiv(length, self.granule) * self.granule)
        super()._weigh(first_key, length)  # only the rows that failed; it adopts the others' guesses

    def _guess_peaks(self) -> None:
        """With the decays that `_raise_peaks` will find for them."""
        for row in self.code.vectors(self.rows):
            peak = self.peaks[row]
            is_kept = peak > -_LARGEST_PEAK  # beside a total in range, lower scores weigh nothing
            guess = is_kept.select(peak, 0)
            self.span_peaks[row] = (peak < _LARGEST_PEAK).select(guess, math.nan)  # NaN fails the check
            self.decays[row] = is_kept.astype(FLOAT32)

    def _try_to_weigh(self, row: Dim, first_key: Dim, whole: Dim, filled: Dim) -> None:
        code = self.code
        offset = self.span_peaks[row].widened(self.wide_lanes) * -_LOG2_E
        total = self._new_total()

        def weigh(column: Dim, score: Term) -> None:
            self._keep(row, column, code.function("coarse_exp2", arithmetic.fma(score, _LOG2_E, offset)), total)

        for column in code.vectors(whole, lanes=self.wide_lanes):
            weigh(column, self._stepped(row, first_key, column))
        for column in code.vectors(filled - whole, lanes=self.wide_lanes):
            weigh(whole + column, self.last_scores.row(row)[column])
        totals = self._totals_with(total, row, self.decays[row])
        is_too_large = code.any_lane(~(totals < _LARGEST_TOTAL / totals.lanes))
        is_in_range = code.any_lane(totals > 1 / _LARGEST_TOTAL) & ~is_too_large
        self.is_weighed[row] = is_in_range
        with code.when(is_in_range):
            self.totals.row(row).store(0, totals)

    def _rows_to_weigh(self) -> Iterator[Dim]:
        with self.code.loop(self.rows) as row, self.code.when(~self.is_weighed[row]):
            yield row

    def _exp(self, x: Term) -> Term:
        return self.code.function("coarse_exp2", x * _LOG2_E)

    def _keep(self, row: Dim, column: Dim, weight: Term, total: Variable) -> None:
        """The total is that of the rounded weights, so that the rounding of a dominant one cancels."""
        code = self.code
        rounded = code.to_bfloat16(weight)
        self.weights.row(row)[column] = rounded
        ones = code.literal(_TWO_ONES, INT32)
        total.set(code.multiply_add(ones, rounded.view(INT32), total.get(), Factors.BFLOAT16))


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (*batch, queries, width) = node.output.shape
    plan = node.params["plan"]
    is_rounded = plan.score_tile.factors is Factors.BFLOAT16
    work = plan.block * node.params["keys"] * width
    if plan.score_tile == AMX_TILE:
        amx.ask_permission(code)
    with code.parallel((*batch, dims.ceildiv(queries, plan.block)), work) as (*index, number):
        block = (_RoundedQueryBlock if is_rounded else _QueryBlock)(reader, node, index, number)
        with amx.configured(code, block.rows, amx.EDGE) if plan.score_tile == AMX_TILE else contextlib.nullcontext():
            block.write()


ATTENTION = KernelPrimitive(
    "attention",
    lambda *_, shape, **_params: TensorType(shape, FLOAT32),
    template=Template(_write, (Need.STRIDED, Need.DENSE, Need.DENSE, Need.STRIDED), has_epilogue=True),
)
"""(Q, packed K, packed V, *others), with the parameters of `ops.attention` and the number of `keys`."""

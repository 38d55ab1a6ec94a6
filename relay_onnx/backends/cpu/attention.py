"""softmax(f(Q K)) V in one kernel, whose scores stay in the cache and are never stored.

A block of queries meets one span of keys after another. Each query keeps its highest score so far, and when that rises,
scales down what it has summed.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu import amx
from relay_onnx.backends.cpu.isa import CACHE_BYTES, CpuCode
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import AMX_TILE, CpuOptions, Planner, Tile
from relay_onnx.backends.cpu.rows import store_and_find_peak
from relay_onnx.backends.cpu.tiles import Matrix, Product, Steps, depth_loop, pack, paired_rows
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader, broadcast_index, flatten
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.codegen.totals import is_deep
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_MAX_HEAD = 1024
"""Wider queries or values would leave too few of them in the cache."""

_COARSE_EXP2 = (0.9999252, 0.6958335, 0.2260672, 0.0780245)
"""2**x from 0 to 1, within 8e-5."""


@dataclass(frozen=True)
class _Blocking:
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


def has_fixed_heads(node: Node) -> bool:
    queries, width = node.output.shape[-2:]
    depth, keys = node.inputs[1].shape[-2:]
    is_fixed = isinstance(depth, int) and isinstance(width, int) and max(depth, width) <= _MAX_HEAD
    return is_fixed and 0 not in (queries, keys, depth, width)


def lower(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    q, k, v, *others = inputs
    queries, width = node.output.shape[-2:]
    depth, keys = k.shape[-2:]
    assert isinstance(depth, int) and isinstance(width, int)
    factors = Factors.BFLOAT16 if node.op is ops.half_attention else Factors.FLOAT32
    with options.planning(node.op.name, q, k, v) as planner, folding_everything():
        plan = _plan(planner, factors, queries, keys, depth, width)
        if factors is Factors.BFLOAT16:
            k, v = (paired_rows(ops.pad(x, [(0, -x.shape[-2] % plan.step), (0, 0)])) for x in (k, v))
        packed = pack(k, plan.score_tile.columns), pack(v, plan.value_tile.columns)
        return ATTENTION(q, *packed, *others, shape=node.output.shape, keys=keys, plan=plan, **node.params)


def _plan(planner: Planner, factors: Factors, queries: Dim, keys: Dim, depth: int, width: int) -> _Blocking:
    longest = planner.knobs.choose("keys", 256, (n for n in (512, 128, 1024) if not dims.le(keys, min(n, 256))))
    span = math.ceil(keys / math.ceil(keys / longest)) if isinstance(keys, int) else longest
    usual = AMX_TILE.rows if factors is Factors.BFLOAT16 and planner.isa.has_amx else 96
    tallest = planner.knobs.choose("queries", usual, (n for n in (48, 192, 24) if not dims.le(queries, min(n, usual))))
    tallest = min(tallest, CACHE_BYTES // (4 * (span + depth + 2 * width)))

    def cost(block: int) -> float:
        first, second = (Planner(planner.isa, Knobs()).tile(block, n, factors).cost(block, n) for n in (span, width))
        return (math.ceil(queries / block) if isinstance(queries, int) else 1 / block) * (first * depth + second * span)

    most = min(queries, tallest) if isinstance(queries, int) else tallest
    block = min(range(most, most // 3, -1), key=cost)
    score_tile = planner.tile(block, span, factors, knob="score_tile")
    value_tile = planner.tile(block, width, factors, knob="value_tile")
    return _Blocking(block, span + -span % score_tile.columns, score_tile, value_tile)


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
        self.plan: _Blocking = node.params["plan"]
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
        self.weights = self.scores if self.q.dtype == FLOAT32 else self._matrix(self.scores.columns, self.q.dtype)
        self.sums = self._matrix(width, self.sum_dtype)
        self.peaks = code.scratch(block, FLOAT32)
        self.decays = code.scratch(block, FLOAT32)
        self.highest = code.scratch(block, FLOAT32)
        """Within the current span."""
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
            with code.loop(self.rows) as row:
                self._apply_steps(row, number * span, length)
            self._raise_peaks()
            with code.loop(self.rows) as row:
                self._weigh(row, length)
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

    def _apply_steps(self, row: Dim, first_key: Dim, length: Dim) -> None:
        line = self.scores.row(row)

        def score(column: Dim) -> Term:
            index = (*self.batch, self.start + row, first_key + column)
            others = [self.reader.at(x, broadcast_index(index, x.shape)) for x in self.others]
            return ops.apply_steps(self.node.params["steps"], arithmetic.apply, line[column], others)

        self.highest[row] = store_and_find_peak(self.code, line, length, score)
        if length % self.granule != 0:
            for column in self.code.vectors(self.granule):
                line[length + column] = -math.inf

    def _raise_peaks(self) -> None:
        is_only_span = dims.le(self.keys, self.plan.span)
        for row in self.code.vectors(self.rows):
            old = self.peaks[row]
            peak = arithmetic.at_least(self.highest[row], old)
            self.peaks[row] = peak
            self.decays[row] = 1 if is_only_span else arithmetic.exp_of_negative(old - peak)

    def _weigh(self, row: Dim, length: Dim) -> None:
        code = self.code
        peak = self.peaks[row]
        total = code.variable(code.literal(0, FLOAT32), self.wide_lanes)
        for column in code.vectors(dims.ceildiv(length, self.granule) * self.granule, lanes=self.wide_lanes):
            weight = self._exp(self.scores.row(row)[column] - peak)
            self.weights.row(row)[column] = weight if self.per_word == 1 else code.to_bfloat16(weight)
            total.set(total.get() + weight)
        added = total.get().part(0, code.vector_lanes) + total.get().part(code.vector_lanes, code.vector_lanes)
        for lane in code.vectors(code.vector_lanes):
            self.totals.row(row)[lane] = self._carried(self.totals.row(row)[lane], self.decays[row], added)

    def _exp(self, x: Term) -> Term:
        is_rounded = self.per_word == 2
        if is_rounded and "avx512bf16" in self.code.isa.features:
            return self.code.split_exp2(
                x * math.log2(math.e), partial(arithmetic.polynomial, coefficients=_COARSE_EXP2)
            )
        return arithmetic.exp_of_negative(x, is_for_bfloat16=is_rounded)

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


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (*batch, queries, width) = node.output.shape
    plan = node.params["plan"]
    work = plan.block * node.params["keys"] * width
    if plan.score_tile == AMX_TILE:
        amx.ask_permission(code)
    with code.parallel((*batch, dims.ceildiv(queries, plan.block)), work) as (*index, number):
        block = _QueryBlock(reader, node, index, number)
        with amx.configured(code, block.rows, amx.EDGE) if plan.score_tile == AMX_TILE else contextlib.nullcontext():
            block.write()


ATTENTION = KernelPrimitive(
    "attention",
    lambda *_, shape, **_params: TensorType(shape, FLOAT32),
    template=Template(_write, (Need.STRIDED, Need.DENSE, Need.DENSE, Need.STRIDED), has_epilogue=True),
)
"""(Q, packed K, packed V, *others), with the parameters of `ops.attention` and the number of `keys`."""

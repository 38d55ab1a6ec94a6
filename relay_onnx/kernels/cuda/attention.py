"""softmax(f(Q K)) V in one kernel, which never stores the scores.

A block takes a tile of queries past the keys, a tile of them at a time. Each query's weights are relative to the
highest score so far, and what has been summed is scaled down whenever that rises.
"""

import math
from collections import Counter
from collections.abc import Sequence

from relay_onnx.core import Dim, Node, TensorType, Value, dims
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.primitive import Primitive
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.attention import apply_steps, find_attention
from relay_onnx.kernels.cuda.gemm import THIN, left_operand, right_operand
from relay_onnx.kernels.cuda.grid import BLOCKS_TO_FILL, CudaCode, on_gpu
from relay_onnx.kernels.cuda.multipliers import SIDE, SLAB, Scalars
from relay_onnx.kernels.cuda.tiles import Slab, each_result, each_slab, product_tile
from relay_onnx.kernels.fusion import Need, Template, estimate
from relay_onnx.kernels.reader import Reader, broadcast_index
from relay_onnx.kernels.terms import Memory, Term

_KEYS = 64
"""In a tile."""

ATTENTION = Primitive("attention", lambda *_, shape, **_params: TensorType(shape, FLOAT32))
"""(Q, K, V, *others), with the `steps` and `clears_nan` of an `Attention`."""


def fuse_attention(uses: Counter[Value], node: Node, inputs: Sequence[Value]) -> Value | None:
    """A rewrite rule. A few queries have few scores, and would leave most of a tile empty."""
    found = find_attention(uses, node, inputs)
    if found is None or dims.le(node.output.shape[-2], THIN):
        return None
    params = {"shape": node.output.shape, "steps": found.steps, "clears_nan": found.clears_nan}
    return ATTENTION(found.q, found.k, found.v, *found.others, **params)


def choose_tile(batch: Dim, queries: Dim, width: Dim) -> tuple[int, int]:
    """A block's part of the result. Blocks that are side by side each compute the same scores."""
    columns = next((size for size in (16, 32, 64) if estimate(width) <= size), 128)
    others = batch * dims.ceildiv(width, columns)
    fitting = (size for size in (64, 32) if size < 2 * estimate(queries))
    rows = next((size for size in fitting if estimate(others * dims.ceildiv(queries, size)) >= BLOCKS_TO_FILL), 16)
    return rows, columns


class _RunningSoftmax:
    """The state of a thread's rows. It shares them with its `SIDE` neighbours, and adds up only its own columns."""

    def __init__(self, code: CudaCode, height: int, clears_nan: bool) -> None:
        self._code, self._clears_nan = code, clears_nan
        self._peaks, self._totals = code.registers(height, FLOAT32, -math.inf), code.registers(height, FLOAT32, 0)

    def weigh(self, i: Dim, scores: Memory, count: int) -> Term:
        """Turn more scores of a row into weights. Gives the factor by which its earlier weights shrink."""
        code, earlier = self._code, self._peaks[i]
        highest = code.variable(earlier)
        with code.unrolled(count) as j:
            highest.set(arithmetic.at_least(highest.get(), scores[j]))  # it skips a NaN, which reaches the total anyway
        self._peaks[i] = peak = code.across_team(arithmetic.at_least, highest.get(), SIDE)
        base = code.kept(peak.equals(-math.inf).select(0, peak))  # later keys may yet be visible
        factor = code.kept(arithmetic.exp_of_negative(earlier - base))
        self._totals[i] *= factor
        with code.unrolled(count) as j:
            weight = code.kept(arithmetic.exp_of_negative(scores[j] - base))
            self._totals[i] += weight
            scores[j] = self._cleared(weight)
        return self._cleared(factor)

    def scale(self, i: Dim, keys: Dim) -> Term:
        """What makes a row's weights add up to 1. It is not finite for a row that is masked entirely."""
        total = self._code.across_team(arithmetic.COMBINERS["sum"], self._totals[i], SIDE)
        counts = total > 0 if self._clears_nan else self._code.index(keys) > 0
        return self._code.kept(counts.select(1 / total, 0))

    def _cleared(self, x: Term) -> Term:
        return arithmetic.isnan(x).select(0, x) if self._clears_nan else x


def _write(reader: Reader, node: Node) -> None:
    code, (q, k, v, *others), (*batch, queries, width) = on_gpu(reader), node.inputs, node.output.shape
    depth, keys = k.shape[-2:]
    rows, columns = choose_tile(dims.product(batch), queries, width)
    scoring, mixing = Scalars(code, rows, _KEYS), Scalars(code, rows, columns)
    height, own_keys, own_columns = rows // SIDE, _KEYS // SIDE, columns // SIDE

    with code.blocks((*batch, dims.ceildiv(queries, rows), dims.ceildiv(width, columns))) as (*outer, down, across):
        index, top, side = tuple(outer), down * rows, across * columns
        softmax = _RunningSoftmax(code, height, node.params["clears_nan"])
        sums = code.registers(height * own_columns, FLOAT32, 0)
        weights = code.local(estimate(Scalars.place(rows, 0, _KEYS)), FLOAT32, "shared")
        query_slab = Slab(scoring, left_operand(reader, q), rows, index, top, depth)
        value_slab = Slab(mixing, right_operand(reader, v), columns, index, side, keys)

        with code.loop(dims.ceildiv(keys, _KEYS)) as turn:
            first = turn * _KEYS
            key_slab = Slab(scoring, right_operand(reader, k), _KEYS, index, first, depth)
            products = product_tile(scoring, query_slab, key_slab, 0, dims.ceildiv(depth, SLAB), FLOAT32)
            scores = code.registers(height * own_keys, FLOAT32, -math.inf)
            for place, query, key in each_result(scoring, (top, first), (queries, keys)):
                rest = [reader.at(x, broadcast_index((*index, query, key), x.shape)) for x in others]
                scores[place] = apply_steps(node.params["steps"], products[place], rest)

            with code.unrolled(height) as i:
                factor = softmax.weigh(i, scores.shifted(i * own_keys), own_keys)
                with code.unrolled(own_keys) as j:
                    weights[Scalars.place(rows, scoring.row(i), scoring.column(j))] = scores[i * own_keys + j]
                with code.unrolled(own_columns) as j:
                    sums[i * own_columns + j] *= factor
            for slab in each_slab(code, [value_slab], first, _KEYS // SLAB):
                mixing.multiply(weights.shifted(Scalars.place(rows, 0, slab * SLAB)), value_slab.shared, sums)

        with code.unrolled(height) as i:
            scale = softmax.scale(i, keys)
            with code.unrolled(own_columns) as j:
                sums[i * own_columns + j] *= scale
        for place, query, column in each_result(mixing, (top, side), (queries, width)):
            reader.finish((*index, query, column), sums[place])


TEMPLATES = {"attention": Template(_write, (Need.STRIDED,), has_epilogue=True)}

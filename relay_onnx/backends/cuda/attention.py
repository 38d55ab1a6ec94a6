"""softmax(f(Q K)) V in one kernel, which never stores the scores.

A block takes a tile of queries past the keys, a tile of them at a time. Each query's weights are relative to the
highest score so far, and what has been summed is scaled down whenever that rises.
"""

import math
from collections.abc import Sequence

from relay_onnx.backends.cuda.gemm import THIN, left_operand, right_operand
from relay_onnx.backends.cuda.grid import MULTIPROCESSORS, SHARED_BYTES, CudaCode, on_gpu
from relay_onnx.backends.cuda.multipliers import Scalars
from relay_onnx.backends.cuda.staging import Panel
from relay_onnx.backends.cuda.tiles import deep_sums, finish_tile, product_tile
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader, broadcast_index
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.codegen.totals import is_deep
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_ROW_GROUP = 16
"""How many threads share each query."""


def fills_tiles(node: Node) -> bool:
    """A few queries have few scores, and would leave most of a tile empty."""
    return not dims.le(node.output.shape[-2], THIN)


def lower(_: None, node: Node, inputs: Sequence[Value]) -> Value:
    q, k, v, *others = inputs
    visible = ops.visible_keys(node.params["steps"], others, k.shape[-1]) if ops.may_skip_keys(node) else ()
    return ATTENTION(q, k, v, *others, *visible, shape=node.output.shape, skips=bool(visible), **node.params)


def choose_tile(batch: Dim, queries: Dim, width: Dim) -> tuple[int, int, int]:
    """A block's rows and columns of the result, and a thread's rows. Blocks side by side compute the same scores."""
    columns = next((size for size in (16, 32, 64) if estimate(width) <= size), 128)
    others = batch * dims.ceildiv(width, columns)
    fitting = (size for size in (64, 32) if size < 2 * estimate(queries))
    rows = next((size for size in fitting if estimate(others * dims.ceildiv(queries, size)) >= MULTIPROCESSORS), 16)
    return rows, columns, rows // 16


class _RunningSoftmax:
    """The state of a thread's rows. It shares them with its row group, and adds up only its own columns."""

    def __init__(self, code: CudaCode, height: int, clears_nan: bool, total_dtype: DType) -> None:
        self._code = code
        self._clears_nan = clears_nan
        self._peaks = code.registers(height, FLOAT32, -math.inf)
        self._totals = code.registers(height, total_dtype, 0)

    def weigh(self, i: Dim, scores: Memory, count: int) -> Term:
        """Turn more scores of a row into weights. Gives the factor by which its earlier weights shrink."""
        code = self._code
        earlier = self._peaks[i]
        highest = code.variable(earlier)
        with code.unrolled(count) as j:
            highest.set(arithmetic.at_least(highest.get(), scores[j]))  # it skips a NaN, which reaches the total anyway
        self._peaks[i] = peak = code.across_lanes(arithmetic.at_least, highest.get(), _ROW_GROUP, step=2)
        base = code.kept(peak.equals(-math.inf).select(0, peak))  # later keys may yet be visible
        factor = code.kept(arithmetic.exp_of_negative(earlier - base))
        added = code.variable(code.literal(0, FLOAT32))
        with code.unrolled(count) as j:
            weight = code.kept(arithmetic.exp_of_negative(scores[j] - base))
            added.set(added.get() + weight)
            scores[j] = self._cleared(weight)
        dtype = self._totals.dtype
        self._totals[i] = arithmetic.fma(self._totals[i], factor.astype(dtype), added.get().astype(dtype))
        return self._cleared(factor)

    def scale(self, i: Dim, keys: Dim) -> Term:
        """What makes a row's weights add up to 1. It is not finite for a row that is masked entirely."""
        total = self._code.across_lanes(
            arithmetic.COMBINERS["sum"], self._totals[i].astype(FLOAT32), _ROW_GROUP, step=2
        )
        counts = total > 0 if self._clears_nan else self._code.index(keys) > 0
        return self._code.kept(counts.select(1 / total, 0))

    def _cleared(self, x: Term) -> Term:
        return arithmetic.isnan(x).select(0, x) if self._clears_nan else x


def _scores(reader: Reader, node: Node, scoring: Scalars, products: Memory, corner: Index) -> Memory:
    """f of this thread's products. Keys past the end get -inf."""
    code = scoring.code
    (*batch, top, first) = corner
    queries = node.output.shape[-2]
    keys = node.inputs[1].shape[-1]
    scores = code.local(scoring.height * scoring.width, FLOAT32)
    with code.unrolled(scoring.height) as i, code.unrolled(scoring.width) as j:
        place = i * scoring.width + j
        key = first + scoring.column(j)
        index = (*batch, code.clamped(top + scoring.row(scoring.row_group, i), queries), code.clamped(key, keys))
        others = [
            reader.at(x, broadcast_index(index, x.shape)) for x in node.inputs[3 : -2 if node.params["skips"] else None]
        ]
        score = ops.apply_steps(node.params["steps"], arithmetic.apply, products[place], others)
        exists = code.within([key], [keys])
        scores[place] = score if isinstance(exists, bool) else exists.select(score, -math.inf)
    return scores


def _visible_tiles(reader: Reader, node: Node, batch: Index, top: Dim, rows: int, keys: int) -> tuple[Dim, Dim]:
    """The first tile of keys that any of a block's queries sees, and how many there are. All threads find the same."""
    code = on_gpu(reader)
    length = node.inputs[1].shape[-1]
    if not node.params["skips"]:
        return 0, dims.ceildiv(length, keys)
    first = code.variable(code.index(length))
    end = code.variable(code.index(0))
    with code.loop(rows) as row:
        index = (*batch, code.clamped(top + row, node.output.shape[-2]), 0)
        own_first, own_end = (reader.at(x, broadcast_index(index, x.shape)).astype(INT64) for x in node.inputs[-2:])
        first.set(arithmetic.at_most(first.get(), own_first))
        end.set(arithmetic.at_least(end.get(), own_end))
    skipped = code.opaque(first.get() / keys)
    return skipped, dims.ceildiv(code.opaque(end.get()), keys) - skipped


def _write(reader: Reader, node: Node) -> None:
    code = on_gpu(reader)
    (*batch, queries, width) = node.output.shape
    q = left_operand(node.inputs[0])
    k = right_operand(node.inputs[1])
    v = right_operand(node.inputs[2])
    rows, columns, height = choose_tile(dims.product(batch), queries, width)
    keys = 64 if columns <= 64 else 32
    weight_layout = q.layout(rows, keys)
    value_layout = v.layout(columns, keys)
    room = SHARED_BYTES - value_layout.bytes  # for the k-tiles of Q and K, and after them for the weights
    k_tile = 32 if 2 * (q.layout(rows, 32).bytes + k.layout(keys, 32).bytes) <= room else 16
    grid = (*batch, dims.ceildiv(queries, rows), dims.ceildiv(width, columns))

    with code.blocks(grid, rows // height * _ROW_GROUP) as (*outer, down, across):
        index = tuple(outer)
        top = down * rows
        side = across * columns
        scoring = Scalars(code, q.layout(rows, k_tile), k.layout(keys, k_tile), height, keys // _ROW_GROUP)
        mixing = Scalars(code, weight_layout, value_layout, height, columns // _ROW_GROUP)
        shared = code.local(SHARED_BYTES, UINT8, "shared")
        weights, values = (code.memory(shared.address(start), FLOAT32) for start in (0, room))
        is_long = is_deep(k.extent, FLOAT32)
        softmax = _RunningSoftmax(code, height, node.params["clears_nan"], FLOAT64 if is_long else FLOAT32)
        size = height * mixing.width
        sums = code.registers(size, FLOAT32, 0)
        settled = code.local(size, FLOAT32) if is_long else None
        deep = settled and deep_sums(sums, settled, size, keys)

        def scale_row(i: Dim, factor: Term) -> None:
            with code.unrolled(mixing.width) as j:
                sums[i * mixing.width + j] *= factor
                if settled:
                    settled[i * mixing.width + j] *= factor

        skipped, count = _visible_tiles(reader, node, index, top, rows, keys)
        with code.loop(count) as turn:
            first = (turn if skipped == 0 else code.opaque(skipped + turn, dims.ceildiv(k.extent, keys))) * keys
            Panel(reader, v, value_layout, index, side).fetch(values, first)
            code.call("end_copy_group")
            panels = Panel(reader, q, scoring.left, index, top), Panel(reader, k, scoring.right, index, first)
            products = product_tile(scoring, shared, room, *panels, 0, dims.ceildiv(q.depth, k_tile), FLOAT32)
            scores = _scores(reader, node, scoring, products, (*index, top, first))
            with code.unrolled(height) as i:
                scale_row(i, softmax.weigh(i, scores.shifted(i * scoring.width), scoring.width))
                with code.unrolled(scoring.width) as j:
                    place = weight_layout.place(scoring.row(scoring.row_group, i), scoring.column(j))
                    weights[place] = scores[i * scoring.width + j]
            code.call("await_copies<0>")
            code.barrier()
            mixing.multiply(weights, values, sums)
            if deep:
                deep.step()
            code.barrier()

        with code.unrolled(height) as i:
            scale_row(i, softmax.scale(i, k.extent))
        if deep:
            deep.finish()
        finish_tile(reader, mixing, shared, sums, (top, side), (queries, width), lambda *at: (*index, *at))


ATTENTION = KernelPrimitive(
    "attention",
    lambda *_, shape, **_params: TensorType(shape, FLOAT32),
    template=Template(_write, (Need.STRIDED,), has_epilogue=True),
)
"""The operands and parameters of `ops.attention`. If it `skips`, the two results of `visible_keys` come last."""

"""Products with weights that are quantised in blocks, and stay so in memory.

A panel holds a word of codes for each column. The depth goes by in groups, which are a block or a part of one. Either
the codes are turned into floats, or the rows are quantised too and each group is summed in integers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relay_onnx.backends.cpu import staged
from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode
from relay_onnx.backends.cpu.plans import STREAMS, CpuOptions, Plan, Tile
from relay_onnx.backends.cpu.tiles import RegisterProduct, Sums, pack, place_in_panels
from relay_onnx.backends.narrow import at_full_width, at_own_width
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, INT8, INT32, DType
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.fusion import WORDS
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_LONGEST_GROUP = 32
"""So many products of a code of 4 bits and an int8 add up in pairs to less than an int16 holds."""

_VECTORS = 2
"""In a panel, whatever the rows are, so that products and lookups can share a table."""

_GROUPS_AHEAD = 4
"""How far the prefetching runs."""

_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in the low bits."""

_LEAST_PEAK = 1e-36
"""A group of smaller numbers counts as zeros, since its scale would have no inverse."""


def lower(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    a, codes, scales, zeros = inputs
    isa = options.isa
    bits = node.params["bits"]
    block = node.params["block"]
    group = math.gcd(block, _LONGEST_GROUP)
    in_int8 = node.params["in_int8"] and isa.code_products() is not None
    rows = dims.product(a.shape[:-1])
    a = ops.pad(a.reshape(rows, a.shape[-1]), [(0, -a.shape[-1] % group)])
    depth = a.shape[-1]
    assert isinstance(depth, int)

    # Integer sums need registers of their own beside those of floats.
    tallest = (isa.registers // 4 if isa.registers <= 16 else 6) if in_int8 else (isa.registers - 4) // _VECTORS
    tile = Tile(min(tallest, max(dims.bounds(rows)[1], 1)), _VECTORS, isa.lanes)
    with options.planning("block_matmul", a, codes) as planner:
        threads = planner.threads(rows * codes.shape[0] * depth // isa.lanes)
    plan = Plan(tile, "blocks", staged.block_of(tile, depth * (1 if in_int8 else 4)), True, threads, STREAMS)
    with folding_everything():
        tables = WORDS(codes), at_own_width(scales, options.storage.has_float16), zeros
        width = options.storage.panel_width(tile, tables[0])
        panels = [pack(table.T, width) if table.rank else table for table in tables]
    layout = {"bits": bits, "block": block, "group": group, "depth": depth}
    left = QUANTIZE_ROWS(a, group=group, per_byte=8 // bits) if in_int8 else a
    return BLOCK_GEMM(left, *panels, columns=codes.shape[0], plan=plan, **layout)


def _write_quantize_rows(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    (rows, groups, size) = node.output.shape
    group = node.params["group"]
    per_byte = node.params["per_byte"]
    starts = range(0, group, 4 * per_byte)
    order = [start + byte * per_byte + place for start in starts for place in range(per_byte) for byte in range(4)]
    with code.parallel((rows, groups), 2 * group) as (row, number), code.vector(group) as lane:
        numbers = reader.at(x, (row, number * group + lane)).widened(group)
        peak = arithmetic.across_lanes(arithmetic.maximum, code.function("fabs", numbers))
        steps = (numbers * (peak < _LEAST_PEAK).select(0, 127 / peak) + _ROUNDER).view(INT32).astype(INT8)
        scale = peak / 127
        total = arithmetic.across_lanes(Term.__add__, steps.astype(INT32)).astype(FLOAT32)
        record = reader.output.shifted((row * groups + number) * size)
        record.store(0, steps.shuffled(order).view(INT32))
        record.store(size - 2, scale.view(INT32))
        record.store(size - 1, (total * scale * -1.0).view(INT32))


QUANTIZE_ROWS = KernelPrimitive(
    "quantize_rows",
    lambda x, group, per_byte: TensorType((x.shape[0], x.shape[1] // group, group // 4 + 2), INT32),
    template=Template(_write_quantize_rows, (Need.ONCE,)),
)
"""For each group of each row: words of int8s, and then as floats their scale and their negated sum.

The int8s are in the order in which shifting a word of codes brings these to the bottom of their bytes.
"""


def _panel_width(node: Node) -> int:
    width = node.inputs[1].shape[-1]
    assert isinstance(width, int)
    return width


@dataclass(frozen=True)
class _Weights:
    """One vector of the columns of a panel."""

    reader: Reader
    node: Node
    panel: Dim
    vector: int

    @property
    def words_in_group(self) -> int:
        return int(self.node.params["group"] * self.node.params["bits"] // 32)

    def word(self, group: Dim, place: Dim) -> Term:
        return self._load(1, group * self.words_in_group + place)

    def scale(self, group: Dim) -> Term:
        return at_full_width(self._load(2, self._block(group)))

    def zero(self, group: Dim) -> Term:
        zeros = self.node.inputs[3]
        return self._load(3, self._block(group)) if zeros.rank else self.reader.at(zeros, ())

    def steps(self, group: Dim, place: Dim, zero: Term) -> Iterator[Term]:
        """The codes of a word less their zero point, as floats."""
        bits = self.node.params["bits"]
        word = self.word(group, place)
        for shift in range(0, 32, bits):
            yield ((word >> shift) & (2**bits - 1)).astype(FLOAT32) - zero.astype(FLOAT32)

    def prefetch(self, group: Dim, ahead: int) -> None:
        """Of a group that is further on: all the tile's columns that are in this vector's stored panel."""
        code = self.reader.code
        assert isinstance(code, CpuCode)
        places = (group + ahead) * self.words_in_group, self._block(group + ahead)
        for table, place, rows in zip(self.node.inputs[1:3], places, (self.words_in_group, 1), strict=True):
            for line in range(0, rows * _panel_width(self.node), CACHE_LINE // table.dtype.itemsize):
                code.prefetch(self.reader.dense(table), self._start(table, place) + line)

    def _block(self, group: Dim) -> Dim:
        return group // int(self.node.params["block"] // self.node.params["group"])

    def _load(self, operand: int, position: Dim) -> Term:
        table = self.node.inputs[operand]
        return self.reader.dense(table).load(self._start(table, position), self.reader.code.vector_lanes)

    def _start(self, table: Value, position: Dim) -> Dim:
        _, depth, width = table.shape
        tile = self.node.params["plan"].tile
        stored, column = place_in_panels(tile, self.panel, self.vector, self.node.output.shape[-1], width)
        return (stored * depth + position) * width + column


@dataclass(frozen=True)
class _BlockProduct(RegisterProduct):
    """Its `depth` counts groups."""

    reader: Reader
    node: Node

    def _weights(self, panels: Sequence[Dim]) -> list[_Weights]:
        return [_Weights(self.reader, self.node, panel, vector) for panel in panels for vector in range(_VECTORS)]

    def _zeros(self, rows: Sequence[Dim], vectors: Sequence[_Weights], dtype: DType = FLOAT32) -> Sums:
        zero = self.code.literal(0, dtype)
        return [[self.code.variable(zero, self.tile.lanes) for _ in vectors] for _ in rows]

    def _prefetch(self, vectors: Sequence[_Weights], group: Dim) -> None:
        for weights in vectors[:: min(_panel_width(self.node) // self.tile.lanes, _VECTORS)]:
            weights.prefetch(group, _GROUPS_AHEAD)


@dataclass(frozen=True)
class _InIntegers(_BlockProduct):
    def _multiply(self, index: Sequence[Dim], rows: Sequence[Dim], panels: Sequence[Dim], turn: object) -> Sums:
        code = self.code
        vectors = self._weights(panels)
        totals = self._zeros(rows, vectors)
        left = self.node.inputs[0]
        size = left.shape[-1]
        with code.loop(self.depth) as group:
            if len(panels) > 1:
                self._prefetch(vectors, group)
            # A code of 8 bits is two of 4, since AVX2 would saturate on it.
            for low_bit in range(0, self.node.params["bits"], 4):
                sums = self._add_up(rows, vectors, group, low_bit)
                for row, row_totals, row_sums in zip(rows, totals, sums, strict=True):
                    scale, negated_sum = (
                        self.reader.at(left, (row, group, size - end)).view(FLOAT32) for end in (2, 1)
                    )
                    for weights, total, exact in zip(vectors, row_totals, row_sums, strict=True):
                        if low_bit:
                            term = exact.astype(FLOAT32) * (scale * 2**low_bit)
                        else:
                            offset = weights.zero(group).astype(FLOAT32) * negated_sum
                            term = arithmetic.fma(exact.astype(FLOAT32), scale, offset)
                        total.set(arithmetic.fma(term, weights.scale(group), total.get()))
        return totals

    def _add_up(self, rows: Sequence[Dim], vectors: Sequence[_Weights], group: Dim, low_bit: int) -> list[list[Term]]:
        code = self.code
        products = code.isa.code_products()
        assert products
        bits = self.node.params["bits"]
        mask = (2 ** min(bits, 4) - 1) * 0x01010101
        sums = self._zeros(rows, vectors, INT32)
        with code.loop(vectors[0].words_in_group) as place:
            for step, shift in enumerate(range(low_bit, 8, bits)):
                codes = [(weights.word(group, place) >> shift) & mask for weights in vectors]
                for row, row_sums in zip(rows, sums, strict=True):
                    numbers = self.reader.at(self.node.inputs[0], (row, group, place * (8 // bits) + step))
                    for total, vector in zip(row_sums, codes, strict=True):
                        total.set(products.step(code, vector, numbers.widened(vector.lanes), total.get()))
        return [[products.finish(code, total.get()) for total in row_sums] for row_sums in sums]


@dataclass(frozen=True)
class _InFloats(_BlockProduct):
    """Few rows take the codes from registers, and more from `staged` floats."""

    def _multiply(self, index: Sequence[Dim], rows: Sequence[Dim], panels: Sequence[Dim], turn: object) -> Sums:
        code = self.code
        (row,) = rows
        vectors = self._weights(panels)
        totals = self._zeros(rows, vectors)
        per_word = 32 // self.node.params["bits"]
        with code.loop(self.depth) as group:
            self._prefetch(vectors, group)
            (sums,) = self._zeros(rows, vectors)
            with code.loop(vectors[0].words_in_group) as place:
                first = group * self.node.params["group"] + place * per_word
                steps = zip(*(weights.steps(group, place, weights.zero(group)) for weights in vectors), strict=True)
                for position, factors in enumerate(steps):
                    number = self.reader.at(self.node.inputs[0], (row, first + position))
                    for total, factor in zip(sums, factors, strict=True):
                        total.set(arithmetic.fma(factor, number, total.get()))
            for weights, total, part in zip(vectors, totals[0], sums, strict=True):
                total.set(arithmetic.fma(part.get(), weights.scale(group), total.get()))
        return totals

    def _write_block(self, index: Sequence[Dim], block: Dim, panel: Dim, plan: Plan) -> None:
        code = self.code
        tile = self.tile
        vectors = self._weights([panel])
        per_word = 32 // self.node.params["bits"]

        def left(row: Dim, position: Dim) -> Term:
            return self.reader.at(self.node.inputs[0], (row, position))

        def dequantize(group: Dim, floats: Memory) -> None:
            self._prefetch(vectors, group)
            with code.loop(vectors[0].words_in_group) as place:
                for weights in vectors:
                    scale = weights.scale(group)
                    for position, step in enumerate(weights.steps(group, place, weights.zero(group))):
                        depth = place * per_word + position
                        floats.store(depth * tile.columns + weights.vector * tile.lanes, step * scale)

        staged.write_block(self, block, panel, plan, self.node.params["group"], left, dequantize)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (left, codes, *_) = node.inputs
    (rows, columns) = node.output.shape
    plan = node.params["plan"]
    kind = _InFloats if left.dtype == FLOAT32 else _InIntegers
    groups = node.params["depth"] // node.params["group"]

    def finish(_: Sequence[Dim], row: Dim, column: Dim, result: Term) -> None:
        reader.finish((row, column), result)

    kind(code, plan.tile, rows, columns, groups, reader.dense(codes), lambda _: 0, finish, reader, node).write((), plan)


BLOCK_GEMM = KernelPrimitive(
    "block_gemm",
    lambda left, *_, columns, **_params: TensorType((left.shape[0], columns), FLOAT32),
    template=Template(_write, (Need.DENSE,), has_epilogue=True),
)
"""(floats or quantised rows, and the panels of the codes, the scales and the zero points)"""

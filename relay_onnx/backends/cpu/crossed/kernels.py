"""The two kernels of a crossed product: one scales the rows of the left operand, and one multiplies them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.backends.cpu.conv import tapped_pixel
from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import Plan
from relay_onnx.backends.cpu.tiles import Product, Steps, Sums
from relay_onnx.backends.portable import fold_row
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader, flatten
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.codegen.totals import DeepSums, is_deep
from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims
from relay_onnx.core.dtypes import FLOAT32, INT32, Array
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_SIGNS = (1, 0, 0, -1, 0, 0)
"""For each step of a group along the depth: whether it is crossed with the next, and the sign of the surplus.

A third of the steps are plain, which keeps multipliers and adders equally busy. The signs alternate, or the surplus
of factors that are all positive would outgrow the sum and swamp it in rounding.
"""

_GROUP = len(_SIGNS)

SURPLUS, SCALE, IS_FINITE = range(3)
"""The places of what follows each scaled row."""

_FRACTION_BITS = 23
_ONE = 127
"""float32's exponent field for 1."""

_INFINITY = 255 << _FRACTION_BITS


def signs(depth: int) -> Array:
    """With which each factor's product with the next is left over in a sum."""
    return np.pad(np.tile(np.array(_SIGNS, FLOAT32), depth // _GROUP), (0, depth % _GROUP))


def _scaled_type(_x: Value, signs: Value, *_: Value, rows: Shape, **_params: Any) -> TensorType:
    line = CACHE_LINE // 4
    return TensorType((dims.product(rows), (dims.ceildiv(signs.size, line) + 1) * line), FLOAT32)


def _exponent(mean: Term, peak_bits: Term) -> Term:
    """Halfway between those of the two magnitudes, which is near that of the root mean square and cannot overflow."""
    halfway = (mean.view(INT32) >> 1) + (peak_bits >> 1)
    return arithmetic.at_most(arithmetic.at_least(halfway >> _FRACTION_BITS, 1), 2 * _ONE - 1)


def _write_scaled(reader: Reader, node: Node) -> None:
    code = reader.code
    (x, signs, *channel_scales) = node.inputs
    params = node.params
    kernel = params["kernel"]
    channels = x.shape[-1]
    depth = signs.size
    assert isinstance(depth, int)
    with code.parallel(params["rows"], 2 * depth) as position:
        row = reader.output.shifted(flatten(position, params["rows"]) * node.output.shape[1])

        def copied(index: Index) -> Term:
            *tap, channel = index
            source, exists = tapped_pixel(code, node, position, tap)
            element = reader.guarded(x, (*source, channel), exists, code.literal(0, FLOAT32))
            for scales in channel_scales:
                element *= reader.at(scales, (channel,))
            row[flatten(index, (*kernel, channels))] = element
            return code.function("fabs", element)

        mean = fold_row(code, "sum", FLOAT32, kernel, channels, copied) * (1 / depth)
        peak_bits = fold_row(code, "max", INT32, (), depth, lambda at: row[at[0]].view(INT32) & 0x7FFFFFFF)
        exponent = _exponent(mean, peak_bits)
        inverse = arithmetic.power_of_two(2 * _ONE - exponent)
        row[depth] = 0

        def surplus(at: Index) -> Term:
            element = row[at[0]] * inverse
            following = row[at[0] + 1] * inverse
            row[at[0]] = element
            return element * following * reader.at(signs, at)

        total = fold_row(code, "sum", FLOAT32, (), depth, surplus)
        is_finite = peak_bits < _INFINITY
        row[depth + SURPLUS] = is_finite.select(total, 0)
        row[depth + SCALE] = peak_bits.equals(0).select(0, arithmetic.power_of_two(exponent))
        row[depth + IS_FINITE] = is_finite.astype(FLOAT32)


SCALED_ROWS = KernelPrimitive("scaled_rows", _scaled_type, template=Template(_write_scaled, (Need.STRIDED,)))
"""(channels-last image, `signs`, perhaps a scale for each channel) to a row for each window, of a magnitude near 1.

A matrix is an image without spatial axes.
"""


@dataclass(frozen=True, kw_only=True)
class _CrossedProduct(Product):
    """Its sums include the surplus, except in rows that are not finite. Its `steps` serve those."""

    left: Callable[[Dim], Memory]
    """A scaled row."""

    def _multiply(
        self, index: Sequence[Dim], rows: Sequence[Dim], panels: Sequence[Dim], turn: tuple[Dim, Dim] | None
    ) -> Sums:
        code = self.code
        lanes = self.tile.lanes
        depth = self.depth
        assert isinstance(depth, int)
        starts = [start for panel in panels for start in self._starts(index, panel)]
        totals = [[code.variable(code.literal(0, FLOAT32), lanes) for _ in starts] for _ in rows]
        sums = [total for row_totals in totals for total in row_totals]
        deep = DeepSums(sums, code.scratch(len(sums) * lanes, FLOAT32), _GROUP) if is_deep(depth, FLOAT32) else None
        lefts = list(map(self.left, rows))

        def plain(position: Dim) -> None:
            right = self._load(starts, position)
            for left, row_totals in zip(lefts, totals, strict=True):
                a = left.load(position)
                for total, b in zip(row_totals, right, strict=True):
                    total.set(code.multiply_add(a, b, total.get(), Factors.CROSSED))

        def crossed(position: Dim, sign: int) -> None:
            right = list(zip(self._load(starts, position), self._load(starts, position + 1), strict=True))
            for left, row_totals in zip(lefts, totals, strict=True):
                a0 = left.load(position)
                a1 = left.load(position + 1)
                for total, (b0, b1) in zip(row_totals, right, strict=True):
                    factors = (a0 + b1, a1 + b0) if sign > 0 else (b1 - a0, a1 - b0)
                    total.set(code.multiply_add(*factors, total.get(), Factors.CROSSED))

        with code.loop(depth // _GROUP) as group:
            if turn:
                self._prefetch_next_panel(starts[0], group * _GROUP, *turn, _GROUP)
            for step in np.flatnonzero(_SIGNS).tolist():
                crossed(group * _GROUP + step, _SIGNS[step])
                plain(group * _GROUP + step + 2)
            if deep:
                deep.step()
        with code.loop(depth, depth - depth % _GROUP) as position:
            plain(position)
        if deep:
            deep.finish()
        return totals

    def finish_rows(self, index: Sequence[Dim], start: Dim, count: Dim, panel: Dim, results: Memory) -> None:
        """Taking the surplus from an infinite sum would make NaN, so such a row is multiplied again, plainly."""
        code = self.code
        with code.loop(count) as row, code.when(self.left(start + row)[self.depth + IS_FINITE].equals(0)):
            (totals,) = super()._multiply(index, [start + row], [panel], None)
            for vector, total in enumerate(totals):
                results.store(row * self.tile.columns + vector * self.tile.lanes, total.get())
        super().finish_rows(index, start, count, panel, results)


def _product_type(scaled: Value, _panels: Value, *, columns: Dim, plan: Plan) -> TensorType:
    return TensorType((scaled.shape[0], columns), FLOAT32)


def _write_product(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    (scaled, panels) = node.inputs
    (_, depth, width) = panels.shape
    plan = node.params["plan"]

    def left(row: Dim) -> Memory:
        return reader.dense(scaled).shifted(row * scaled.shape[1])

    def steps(_: Sequence[Dim], rows: Sequence[Dim]) -> Steps:
        with code.loop(depth) as position:
            yield position, [partial(left(row).load, position) for row in rows]

    _CrossedProduct(
        code,
        plan.tile,
        scaled.shape[0],
        node.params["columns"],
        depth,
        panels=reader.dense(panels),
        first_panel=lambda _: 0,
        finish=lambda _, row, column, result: reader.finish((row, column), result),
        steps=steps,
        stored_width=width,
        residuals=reader.residuals,
        is_wide=reader.gains_by_wide_vectors,
        left=left,
    ).write((), plan)


CROSSED_GEMM = KernelPrimitive(
    "crossed_gemm", _product_type, template=Template(_write_product, (Need.DENSE,), has_epilogue=True)
)
"""(scaled rows, packed weights)"""

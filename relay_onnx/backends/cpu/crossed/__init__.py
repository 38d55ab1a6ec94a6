"""Products by weights in which one multiplication does the work of two: Winograd's inner product of 1968.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms are the surplus, which is summed once for each row and each column. AMD's cores have adders beside
their multipliers, which a plain product leaves idle. A result still depends on its own row and column alone. Factors of
unlike sizes would round each other away, so both are first scaled to about 1, by powers of two.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_onnx.backends.cpu.crossed.balance import Balanced, balance
from relay_onnx.backends.cpu.crossed.kernels import CROSSED_GEMM, SCALE, SCALED_ROWS, SURPLUS, signs
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import Planner
from relay_onnx.backends.cpu.tiles import pack
from relay_onnx.backends.narrow import at_own_width
from relay_onnx.core import Dim, Shape, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64
from relay_onnx.core.primitive import folding_everything

_LEAST_ROWS = 12
"""Fewer wait for the weights."""

_LEAST_OPEN_WEIGHTS = 1 << 16
"""An open number of rows may be 1, which then must not notice one more kernel."""

_LEAST_CHANNELS = 16
_LEAST_DEPTH = 96

_LEAST_COLUMNS = 128
"""With fewer, scaling the rows costs more than it saves. Twice as many must pay for rows that leave the cache."""

_MOST_CACHED_BYTES = 4 << 20

_MOST_OVERLAP = 3
"""Each window is stored as a row, so an image takes so many times its memory."""


def gains(rows: Dim, weights: Shape, strides: Sequence[int] = ()) -> bool:
    """Whether crossing is faster where there are idle adders. The weights are [*kernel, channels, columns]."""
    if not _is_possible(rows, weights, strides):
        return False
    depth = dims.product(weights[:-1])
    is_cached = dims.le(4 * rows * depth, _MOST_CACHED_BYTES)
    has_rows = isinstance(rows, int) or dims.le(_LEAST_OPEN_WEIGHTS, dims.product(weights))
    return has_rows and dims.le(_LEAST_DEPTH, depth) and dims.le(_LEAST_COLUMNS * (1 if is_cached else 2), weights[-1])


def _is_possible(rows: Dim, weights: Shape, strides: Sequence[int]) -> bool:
    *kernel, channels, columns = weights
    is_large = dims.is_static(weights) and dims.le(_LEAST_CHANNELS, dims.minimum(channels, columns))
    is_compact = dims.le(dims.product(kernel), _MOST_OVERLAP * math.prod(strides))
    return is_large and is_compact and not dims.le(rows, _LEAST_ROWS - 1)


def multiply(
    x: Value, w: Value, rows: Shape, planner: Planner, plainly: Callable[[Value, Value], Value], **geometry: Any
) -> Value:
    """A channels-last image by weights of [*kernel, channels, columns], crossed where that gains and else `plainly`.

    The result is [*rows, columns].
    """
    sizes = (dims.product(rows), w.shape, geometry["strides"])
    if w.const is None or not _is_possible(*sizes) or at_own_width(w, planner.storage.has_float16) is not w:
        return plainly(x, w)
    # A tuning record for a plain product's tile asks for that product.
    usual = gains(*sizes) and planner.isa.has_idle_adders and "tile" not in planner.knobs.wanted
    is_crossed = bool(planner.isa.microkernel(Factors.CROSSED)) and planner.knobs.switch("crossed", usual)
    balanced = balance(w.const) if is_crossed or (planner.storage.is_balanced and gains(*sizes)) else None
    if balanced is None:
        return plainly(x, w)
    if is_crossed:
        return _crossed(x, balanced, rows, planner, **geometry)
    if balanced.row_scales is not None:
        x *= ops.constant(balanced.row_scales)
    return plainly(x, ops.constant(balanced.weights)) * ops.constant(balanced.column_scales)


def _crossed(x: Value, balanced: Balanced, rows: Shape, planner: Planner, **geometry: Any) -> Value:
    *kernel, _, columns = balanced.weights.shape
    weights = balanced.weights.reshape(-1, columns)
    depth = len(weights)
    pairs = signs(depth)
    scales = [] if balanced.row_scales is None else [ops.constant(balanced.row_scales)]
    scaled = SCALED_ROWS(x, ops.constant(pairs), *scales, rows=rows, kernel=tuple(kernel), **geometry)

    plan = planner.product_by_weights(dims.product(rows), weights, Factors.CROSSED)
    stored = ops.constant(weights)
    with folding_everything():
        panels = pack(stored, planner.storage.panel_width(plan.tile, stored))
    sums = CROSSED_GEMM(scaled, panels, columns=columns, plan=plan)

    firsts = np.flatnonzero(pairs)
    column_surplus = np.einsum("r,rc->c", pairs[firsts], weights[firsts] * weights[firsts + 1], dtype=FLOAT64)
    row_surplus, row_scales = (ops.window(scaled, 1, depth + place, 1) for place in (SURPLUS, SCALE))
    products = sums - row_surplus - ops.constant(column_surplus, FLOAT32)
    return (products * (row_scales * ops.constant(balanced.column_scales))).reshape(*rows, columns)

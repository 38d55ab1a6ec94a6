"""Products of 8-bit integers, exact in int32.

A word holds four bytes on a CPU with VNNI, dotprod or i8mm, and otherwise two int16s, which cannot saturate as AVX2's
bytes do. Where a library is for both, the weights are stored as bytes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_onnx.backends.cpu import conv
from relay_onnx.backends.cpu.gemm import gemm
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import CpuOptions, Planner
from relay_onnx.backends.cpu.products import depthwise
from relay_onnx.backends.cpu.tiles import as_words
from relay_onnx.core import Node, Shape, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT32, DType
from relay_onnx.core.rewrite import as_constant
from relay_onnx.passes.layout import channels_first, channels_last, channels_last_shape


def lower_matmul(options: CpuOptions, _node: Node, inputs: Sequence[Value]) -> Value:
    a, b, a_zero, b_zero = inputs
    left = ops.centred(a, a_zero)
    right = as_constant(ops.centred(b, b_zero))
    with options.planning("matmul", left, right) as planner:
        shift = _shift_to_int8(right) if planner.storage.has_int8 and a_zero.size == 1 else None
        if shift is None:
            return gemm(as_words(left, -1, INT16), as_words(right, -2, INT16), planner, Factors.INT16)
        quads = as_words(right - shift, -2, INT8)
        if not (factors := planner.isa.byte_factors()):
            product = gemm(_pairs_for_quads(left), quads, planner, Factors.INT16_BY_INT8)
            return product + shift * ops.reduce("sum", left, -1, keepdims=True) if shift else product
        # Both are shifted into the ranges that the instruction takes, and the product is corrected afterwards.
        stored = _as_left(a, factors)
        product = gemm(as_words(stored, -1, stored.dtype), quads, planner, factors)
        product -= _as_left(a_zero, factors).reshape().astype(INT32) * ops.reduce("sum", right, -2, keepdims=True)
        return product + shift * ops.reduce("sum", stored.astype(INT32), -1, keepdims=True) if shift else product


def lower_conv(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    x, w, x_zero, w_zero = inputs
    w = as_constant(ops.centred(w, ops.along(w_zero, 0, w.rank)))
    shape = channels_last_shape(node.output.shape)
    with options.planning("conv", ops.centred(x, x_zero), w, **node.params) as planner:
        return channels_first(_convolve(channels_last(x), x_zero, w, shape, planner, **node.params))


def _convolve(
    x: Value, zero: Value, w: Value, shape: Shape, planner: Planner, *, groups: int, **geometry: Any
) -> Value:
    """x and `shape` are channels-last, and the weights are centred."""

    def pixels(x: Value, dtype: DType | None) -> Value:
        grouped = x.reshape(*x.shape[:-1], groups, w.shape[1])
        words = as_words(grouped, -1, dtype) if dtype is not None else _pairs_for_quads(grouped)
        return words.reshape(*x.shape[:-1], groups * words.shape[-1])

    if w.shape[:2] == (groups, 1):
        # Floats multiply faster, and hold the sum of so few products of narrow integers exactly.
        dtype = FLOAT32 if dims.le(dims.product(w.shape[2:]) * 255**2, 2**24) else INT32
        return depthwise(ops.centred(x, zero).astype(dtype), w.astype(dtype), shape, planner, **geometry).astype(INT32)
    geometry["groups"] = groups
    if not planner.storage.has_int8 or _shift_to_int8(w) != 0:
        return conv.conv(
            pixels(ops.centred(x, zero), INT16), as_words(w, 1, INT16), shape, planner, Factors.INT16, **geometry
        )
    if not (factors := planner.isa.byte_factors()):
        left = pixels(ops.centred(x, zero), None)
        return conv.conv(left, as_words(w, 1, INT8), shape, planner, Factors.INT16_BY_INT8, **geometry)
    zero = _as_left(zero, factors)
    four_zeros = ops.bitcast((zero.astype(INT32) & 255).astype(UINT32) * 0x01010101, INT32)
    left = pixels(_as_left(x, factors), zero.dtype)
    product = conv.conv(left, as_words(w, 1, INT8), shape, planner, factors, four_zeros, **geometry)
    return product - zero.astype(INT32) * ops.reduce("sum", w, range(1, w.rank))


def _pairs_for_quads(x: Value) -> Value:
    return as_words(ops.pad(x, [(0, -x.shape[-1] % 4)]), -1, INT16)


def _as_left(x: Value, factors: Factors) -> Value:
    """Shifting a tensor and its zero point alike changes no difference."""
    dtype, shift = (UINT8, 128) if factors is Factors.INT8 else (INT8, -128)
    return x if x.dtype == dtype else (x.astype(INT32) + shift).astype(dtype)


def _shift_to_int8(weights: Value) -> int | None:
    """What to take from constant weights so that they fit, if anything can."""
    if weights.const is None or weights.size == 0 or np.ptp(weights.const) > 255:
        return None
    return max(int(weights.const.max()) - 127, 0) + min(int(weights.const.min()) + 128, 0)

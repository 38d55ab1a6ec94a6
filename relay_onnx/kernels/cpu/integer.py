"""Products of 8-bit integers, exact in int32.

Neighbours along the depth share a word, so that the float32 kernels serve with another multiply-add: four bytes to a
word on a CPU with VNNI, and otherwise two int16s, which cannot saturate as the byte instructions of AVX2 do.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_onnx.core import Node, Shape, Value, ops
from relay_onnx.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT32, DType
from relay_onnx.core.primitive import folding_everything
from relay_onnx.kernels.cpu import conv
from relay_onnx.kernels.cpu.gemm import gemm
from relay_onnx.kernels.cpu.plans import Planner
from relay_onnx.kernels.fusion import WORDS

_MAX_DEPTH = 2**31 // 255**2
"""More products than this could overflow, which they would not in floats."""


def _bytes_of(x: Value) -> Value | None:
    cast = x.made_by("cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype in (INT8, UINT8) else None


def is_narrow(x: Value) -> bool:
    """Whether an int32 value is certain to hold bytes, or differences of bytes."""
    if x.dtype != INT32:
        return False
    if x.const is not None:
        return x.const.size > 0 and x.const.min() >= -255 and x.const.max() <= 255
    if difference := x.made_by("sub"):
        return all(_bytes_of(v) is not None or (v.const is not None and is_narrow(v)) for v in difference.inputs)
    if view := x.made_by("reshape", "transpose"):
        return is_narrow(view.inputs[0])
    return _bytes_of(x) is not None


def _words(x: Value, axis: int, dtype: DType) -> Value:
    """The axis, padded with zeros, in words of `dtype`s."""
    group = 4 // dtype.itemsize
    with folding_everything():
        narrow = ops.pad(ops.moveaxis(x, axis, -1).astype(dtype), [(0, -x.shape[axis] % group)])
        return ops.moveaxis(WORDS(narrow), -1, axis)


def _unsigned(x: Value) -> tuple[Value, Value] | None:
    """uint8s and an int32 scalar, if x is their difference."""
    if view := x.made_by("reshape", "transpose"):
        found = _unsigned(view.inputs[0])
        return found and (view.op(found[0], **view.params), found[1])
    difference = x.made_by("sub")
    quantised, zero = difference.inputs if difference else (x, ops.constant(0, INT32))
    stored = _bytes_of(quantised)
    if stored is None or zero.size != 1 or stored.shape != x.shape:
        return None
    return (
        (stored, zero.reshape()) if stored.dtype == UINT8 else ((quantised + 128).astype(UINT8), zero.reshape() + 128)
    )


def _shift_to_int8(weights: Value) -> int | None:
    """What to take from constant weights so that they fit, if anything can."""
    if weights.const is None or np.ptp(weights.const) > 255:
        return None
    return max(int(weights.const.max()) - 127, 0) + min(int(weights.const.min()) + 128, 0)


def matmul(a: Value, b: Value, planner: Planner) -> Value:
    """Both operands are narrow."""
    shift = _shift_to_int8(b) if planner.machine.quad_product else None
    if shift is None or (found := _unsigned(a)) is None:
        return gemm(_words(a, -1, INT16), _words(b, -2, INT16), planner, 2)
    # The instruction takes uint8 by int8, so both are shifted into range and the product is corrected afterwards.
    stored, zero = found
    product = gemm(_words(stored, -1, UINT8), _words(b - shift, -2, INT8), planner, 4)
    product -= zero * ops.reduce("sum", b, -2, keepdims=True)
    return product + shift * ops.reduce("sum", stored.astype(INT32), -1, keepdims=True) if shift else product


def convolve(x: Value, w: Value, shape: Shape, planner: Planner, *, groups: int, **geometry: Any) -> Value:
    """Both operands are narrow. x and `shape` are channels-last."""

    def pixels(x: Value, dtype: DType) -> Value:
        words = _words(x.reshape(*x.shape[:-1], groups, w.shape[1]), -1, dtype)
        return words.reshape(*x.shape[:-1], groups * words.shape[-1])

    found = _unsigned(x) if planner.machine.quad_product and _shift_to_int8(w) == 0 else None
    if found is None or not _fits_uint8(found[1]):
        return conv.conv(pixels(x, INT16), _words(w, 1, INT16), shape, planner, 2, groups=groups, **geometry)
    stored, zero = found
    four_zeros = ops.bitcast(zero.astype(UINT32) * 0x01010101, INT32)
    product = conv.conv(
        pixels(stored, UINT8), _words(w, 1, INT8), shape, planner, 4, four_zeros, groups=groups, **geometry
    )
    return product - zero * ops.reduce("sum", w, range(1, w.rank))


def _fits_uint8(zero: Value) -> bool:
    if zero.const is not None:
        return 0 <= int(zero.const) <= 255
    shifted = zero.made_by("add")
    stored = _bytes_of(shifted.inputs[0] if shifted else zero)
    return stored is not None and stored.dtype == (INT8 if shifted else UINT8)


def from_dequantized(node: Node, inputs: Sequence[Value]) -> Value | None:
    """A rewrite rule: a product of dequantised operands becomes a product of their integers, and then a scale."""
    if node.op not in (ops.MATMUL, ops.CONV) or not (parts := _integers(inputs[0])) or parts[1].size != 1:
        return None
    (x, x_scale), (w, w_scale) = parts, _integers(inputs[1]) or (None, None)
    if w is None or w_scale is None or w.const is None:
        return None
    summed = range(1, w.rank) if node.op is ops.CONV else [w.rank - 2]
    if (
        any(w_scale.shape[axis] != 1 for axis in summed)
        or math.prod(w.const.shape[axis] for axis in summed) > _MAX_DEPTH
    ):
        return None
    if node.op is ops.CONV:
        if w.shape[1] == 1:  # a stencil, which gains nothing
            return None
        w_scale = ops.moveaxis(w_scale, 0, 1)
    return node.op(x, w, **node.params).astype(FLOAT32) * (x_scale.reshape() * w_scale)


def _integers(x: Value) -> tuple[Value, Value] | None:
    """Narrow integers and a scale of the same rank, if x is their product."""
    if x.node and x.node.op is ops.dequantize:
        stored, scale, zero = x.node.inputs
        scale, zero = (ops.along(part, x.node.params["axis"], x.rank) for part in (scale, zero))
        return ops.centred(stored, zero), scale.reshape(*[1] * (x.rank - scale.rank), *scale.shape)
    view = x.made_by("reshape", "transpose")
    if not view or not (found := _integers(view.inputs[0])):
        return None
    if view.op is ops.TRANSPOSE:
        return view.op(found[0], **view.params), view.op(found[1], **view.params)
    return (view.op(found[0], **view.params), found[1].reshape(*[1] * x.rank)) if found[1].size == 1 else None

"""Products of 8-bit integers, exact in int32.

Neighbours along the depth share a word, so that the float32 kernels serve with another multiply-add: four bytes to a
word on a CPU with VNNI, and otherwise two int16s, which cannot saturate as the byte instructions of AVX2 do.
"""

from typing import Any

import numpy as np

from relay_onnx.core import Shape, Value, ops
from relay_onnx.core.dtypes import INT8, INT16, INT32, UINT8, DType
from relay_onnx.core.primitive import folding_everything
from relay_onnx.kernels.cpu import conv
from relay_onnx.kernels.cpu.gemm import gemm
from relay_onnx.kernels.cpu.plans import Planner
from relay_onnx.kernels.fusion import WORDS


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


def matmul(a: Value, b: Value, planner: Planner) -> Value:
    """Both operands are narrow."""
    difference = a.made_by("sub")
    quantised, zero = difference.inputs if difference else (a, ops.constant(0, INT32))
    stored = _bytes_of(quantised)
    if not planner.machine.quad_product or stored is None or zero.size != 1 or b.const is None or np.ptp(b.const) > 255:
        return gemm(_words(a, -1, INT16), _words(b, -2, INT16), planner, 2)
    # The instruction takes uint8 by int8, so both are shifted into range and the product is corrected afterwards.
    if stored.dtype == INT8:
        quantised, zero = quantised + 128, zero + 128
    shift = max(int(b.const.max()) - 127, 0) + min(int(b.const.min()) + 128, 0)
    product = gemm(_words(quantised, -1, UINT8), _words(b - shift, -2, INT8), planner, 4)
    product -= zero * ops.reduce("sum", b, -2, keepdims=True)
    return product + shift * ops.reduce("sum", quantised, -1, keepdims=True) if shift else product


def convolve(x: Value, w: Value, shape: Shape, planner: Planner, *, groups: int, **geometry: Any) -> Value:
    """Both operands are narrow. x and `shape` are channels-last."""
    words = _words(x.reshape(*x.shape[:-1], groups, w.shape[1]), -1, INT16)
    words = words.reshape(*x.shape[:-1], groups * words.shape[-1])
    return conv.conv(words, _words(w, 1, INT16), shape, planner, 2, groups=groups, **geometry)

"""Arithmetic on 8-bit integers that stays whole, because backends have kernels for it.

Quantised tensors are int8 or uint8, and a zero point has the dtype of its tensor. Scales and real values are float32.
"""

from typing import Any

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import FLOAT32, INT32, DType
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import minimum, rint, where
from relay_onnx.core.ops.linalg import MATMUL, matched_matrices, matmul
from relay_onnx.core.ops.shape import conform, squeeze
from relay_onnx.core.ops.windows import CONV, Ints, Pads, conv_geometry
from relay_onnx.core.primitive import composite
from relay_onnx.errors import ModelError


def is_byte(dtype: DType) -> bool:
    return dtype in (dtypes.INT8, dtypes.UINT8)


def along(parameter: Value, axis: int, rank: int) -> Value:
    """A scalar as it is, or a vector shaped to broadcast along one axis."""
    return parameter.reshape(parameter.size, *[1] * (rank - axis - 1)) if parameter.rank else parameter


def saturate(x: Value, dtype: DType) -> Value:
    """Whole floats as integers of up to 16 bits, clamped to their range. NaN gives the least, as in onnxruntime."""
    low, high = dtypes.extremes(dtype)
    return where(x > low, minimum(x, high), low).astype(dtype)


def centred(x: Value, zero: Value) -> Value:
    return x.astype(INT32) - zero.astype(INT32)


@composite(lambda x, scale, zero, axis: TensorType(x.shape, zero.dtype))
def quantize(x: Value, scale: Value, zero: Value, *, axis: int) -> Value:
    """The scale and the zero point are both scalars, with axis 0, or both vectors as long as the non-negative axis."""
    return saturate(rint(x / along(scale, axis, x.rank)) + along(zero, axis, x.rank).astype(FLOAT32), zero.dtype)


@composite(lambda x, scale, zero, axis: TensorType(x.shape, FLOAT32), folds=False)
def dequantize(x: Value, scale: Value, zero: Value, *, axis: int) -> Value:
    """The operands are shaped as for `quantize`."""
    return centred(x, along(zero, axis, x.rank)).astype(FLOAT32) * along(scale, axis, x.rank)


def _int32(like: TensorType) -> TensorType:
    return TensorType(like.shape, INT32)


@composite(lambda a, b, a_zero, b_zero: _int32(MATMUL.result_type(a, b)))
def _integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    return matmul(centred(a, a_zero), centred(b, b_zero))


INTEGER_MATMUL = _integer_matmul
"""The matrices are shaped as for MATMUL. Each zero point broadcasts to its matrix."""


def integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    """(a - a_zero) @ (b - b_zero) in int32. Each zero point broadcasts to its matrix."""
    a_zero = conform(a_zero, a.shape)
    b_zero = conform(b_zero, b.shape)
    if not (is_byte(a.dtype) and is_byte(b.dtype)) or 0 in (a.shape[-1], b.shape[-2]) or 0 in (a.rank, b.rank):
        return matmul(centred(a, a_zero), centred(b, b_zero))
    if b.rank == 1:
        return squeeze(integer_matmul(a, b[:, None], a_zero, b_zero[..., None] if b_zero.rank else b_zero), -1)
    if a.rank == 1:
        return squeeze(integer_matmul(a[None], b, a_zero, b_zero), -2)
    a, b = matched_matrices(a, b)
    return INTEGER_MATMUL(a, b, conform(a_zero, a.shape), conform(b_zero, b.shape))


@composite(lambda x, w, x_zero, w_zero, **geometry: _int32(CONV.result_type(x, w, **geometry)))
def _integer_conv(x: Value, w: Value, x_zero: Value, w_zero: Value, **geometry: Any) -> Value:
    return CONV(centred(x, x_zero), centred(w, along(w_zero, 0, w.rank)), **geometry)


INTEGER_CONV = _integer_conv
"""Takes CONV's parameters, and pads with the scalar `x_zero`. `w_zero` is a scalar, or a vector over the filters."""


def integer_conv(
    x: Value, w: Value, x_zero: Value, w_zero: Value, strides: Ints, pads: Pads, dilations: Ints, groups: int = 1
) -> Value:
    """The convolution of x - x_zero by w - w_zero, in int32."""
    if not (is_byte(x.dtype) and is_byte(w.dtype)):
        raise ModelError(f"cannot convolve {x.type} with the weights {w.type} as 8-bit integers")
    x, geometry = conv_geometry(x, w, strides, pads, dilations, groups)
    w_zero = w_zero.reshape() if w_zero.size == 1 else w_zero.reshape(w.shape[0])
    return INTEGER_CONV(x, w, x_zero.reshape(), w_zero, **geometry)

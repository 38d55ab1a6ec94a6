"""Linear quantisation, and the products of quantised tensors."""

from typing import Any

import ml_dtypes
import numpy as np

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType
from relay_onnx.core.ops import emulated
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.ops.geometry import per_channel, place, spatial_sizes
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of


def zero_point(zero: Value | None, dtype: DType) -> Value:
    if zero is not None and zero.dtype != dtype:
        raise ModelError(f"a zero point must be {dtype.name} like its tensor, but is {zero.dtype.name}")
    return ops.constant(0, dtype) if zero is None else simplest(zero)


def simplest(parameter: Value) -> Value:
    """A scale or zero point of one element is per-tensor, whatever its rank."""
    return parameter.reshape() if parameter.size == 1 else parameter


def _per_axis(x: Value, scale: Value, zero: Value, axis: int) -> tuple[Value, Value, int]:
    """The scale and the zero point as two scalars or two vectors, and the axis that they run along."""
    if scale.rank == zero.rank == 0:
        return scale, zero, 0
    if max(scale.rank, zero.rank) > 1:
        raise ModelError(f"without a block_size the scale must be a scalar or a vector, but is {scale.type}")
    axis = ops.axis_of(axis, x.rank) if x.rank > 1 else 0
    return ops.broadcast_to(scale, x.shape[axis:][:1]), ops.broadcast_to(zero, x.shape[axis:][:1]), axis


def _per_block(x: Value, parameter: Value, axis: int, block_size: int) -> Value:
    if parameter.rank == 0:
        return parameter
    if parameter.rank != x.rank or block_size < 0:
        raise ModelError(f"{parameter.type} cannot describe blocks of {block_size} in {x.type}")
    axis = ops.axis_of(axis, x.rank)
    ops.require_equal(parameter.shape[axis], dims.ceildiv(x.shape[axis], block_size), "the scales and the blocks")
    return ops.conform(ops.take(parameter, ops.iota(x.shape[axis]) / block_size, axis), x.shape)


def _per_element(x: Value, scale: Value, zero: Value, axis: int, block_size: int) -> tuple[Value, Value]:
    """The scale and the zero point, shaped to broadcast with x."""
    if block_size:
        return _per_block(x, scale, axis, block_size), _per_block(x, zero, axis, block_size)
    scale, zero, axis = _per_axis(x, scale, zero, axis)
    return ops.along(scale, axis, x.rank), ops.along(zero, axis, x.rank)


def _quantized(x: Value, scale: Value, zero: Value, axis: int = 0, block_size: int = 0, saturate: int = 1) -> Value:
    """The division is done in the dtype that x and the scale share."""
    if ops.is_byte(zero.dtype) and x.dtype == FLOAT32 and not (block_size and scale.rank):
        scale, zero, axis = _per_axis(x, scale, zero, axis)
        return ops.quantize(x, scale, zero, axis=axis)
    scale, offset = _per_element(x, scale, zero.astype(FLOAT32), axis, block_size)
    steps = x / scale
    if dtypes.is_integer(zero.dtype):
        return ops.saturate(ops.rint(steps).astype(FLOAT32) + offset, zero.dtype)
    steps = steps.astype(FLOAT32)
    shifted = ops.where(ops.equal(offset, 0), steps, steps + offset)  # adding 0 would lose the sign of -0
    return emulated.convert(shifted, zero.dtype, saturate=bool(saturate))


def quantized(x: Value, scale: Value, zero: Value) -> Value:
    """Per-tensor quantisation of float32 to the type of the zero point."""
    return _quantized(x, scale.reshape().astype(FLOAT32), zero.reshape())


def dequantized(x: Value, scale: Value, zero: Value | None, axis: int = 0, block_size: int = 0) -> Value:
    """As float32."""
    scale = simplest(scale).astype(FLOAT32)
    zero = zero_point(zero, x.dtype)
    if ops.is_byte(x.dtype) and not (block_size and scale.rank):
        scale, zero, axis = _per_axis(x, scale, zero, axis)
        return ops.dequantize(x, scale, zero, axis=axis)
    wide = INT32 if dtypes.is_integer(x.dtype) else FLOAT32
    scale, zero = _per_element(x, scale, zero.astype(wide), axis, block_size)
    return (x.astype(wide) - zero).astype(FLOAT32) * scale


def requantized(total: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """A sum of products, each unit of which is worth `scale`, as the output's type. It rounds as onnxruntime does."""
    return quantized(total.astype(FLOAT32) * (scale / y_scale.reshape()), ops.constant(1.0), y_zero)


@converter("QuantizeLinear", widen=False)
@converter("QuantizeLinear", domain="com.microsoft", widen=False)
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    node: NodeInfo,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    if dtype.itemsize > 2:
        raise ModelError(f"cannot quantise to {dtype.name}")
    # Opset 23 is the first to say that the scale's type is that of the division. Before it, onnxruntime uses float32.
    working = dtype_of(precision) if precision else scale.dtype if node.opset >= 23 else FLOAT32
    if working != FLOAT64 and not dtypes.is_half(working):
        working = FLOAT32
    x = x.astype(working)
    scale = simplest(scale).astype(working)
    return _quantized(x, scale, zero_point(zero, dtype), axis, block_size, saturate)


@converter("DequantizeLinear", widen=False)
@converter("DequantizeLinear", domain="com.microsoft", widen=False)
def dequantize_linear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype if dtypes.is_half(scale.dtype) else FLOAT32
    if block_size > 0 and (weights := _in_packed_blocks(x, scale, zero, axis, block_size)) is not None:
        return ops.narrowed(weights, dtype)
    return dequantized(x, scale, zero, axis, block_size).astype(dtype)


def _in_packed_blocks(x: Value, scale: Value, zero: Value | None, axis: int, block: int) -> Value | None:
    """A constant matrix of narrow integers, dequantised from codes that a product or a lookup can read as they are."""
    if x.const is None or x.size == 0 or (x.rank, scale.rank) != (2, 2) or not dtypes.is_integer(x.dtype):
        return None
    axis = ops.axis_of(axis, x.rank)
    info = ml_dtypes.iinfo(x.dtype)
    zero = zero_point(zero, x.dtype)
    depth = x.const.shape[axis]
    blocks = ops.replaced(x.shape, axis, dims.ceildiv(depth, block))
    if (
        info.bits > 8
        or block * info.bits % 8
        or block > depth
        or scale.shape != blocks
        or zero.shape not in (blocks, ())
    ):
        return None
    unsigned = (x.const.view(UINT8) ^ -info.min) & (2**info.bits - 1)
    unsigned = np.pad(unsigned, [(0, -depth % block * (other == axis)) for other in range(2)])
    places = np.moveaxis(unsigned, axis, 0).reshape(-1, 8 // info.bits, unsigned.shape[1 - axis])
    codes = np.bitwise_or.reduce(places << np.arange(0, 8, info.bits, dtype=UINT8)[:, None], axis=1)
    zeros = (zero.astype(INT32) - info.min).astype(UINT8)
    scales, zeros = (p.T if axis == 0 and p.rank else p for p in (scale.astype(FLOAT32), zeros))
    weights = ops.dequantize_blocks(ops.constant(codes.T), scales, zeros, bits=info.bits, block=block, depth=depth)
    return weights.T if axis == 0 else weights


@converter("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    low = ops.minimum(ops.reduce("min", x), 0)
    high = ops.maximum(ops.reduce("max", x), 0)
    scale = ops.where(ops.equal(high, low), 1, (high - low) / 255)
    zero = ops.saturate(ops.rint(-low / scale), UINT8)
    return quantized(x, scale, zero), scale, zero


def per_row(parameter: Value) -> Value:
    """The scale or zero point of a product's left matrix, where a vector runs down the rows."""
    parameter = simplest(parameter)
    return parameter[:, None] if parameter.rank == 1 else parameter


@converter("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return ops.integer_matmul(a, b, per_row(zero_point(a_zero, a.dtype)), zero_point(b_zero, b.dtype))


@converter("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    if dtypes.is_integer(a.dtype) and dtypes.is_integer(b.dtype):
        total = matmul_integer(a, b, a_zero, b_zero)
    else:
        operands = ((a, per_row(a_zero)), (b, simplest(b_zero)))
        total = ops.matmul(*(x.astype(FLOAT32) - ops.conform(zero, x.shape).astype(FLOAT32) for x, zero in operands))
    scale = per_row(a_scale) * simplest(b_scale)
    if b.rank == 1 and scale.rank:
        scale = ops.squeeze(scale, -1)
    return requantized(total, ops.conform(scale, total.shape), y_scale, y_zero)


@converter("ConvInteger")
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, group: int, **placement: Any
) -> Value:
    x_zero = zero_point(x_zero, x.dtype)
    w_zero = zero_point(w_zero, w.dtype)
    return ops.integer_conv(x, w, x_zero, w_zero, *place(spatial_sizes(x), w.shape[2:], **placement), group)


@converter("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    group: int,
    **placement: Any,
) -> Value:
    total = conv_integer(x, w, x_zero, w_zero, group=group, **placement)
    if bias is not None:
        total += per_channel(bias, total, "the bias")
    scale = simplest(x_scale.reshape() * w_scale)
    return requantized(total, per_channel(scale, total, "the weights' scale") if scale.rank else scale, y_scale, y_zero)

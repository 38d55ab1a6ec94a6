"""The quantised operators of com.microsoft, which onnxruntime's quantiser writes."""

from collections.abc import Callable
from typing import Any

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import FLOAT32, INT32, UINT16, UINT32
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.ops.pooling import average_pool, global_average_pool, max_pool
from relay_onnx.importer.ops.quantization import (
    dequantized,
    dynamic_quantize_linear,
    matmul_integer,
    qlinear_conv,
    quantized,
    requantized,
    simplest,
    zero_point,
)
from relay_onnx.importer.ops.softmax import softmax
from relay_onnx.importer.registry import converter

_DOMAIN = "com.microsoft"


def _on_reals(function: Callable[..., Value], *operands: Value | None) -> Value:
    """Each input comes with its scale and its optional zero point, and those of the output come last."""
    *inputs, y_scale, y_zero = [*operands, None] if len(operands) % 3 == 1 else operands
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    reals = [dequantized(_given(x), _given(scale), zero) for x, scale, zero in triples]
    return quantized(function(*reals), _given(y_scale), zero_point(y_zero, _given(inputs[0]).dtype))


def _given(operand: Value | None) -> Value:
    if operand is None:
        raise ModelError("only the zero points may be omitted")
    return operand


@converter("QLinearAdd", domain=_DOMAIN)
def qlinear_add(*operands: Value | None) -> Value:
    return _on_reals(lambda a, b: a + b, *operands)


@converter("QLinearMul", domain=_DOMAIN)
def qlinear_mul(*operands: Value | None) -> Value:
    return _on_reals(lambda a, b: a * b, *operands)


@converter("QLinearSigmoid", domain=_DOMAIN)
def qlinear_sigmoid(*operands: Value | None) -> Value:
    return _on_reals(ops.sigmoid, *operands)


@converter("QLinearLeakyRelu", domain=_DOMAIN)
def qlinear_leaky_relu(*operands: Value | None, alpha: float = 0.01) -> Value:
    return _on_reals(lambda x: ops.where(x < 0, alpha * x, x), *operands)


@converter("QLinearSoftmax", domain=_DOMAIN)
def qlinear_softmax(*operands: Value | None, opset: int, axis: int = -1) -> Value:
    x, x_scale, x_zero, y_scale, *y_zero = operands
    y_scale = 1 / ops.floor(1 / _given(y_scale))  # onnxruntime makes a probability of 1 a whole number of steps
    node = NodeInfo("Softmax", opset, (True,))
    return _on_reals(lambda x: softmax(x, axis=axis, node=node), x, x_scale, x_zero, y_scale, *y_zero)


@converter("QLinearConcat", domain=_DOMAIN)
def qlinear_concat(y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    return _on_reals(lambda *parts: ops.concat(parts, axis), *inputs, y_scale, y_zero)


@converter("QLinearWhere", domain=_DOMAIN)
def qlinear_where(condition: Value, *operands: Value | None) -> Value:
    return _on_reals(lambda x, y: ops.where(condition, x, y), *operands)


def _in_layout(function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    """Apply a function that wants channels first."""
    axis = -1 if channels_last else 1
    return ops.moveaxis(function(ops.moveaxis(x, axis, 1)), 1, axis)


@converter("QLinearConv", domain=_DOMAIN)
def qlinear_conv_in_layout(
    x: Value, *operands: Value, channels_last: int = 0, group: int = 1, **placement: Any
) -> Value:
    return _in_layout(lambda x: qlinear_conv(x, *operands, group=group, **placement), x, channels_last)


@converter("NhwcMaxPool", domain=_DOMAIN)
def nhwc_max_pool(x: Value, *, kernel_shape: list[int], node: NodeInfo, **rest: Any) -> Value:
    return _in_layout(lambda x: max_pool(x, kernel_shape=kernel_shape, node=node, **rest)[0], x, channels_last=1)


def _pooled(pool: Callable[[Value], Value], channels_last: int, *operands: Value | None) -> Value:
    return _on_reals(lambda x: _in_layout(pool, x, channels_last), *operands)


@converter("QLinearAveragePool", domain=_DOMAIN)
def qlinear_average_pool(
    *operands: Value | None, kernel_shape: list[int], channels_last: int = 0, **rest: Any
) -> Value:
    return _pooled(lambda x: average_pool(x, kernel_shape=kernel_shape, **rest), channels_last, *operands)


@converter("QLinearGlobalAveragePool", domain=_DOMAIN)
def qlinear_global_average_pool(*operands: Value | None, channels_last: int = 0) -> Value:
    return _pooled(global_average_pool, channels_last, *operands)


@converter("MatMulInteger16", domain=_DOMAIN)
def matmul_integer16(a: Value, b: Value) -> Value:
    dtype = UINT32 if a.dtype == b.dtype == UINT16 else INT32
    return a.astype(dtype) @ b.astype(dtype)


@converter("QGemm", domain=_DOMAIN)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    total = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    if c is not None:
        total += ops.conform(c, total.shape)
    scale = ops.conform(alpha * a_scale.reshape() * simplest(b_scale), total.shape)
    if y_scale is None:
        return total.astype(FLOAT32) * scale
    return requantized(total, scale, y_scale, zero_point(y_zero, a.dtype if y_zero is None else y_zero.dtype))


@converter("MatMulIntegerToFloat", domain=_DOMAIN)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32) * (simplest(a_scale) * simplest(b_scale))
    return y if bias is None else y + bias


@converter("DynamicQuantizeMatMul", domain=_DOMAIN)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)

"""Activation functions."""

import math

import ml_dtypes

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.maths import in_floats, log1p
from relay_onnx.importer.registry import converter


@converter("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x) if dtypes.is_float(x.dtype) else ops.maximum(x, 0)


@converter("Clip", widen=False)
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    """An omitted bound is the type's last finite value, so it still clips an infinity."""
    is_float = dtypes.is_float(x.dtype)
    limits = ml_dtypes.finfo(x.dtype) if is_float else ml_dtypes.iinfo(x.dtype)
    wide = ops.widened(x)
    defaults = [limits.min, limits.max]
    if x.dtype == dtypes.FLOAT16:  # between nodes it may be finite past its type's limits, and must stay so
        for bound, infinity, limit in zip((min, max), (-math.inf, math.inf), defaults, strict=True):
            wide = ops.where(ops.equal(wide, infinity), float(limit), wide) if bound is None else wide
        defaults = [-math.inf, math.inf]
    low, high = (
        ops.constant(default, wide.dtype) if bound is None else bound.reshape().astype(wide.dtype)
        for bound, default in zip((min, max), defaults, strict=True)
    )
    if is_float:  # as in onnxruntime, a bound of NaN bounds nothing
        low = ops.where(ops.isnan(low), -math.inf, low)
        high = ops.where(ops.isnan(high), math.inf, high)
    if is_float and low.const is not None and high.const is not None:
        if low.const == -math.inf and high.const == math.inf:
            return ops.narrowed(wide, x.dtype)
        return ops.narrowed(ops.clip(wide, low=float(low.const), high=float(high.const)), x.dtype)
    if is_float or min is not None:
        wide = ops.maximum(wide, low)
    if is_float or max is not None:
        wide = ops.minimum(wide, high)
    return ops.narrowed(wide, x.dtype)


@converter("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return ops.where(x < 0, alpha * x, x)


@converter("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x < 0, ops.conform(slope, x.shape) * x, x)


@converter("PRelu", until=7)
def prelu_per_channel(x: Value, slope: Value) -> Value:
    is_per_channel = slope.rank == 1 and x.rank > 2
    return prelu(x, slope.reshape(slope.size, *[1] * (x.rank - 2)) if is_per_channel else slope)


@converter("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float) -> Value:
    return ops.where(x > alpha, x, 0)


@converter("Shrink")
def shrink(x: Value, *, bias: float, lambd: float) -> Value:
    return in_floats(lambda x: ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)), x)


@converter("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    return ops.where(x < 0, alpha * (ops.exp(x) - 1), x)


@converter("Selu")
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return gamma * elu(x, alpha=alpha)


@converter("Celu")
def celu(x: Value, *, alpha: float) -> Value:
    return ops.where(x < 0, alpha * (ops.exp(x / alpha) - 1), x)


@converter("Sigmoid")
def sigmoid(x: Value) -> Value:
    return ops.sigmoid(x)


@converter("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.clip(alpha * x + beta, low=0.0, high=1.0)


@converter("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@converter("Swish")
def swish(x: Value, *, alpha: float) -> Value:
    return x * ops.sigmoid(alpha * x)


@converter("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@converter("Softplus")
def softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + log1p(ops.exp(-abs(x)))


@converter("Mish")
def mish(x: Value) -> Value:
    return x * ops.tanh(softplus(x))


@converter("Gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    one_of(approximate, "approximate", "none", "tanh")
    return ops.gelu_tanh(x) if approximate == "tanh" else ops.gelu(x)


@converter("SwiGLU")
def swiglu(gate: Value, linear: Value, *, alpha: float) -> Value:
    return swish(gate, alpha=alpha) * ops.with_shape(linear, gate.shape, "the linear input and the gate")


@converter("GeGLU")
def geglu(gate: Value, linear: Value, *, approximate: str) -> Value:
    return gelu(gate, approximate=approximate) * ops.with_shape(linear, gate.shape, "the linear input and the gate")

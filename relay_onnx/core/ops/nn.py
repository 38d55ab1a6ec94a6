"""Activations and normalisations that stay whole, because kernels and vendors' partitioners match them."""

import math

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.graph import Value
from relay_onnx.core.ops.elementwise import equal, erf, exp, log, maximum, minimum, sqrt, tanh, where
from relay_onnx.core.ops.reductions import mean, reduce
from relay_onnx.core.primitive import composite, same_type


@composite(same_type, is_elementwise=True)
def relu(x: Value) -> Value:
    return maximum(x, 0)


@composite(same_type, is_elementwise=True)
def clip(x: Value, *, low: float, high: float) -> Value:
    """For floats."""
    return minimum(maximum(x, low), high)


@composite(same_type, is_elementwise=True)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@composite(same_type, is_elementwise=True)
def gelu(x: Value) -> Value:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@composite(same_type, is_elementwise=True)
def gelu_tanh(x: Value) -> Value:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


@composite(same_type)
def softmax(x: Value, *, axis: int) -> Value:
    """The axis is not negative, here and below."""
    weights = exp(x - reduce("max", x, axis, keepdims=True))
    return weights / reduce("sum", weights, axis, keepdims=True)


@composite(same_type)
def log_softmax(x: Value, *, axis: int) -> Value:
    shifted = x - reduce("max", x, axis, keepdims=True)
    # The sum is 1 plus the rest. Adding them would round away the logarithm of a probability close to 1.
    is_peak = equal(shifted, 0)
    ties = reduce("sum", is_peak.astype(dtypes.INT32), axis, keepdims=True) - 1
    rest = reduce("sum", where(is_peak, 0, exp(shifted)), axis, keepdims=True) + ties.astype(x.dtype)
    is_small = rest < np.finfo(x.dtype).eps ** 0.25
    return shifted - where(is_small, rest * (1 - rest * (0.5 - rest / 3)), log(1 + rest))


@composite(same_type)
def layer_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    """Over the last axis. The scale and the bias are vectors as long as it."""
    centred = x - mean(x, -1, keepdims=True)
    return centred / sqrt(mean(centred * centred, -1, keepdims=True) + epsilon) * scale + bias


@composite(same_type)
def batch_norm(x: Value, scale: Value, bias: Value, centre: Value, variance: Value, *, epsilon: float) -> Value:
    """Inference over axis 1. The other operands are vectors as long as it."""
    gain = scale / sqrt(variance + epsilon)
    per_channel = (x.shape[1], *[1] * (x.rank - 2))
    return x * gain.reshape(*per_channel) + (bias - centre * gain).reshape(*per_channel)

"""Operators that draw random numbers."""

import math
from collections.abc import Sequence

from relay_onnx.core import Dim, Value, dims, dtypes, ops
from relay_onnx.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from relay_onnx.core.ops.random import new_key, normal, uniform
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import code_of, dtype_of


def _float_type(code: int) -> DType:
    if not dtypes.is_float(dtype := dtype_of(code)):
        raise ModelError(f"the result must be a float, not {dtype.name}; set the attribute 'dtype'")
    return dtype


@converter("RandomUniform")
def random_uniform(*, shape: Sequence[Dim], dtype: int, low: float, high: float, seed: float | None = None) -> Value:
    unit = uniform(new_key(seed), [ops.as_size(size) for size in shape], _float_type(dtype))
    return (low + (high - low) * unit).astype(dtype_of(dtype))


@converter("RandomNormal")
def random_normal(*, shape: Sequence[Dim], dtype: int, mean: float, scale: float, seed: float | None = None) -> Value:
    standard = normal(new_key(seed), [ops.as_size(size) for size in shape], _float_type(dtype))
    return (mean + scale * standard).astype(dtype_of(dtype))


@converter("RandomUniformLike", widen=False)
def random_uniform_like(x: Value, *, low: float, high: float, dtype: int = 0, seed: float | None = None) -> Value:
    return random_uniform(shape=x.shape, dtype=dtype or code_of(x.dtype), low=low, high=high, seed=seed)


@converter("RandomNormalLike", widen=False)
def random_normal_like(x: Value, *, mean: float, scale: float, dtype: int = 0, seed: float | None = None) -> Value:
    return random_normal(shape=x.shape, dtype=dtype or code_of(x.dtype), mean=mean, scale=scale, seed=seed)


@converter("Bernoulli", widen=False)
def bernoulli(p: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    chance = ops.widened(p)
    return (uniform(new_key(seed), p.shape, chance.dtype) < chance).astype(dtype_of(dtype) if dtype else p.dtype)


@converter("Multinomial")
def multinomial(logits: Value, *, dtype: int, sample_size: int, seed: float | None = None) -> Value:
    if logits.rank != 2:
        raise ModelError(f"the input must be [batch, classes], but is {logits.type}")
    ops.require(dims.less(0, logits.shape[1]), "there must be at least one class")
    logits = ops.where(logits < math.inf, logits, -math.inf).astype(FLOAT64)  # onnxruntime never draws NaN or infinity
    bounds = ops.cumulative("sum", ops.exp(logits - ops.reduce("max", logits, 1, keepdims=True)), 1)
    draws = uniform(new_key(seed), (logits.shape[0], ops.as_size(sample_size), 1), FLOAT64) * bounds[:, None, -1:]
    return ops.reduce("sum", (bounds[:, None] <= draws).astype(INT64), 2).astype(dtype_of(dtype))


@converter("Dropout", since=12, widen=False)
def dropout(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if training_mode is None or (training_mode.const is not None and not training_mode.const.any()):
        return x, ops.full(x.shape, True, BOOL)
    wide = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
    ratio = ops.constant(0.5) if ratio is None else ratio.reshape()
    ratio = ops.where(training_mode.reshape(), ratio.astype(wide.dtype), 0)
    ops.check((ratio >= 0) & (ratio < 1), "the ratio must be at least 0 and less than 1")
    mask = uniform(new_key(seed), x.shape, wide.dtype) >= ratio
    return ops.narrowed(wide * ops.where(mask, 1 / (1 - ratio), 0), x.dtype), mask


@converter("Dropout", until=12, widen=False)
def dropout_by_attribute(x: Value, *, node: NodeInfo, ratio: float, is_test: int = 1) -> tuple[Value, Value]:
    """From opset 7 to 11 there is no way to ask for training."""
    y, mask = dropout(x, ops.constant(ratio), ops.constant(not is_test))
    return y, mask if node.opset >= 10 else mask.astype(x.dtype)

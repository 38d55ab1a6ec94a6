"""What the classifiers and regressors of ai.onnx.ml share: rows in, and transformed scores and labels out."""

import math
from collections.abc import Sequence

import numpy as np

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT64, Array
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's codes."""


def as_floats(x: Value) -> Value:
    """float64 stays, and other numbers become float32."""
    if not (dtypes.is_float(x.dtype) or dtypes.is_integer(x.dtype)):
        raise ModelError(f"the input must hold numbers, but is {x.type}")
    return x if x.dtype == FLOAT64 else x.astype(FLOAT32)


def as_rows(x: Value) -> Value:
    """A matrix of floats. A vector is one row."""
    if x.rank not in (1, 2):
        raise ModelError(f"the input must be a row of features or a matrix of such rows, but is {x.type}")
    return as_floats(x if x.rank == 2 else x[None])


def as_matrix(elements: Sequence[float], rows: int, name: str) -> Array:
    if rows < 1 or not elements or len(elements) % rows:
        raise ModelError(f"{name} must hold {rows} rows of one length, but has {len(elements)} elements")
    return np.array(elements, FLOAT32).reshape(rows, -1)


def with_features(x: Value, count: int) -> Value:
    return ops.with_dim(x, 1, count, "the input's number of features and the model's")


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Value:
    if bool(integers) == bool(strings):
        raise ModelError("the class labels must be given either as integers or as strings")
    return ops.constant(np.array(strings, object) if strings else np.array(integers, INT64))


def top_class(scores: Value) -> Value:
    """The first of the highest. As in onnxruntime, a NaN wins if it comes first, and is passed over anywhere else."""
    is_passed_over = ops.isnan(scores) & (ops.iota(scores.shape[1]) > 0)
    return ops.arg_reduce("max", ops.where(is_passed_over, -math.inf, scores), 1)


def transformed(scores: Value, post_transform: str) -> Value:
    match one_of(post_transform, "post_transform", *TRANSFORMS):
        case "SOFTMAX":
            return ops.softmax(scores, axis=1)
        case "LOGISTIC":
            return ops.sigmoid(scores)
        case "SOFTMAX_ZERO":
            return ops.softmax(ops.where(abs(scores) <= 1e-7, -math.inf, scores), axis=1)
        case "PROBIT":
            return _probit(scores)
    return scores


def _probit(p: Value) -> Value:
    """Winitzki's approximation, within 0.2%, by which both onnx's reference and onnxruntime define it."""
    a = 0.147
    x = 2 * p.astype(FLOAT64) - 1
    logarithm = ops.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + logarithm / 2
    size = math.sqrt(2) * ops.sqrt(ops.sqrt(middle * middle - logarithm / a) - middle)
    return ops.where(x < 0, -size, size).astype(p.dtype)


def both_classes(score: Value, post_transform: str, *, is_probability: bool) -> Value:
    """Two columns from the second class's one. A probability gets its complement, and a margin its negative."""
    is_complement = post_transform == "PROBIT" or (is_probability and post_transform == "NONE")
    other = 1 - score if is_complement else -score
    return transformed(ops.where(ops.constant([False, True]), score, other), post_transform)

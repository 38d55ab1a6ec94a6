"""The operators of ai.onnx.ml that prepare numeric features."""

import math
from collections.abc import Sequence

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.ml_scores import ML, as_floats
from relay_onnx.importer.registry import converter


def _per_feature(x: Value, elements: Sequence[float], name: str) -> Value:
    """One element for all the features, or one for each."""
    if len(elements) == 1:
        return ops.constant(elements[0], x.dtype)
    ops.require_equal(x.shape[-1] if x.rank else 1, len(elements), f"the number of features and the length of {name}")
    return ops.constant(elements, x.dtype)


@converter("Scaler", domain=ML)
def scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    x = as_floats(x)
    return ((x - _per_feature(x, offset, "offset")) * _per_feature(x, scale, "scale")).astype(FLOAT32)


@converter("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str) -> Value:
    x = as_floats(x)
    match one_of(norm, "norm", "MAX", "L1", "L2"):
        case "MAX":
            divisor = ops.reduce("max", ops.where(ops.isnan(x), -math.inf, x), -1, keepdims=True)
        case "L1":
            divisor = ops.reduce("sum", abs(x), -1, keepdims=True)
        case _:
            divisor = ops.sqrt(ops.reduce("sum", x * x, -1, keepdims=True))
    return (x / ops.where(ops.equal(divisor, 0), 1, divisor)).astype(FLOAT32)


@converter("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Value:
    if dtypes.is_float(x.dtype):
        name = "imputed_value_floats"
        imputed = imputed_value_floats
        is_missing = ops.isnan(x) if math.isnan(replaced_value_float) else ops.equal(x, replaced_value_float)
    else:
        name = "imputed_value_int64s"
        imputed = imputed_value_int64s
        is_missing = ops.equal(x.astype(dtypes.INT64), replaced_value_int64)
    if not imputed:
        raise ModelError(f"an input of {x.dtype.name} needs {name}")
    return ops.where(is_missing, _per_feature(x, imputed, name), x)


@converter("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float) -> Value:
    return (as_floats(x.astype(FLOAT64) if dtypes.is_integer(x.dtype) else x) > threshold).astype(x.dtype)


@converter("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Value, inputdimensions: Sequence[int]) -> Value:
    """Each input is cut to its stated width, or filled up with zeros."""
    if len(inputdimensions) != len(inputs) or min(inputdimensions, default=-1) < 0:
        raise ModelError(f"inputdimensions must be the widths of the {len(inputs)} inputs, but is {inputdimensions}")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = x.reshape(1, x.size) if x.rank < 2 else x.reshape(x.shape[0], dims.product(x.shape[1:]))
        kept = as_floats(rows[:, :width]).astype(FLOAT32)
        parts.append(ops.with_dim(ops.pad(kept, [(0, width - kept.shape[1])]), 1, width, "the widths"))
    return ops.concat(parts, 1)


@converter("ArrayFeatureExtractor", domain=ML, widen=False)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    """The indices count as one list, and a vector gives one row."""
    picked = ops.gather(x, indices.reshape(indices.size), -1)
    return picked[None] if x.rank == 1 else picked

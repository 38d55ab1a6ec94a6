"""The linear models of ai.onnx.ml."""

from collections.abc import Sequence

import numpy as np

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.errors import ModelError
from relay_onnx.importer.ops.ml_scores import (
    ML,
    as_matrix,
    as_rows,
    both_classes,
    class_labels,
    top_class,
    transformed,
    with_features,
)
from relay_onnx.importer.registry import converter


def linear_scores(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Value:
    weights = as_matrix(coefficients, count, "coefficients")
    x = with_features(as_rows(x), weights.shape[1])
    scores = (x @ ops.constant(weights.T, x.dtype)).astype(FLOAT32)
    if len(intercepts) not in (0, 1, count):
        raise ModelError(f"there are {len(intercepts)} intercepts for {count} scores")
    return scores + np.array(intercepts, FLOAT32) if intercepts else scores


@converter("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value, *, coefficients: Sequence[float], intercepts: Sequence[float] = (), targets: int, post_transform: str
) -> Value:
    return transformed(linear_scores(x, coefficients, intercepts, targets), post_transform)


@converter("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int,
    post_transform: str,
) -> tuple[Value, Value]:
    """`multi_class` says how it was trained. One score is the margin of the second of two classes."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes = len(classlabels_ints or classlabels_strings)
    count = len(intercepts) or classes
    scores = linear_scores(x, coefficients, intercepts, count)
    if (count, classes) == (1, 2):
        return ops.take(labels, scores[:, 0] > 0), both_classes(scores, post_transform, is_probability=True)
    if count != classes:
        raise ModelError(f"there are {count} intercepts for {classes} classes")
    return ops.take(labels, top_class(scores)), transformed(scores, post_transform)

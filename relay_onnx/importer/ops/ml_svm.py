"""Support vector machines, and the distances between rows that nearest neighbours use too."""

from collections.abc import Sequence

import numpy as np

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT32, Array
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.ml_linear import linear_scores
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

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100


def _squared_distances(a: Value, b: Value) -> Value:
    """From each row of one matrix to each of another. A product would be quicker, but cancels for near rows."""
    difference = a[:, :, None] - b.T
    return ops.reduce("sum", difference * difference, 1)


@converter("CDist", domain="com.microsoft")
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    if (a.rank, b.rank) != (2, 2):
        raise ModelError(f"the inputs must be matrices, but are {a.type} and {b.type}")
    squares = _squared_distances(ops.with_dim(a, 1, b.shape[1], "the lengths of the rows"), b)
    return ops.sqrt(squares) if one_of(metric, "metric", "euclidean", "sqeuclidean") == "euclidean" else squares


def _kernel(x: Value, vectors: Array, kernel_type: str, kernel_params: Sequence[float]) -> Value:
    """Between each row and each support vector."""
    if len(kernel_params) not in (0, 3):
        raise ModelError(f"kernel_params must be gamma, coef0 and the degree, but has {len(kernel_params)} elements")
    gamma, coef0, degree = kernel_params or (0.0, 0.0, 0.0)
    x = with_features(as_rows(x), vectors.shape[1]).astype(FLOAT32)
    if one_of(kernel_type, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID") == "RBF":
        return ops.exp(-gamma * _squared_distances(x, ops.constant(vectors)))
    products = x @ ops.constant(vectors.T)
    if kernel_type == "LINEAR":
        return products
    return (gamma * products + coef0) ** degree if kernel_type == "POLY" else ops.tanh(gamma * products + coef0)


def _weighted_sum(kernel: Value, coefficients: Array) -> Value:
    """Over the last axis, in float64: the terms of each sign add up to far more than the decision that is left."""
    return ops.reduce("sum", (kernel * coefficients).astype(FLOAT64), -1)


def _sized(elements: Sequence[float], count: int, name: str) -> Array:
    if len(elements) < count:
        raise ModelError(f"{name} must have {count} elements, but has {len(elements)}")
    return np.array(elements[:count], FLOAT32)


@converter("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str,
) -> Value:
    if n_supports:
        kernel = _kernel(x, as_matrix(support_vectors, n_supports, "support_vectors"), kernel_type, kernel_params)
        sums = _weighted_sum(kernel, _sized(coefficients, n_supports, "coefficients"))
        scores = (sums[:, None] + _sized(rho, 1, "rho")).astype(FLOAT32)
    else:
        scores = linear_scores(x, coefficients, rho[:1], 1)
    return ops.where(scores > 0, 1.0, -1.0) if one_class else transformed(scores, post_transform)


@converter("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str,
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str,
) -> tuple[Value, Value]:
    """Each pair of classes has a decision, which votes for the first of them if it is positive."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes = len(classlabels_ints or classlabels_strings)
    if not any(vectors_per_class):
        scores = linear_scores(x, coefficients, rho[:1], classes)
        return ops.take(labels, top_class(scores)), transformed(scores, post_transform)
    if len(vectors_per_class) != classes or classes < 2 or min(vectors_per_class) < 0:
        raise ModelError(f"vectors_per_class must count those of two or more classes, one for each of {classes} labels")

    counts = np.array(vectors_per_class)
    vectors = as_matrix(support_vectors, counts.sum(), "support_vectors")
    weights = _sized(coefficients, (classes - 1) * len(vectors), "coefficients").reshape(classes - 1, -1)
    # Each class gets as many vectors as the largest has, so that one kernel serves them all.
    exists = np.arange(counts.max()) < counts[:, None]
    order = np.where(exists, exists.cumsum().reshape(exists.shape) - 1, 0)
    kernel = _kernel(x, vectors[order.ravel()], kernel_type, kernel_params)
    rows = kernel.shape[0]
    halves = _weighted_sum(
        kernel.reshape(rows, classes, 1, order.shape[1]), (weights[:, order] * exists).swapaxes(0, 1)
    )

    # From here on the rows are the last axis, along which vectors run.
    halves = halves.reshape(rows, classes * (classes - 1)).T
    first, second = np.triu_indices(classes, 1)
    of_first = ops.take(halves, ops.constant(first * (classes - 1) + second - 1))
    of_second = ops.take(halves, ops.constant(second * (classes - 1) + first))
    decisions = (of_first + of_second + _sized(rho, len(first), "rho")[:, None]).astype(FLOAT32)

    wins = (decisions > 0).astype(INT32)
    label = ops.take(labels, ops.arg_reduce("max", ops.reduce("sum", _by_classes(wins, classes), 1), 0))
    if prob_a or prob_b:
        slopes = _sized(prob_a, len(first), "prob_a")[:, None]
        chances = ops.sigmoid(-(decisions * slopes + _sized(prob_b, len(first), "prob_b")[:, None]))
        chances = ops.clip(chances, low=_LEAST_PROBABILITY, high=1 - _LEAST_PROBABILITY)
        return label, transformed(_coupled(_by_classes(chances, classes)).T, post_transform)
    if classes == 2:
        return label, both_classes(decisions.T, post_transform, is_probability=False)
    return label, transformed(decisions.T, post_transform)


def _by_classes(shares: Value, classes: int) -> Value:
    """From the first class's share of each pair: each class's share against each other, and 0 against itself."""
    is_first = np.triu(np.ones((classes, classes), bool), 1)
    pairs = is_first.cumsum().reshape(classes, classes) - 1
    share = ops.take(shares, ops.constant(np.where(is_first, pairs, pairs.T)))
    return ops.where(
        ops.constant(is_first[..., None]), share, ops.where(ops.constant(is_first.T[..., None]), 1 - share, 0)
    )


def _coupled(chances: Value) -> Value:
    """The classes' probabilities from those within each pair, by the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp one class at a time. Each row stops where libsvm would, which is well before it has converged.
    """
    classes, _, rows = chances.shape
    against = chances.transpose(1, 0, 2)
    diagonal = ops.reduce("sum", against * against, 1)
    is_own = ops.equal(ops.iota(classes, 0, 3), ops.iota(classes, 1, 3))
    q = ops.where(is_own, diagonal[:, None], -(against * chances))

    def improve(index: Value, p: Value, qp: Value) -> tuple[list[Value], list[Value]]:
        change = (ops.reduce("sum", p * qp, 0) - ops.take(qp, index)) / ops.take(diagonal, index)
        p = ops.where(ops.equal(ops.iota(classes, 0, 2), index), p + change, p)
        return [p / (1 + change), (qp + change * ops.take(q, index)) / (1 + change)], []

    def sweep(_: Value, p: Value) -> tuple[Value, list[Value], list[Value]]:
        qp = ops.reduce("sum", q * p, 1)
        goes_on = ops.reduce("max", abs(qp - ops.reduce("sum", p * qp, 0)), 0) >= 0.005 / ops.constant(classes, FLOAT32)
        improved = ops.scan([p, qp], classes, improve)[0][0]
        return ops.reduce("max", goes_on), [ops.where(goes_on, improved, p)], []

    (p,), _ = ops.loop(_MOST_SWEEPS, [ops.full((classes, rows), 1, FLOAT32) / classes], sweep)
    return p

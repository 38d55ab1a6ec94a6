"""Sums of millions of terms in each kernel that adds, with their answers in float64.

The terms are positive and often equal, so a single running float32 total is off by 1e-4 to 1e-1.
"""

from typing import NamedTuple

import numpy as np

from tests.support.graphs import graph


class Case(NamedTuple):
    model: object
    inputs: list
    expected: list


def _terms(*shape):
    return np.random.default_rng(shape).choice(np.float32([0.1, 0.7]), shape, p=[0.9, 0.1])


def _normalised(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5)


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def after_a_convolution(length):
    """Its result is channels-last, so these reduce outer axes."""
    x = _terms(1, 1, length // 1000, 1000)
    model = graph(
        "float[1, 1, h, 1000] x",
        f"""_image = Conv(x, w)
        pooled = GlobalAveragePool(_image)
        window = AveragePool<kernel_shape = [{length // 1000}, 1000]>(_image)
        normal = InstanceNormalization(_image, ones, tens)""",
        "float[3, 1, 1, 1] w = {1, 2, 4}, float[3] ones = {1, 1, 1}, float[3] tens = {10, 10, 10}",
    )
    image = x * np.float64([1, 2, 4]).reshape(3, 1, 1)
    mean = image.mean((2, 3), keepdims=True)
    return Case(model, [x], [mean, mean, _normalised(image, (2, 3)) + 10])


def along_rows(length):
    x = _terms(1, length + 3)
    model = graph(
        f"float[1, {length + 3}] x",
        """total = ReduceSum(x, last)
        running = CumSum(x, axis)
        weights = Softmax(x)
        normal = LayerNormalization(x, one, ten)""",
        "int64[1] last = {1}, int64 axis = {1}, float[1] one = {1}, float[1] ten = {10}",
    )
    wide = x.astype(np.float64)
    return Case(model, [x], [wide.sum(1, keepdims=True), wide.cumsum(1), _softmax(wide), _normalised(wide, 1) + 10])


def across_rows(length):
    x = _terms(length // 3, 2, 3)
    model = graph(
        "float[n, 2, 3] x",
        """columns = ReduceSum(x, first)
        apart = ReduceMean(x, outer)
        running = CumSum(x, axis)""",
        "int64[1] first = {0}, int64[2] outer = {0, 2}, int64 axis = {0}",
    )
    wide = x.astype(np.float64)
    return Case(model, [x], [wide.sum(0, keepdims=True), wide.mean((0, 2), keepdims=True), wide.cumsum(0)])


def in_products(length):
    x = _terms(1, 5, length)
    model = graph(
        f"float[1, 5, {length}] x",
        """_columns = Transpose<perm = [0, 2, 1]>(x)
        gram = MatMul(x, _columns)
        filtered = Conv(x, x)""",
    )
    wide = x.astype(np.float64)
    return Case(model, [x], [wide @ wide.transpose(0, 2, 1), (wide * wide).sum(keepdims=True)])


def in_attention(length):
    q, k, v = _terms(5, 2), _terms(2, length), _terms(length, 5)
    model = graph(
        "float[5, 2] q, float[2, n] k, float[n, 5] v",
        "_scores = MatMul(q, k) _weights = Softmax(_scores) y = MatMul(_weights, v)",
    )
    return Case(model, [q, k, v], [_softmax(q.astype(np.float64) @ k) @ v])


CASES = [after_a_convolution, along_rows, across_rows, in_products, in_attention]


def assert_accurate(outputs, expected):
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=4e-6)

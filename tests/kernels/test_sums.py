"""Long sums are about as accurate as pairwise ones."""

import math

import numpy as np
import onnx
import pytest

from tests.support import sums
from tests.support.checking import parse, runner
from tests.support.graphs import graph


@pytest.mark.parametrize("make", sums.CASES)
def test_millions_of_terms(make):
    case = make(2_000_000)
    sums.assert_accurate(runner(case.model)(case.inputs), case.expected)


def test_doubles_too():
    x = np.full((1_000_000, 2), 0.1)
    model = graph("double[n, 2] x", "y = ReduceSum(x, first)", "int64[1] first = {0}")
    np.testing.assert_allclose(runner(model)([x])[0], math.fsum(x[:, 0]), rtol=4e-15)


def test_infinities_and_nan_survive():
    x = np.ones((1000, 4), np.float32)
    x[3] = [np.inf, -np.inf, np.nan, np.inf]
    x[900, 3] = -np.inf
    model = graph("float[n, 4] x, float[200, n] w", "y = ReduceSum(x, first) z = MatMul(w, x)", "int64[1] first = {0}")
    for output in runner(model)([x, np.ones((200, 1000), np.float32)]):
        np.testing.assert_array_equal(output[0], [np.inf, -np.inf, np.nan, np.nan])


def test_sums_that_fold_at_import():
    model = parse("g () => (float[1, 2] y) <int64[1] first = {0}> { y = ReduceSum(x, first) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((1_000_000, 2), 0.1, np.float32), "x"))
    np.testing.assert_allclose(runner(model)([])[0], 100_000, rtol=1e-7)

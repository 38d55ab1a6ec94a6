import numpy as np
import pytest

from relay_onnx import InputError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import each, graph, ints
from tests.support.releases import IS_OLD_ONNXRUNTIME

TIES = np.float32([[2, 5, 5, 2, -np.inf], [0, 0, 0, 0, 0], [np.inf, -1, np.inf, -1, 3]])
NANS = np.float32([[1, np.nan, 3, 3, 1], [np.nan, 1, 3, 2, 0], [-np.inf, -np.inf, np.nan, -np.inf, np.nan]])


def test_arg_max_and_arg_min_break_ties_either_way():
    variants = ["(x)", "<axis = -1, keepdims = 0> (x)", "<axis = 1, select_last_index = 1> (x)"]
    cross_check(
        graph("float[3, n] x", "".join(each("ArgMax ArgMin", text) for text in variants)),
        [TIES],
        [NANS],
        [random(3, 1)],
    )


def test_top_k_puts_the_first_of_equals_first():
    nodes = """
        high, high_at = TopK (x, k)
        low, low_at = TopK <largest = 0> (x, k)
        best, best_at = TopK <axis = 0> (x, one)"""
    model = graph("float[3, n] x, int64[1] k", nodes, "int64[1] one = {1}")
    with_nans = [] if IS_OLD_ONNXRUNTIME else [[NANS, ints(3)]]  # it gives NaN no place in the order
    cross_check(model, [TIES, ints(3)], [TIES, ints(0)], *with_nans, [random(3, 40), ints(40)])
    with pytest.raises(InputError, match="k must not exceed"):
        interpreter(model)([TIES, ints(6)])


def test_top_k_of_extreme_integers():
    model = graph("int64[4] x", "values, positions = TopK (x, k)", "int64[1] k = {3}")
    cross_check(model, [ints(-(2**63), 2**63 - 1, 0, 2**63 - 2)])


def test_top_k_by_an_attribute():
    cross_check(graph("float[4, 3] x", "values, positions = TopK <k = 2, axis = 0> (x)", opset=9), [random(4, 3)])

"""On a CPU, float16 is float32 between nodes, as it is in onnxruntime."""

import numpy as np
import pytest

from tests.support.checking import assert_same, parse, random, runner
from tests.support.graphs import graph

LARGE = (300 * random(3, 16)).astype(np.float16)
WIDE = LARGE.astype(np.float64)


def assert_close(model, inputs, expected):
    assert_same(runner(model)(inputs), [np.asarray(x, np.float16) for x in expected], rtol=2e-3, atol=1e-4)


def test_norms_that_are_spelled_out():
    model = graph(
        "float16[n, 16] x",
        """_mean = ReduceMean(x, last)
        _centred = Sub(x, _mean)
        _square = Pow(_centred, two)
        _variance = ReduceMean(_square, last)
        _spread = Sqrt(_variance)
        normal = Div(_centred, _spread)
        _squares = Mul(x, x)
        _total = ReduceSum(_squares, last)
        _norm = Sqrt(_total)
        unit = Div(x, _norm)""",
        "int64[1] last = {-1}, float two = {2}",
    )
    normal = (WIDE - WIDE.mean(1, keepdims=True)) / WIDE.std(1, keepdims=True)
    assert_close(model, [LARGE], [normal, WIDE / np.linalg.norm(WIDE, axis=1, keepdims=True)])


def test_large_values_may_be_moved_and_multiplied():
    model = graph(
        "float16[3, 16] x",
        """_square = Mul(x, x)
        _joined = Concat<axis = 0>(_square, x)
        _picked = Gather(_joined, order)
        _is_large = Greater(_picked, x)
        _chosen = Where(_is_large, _picked, _square)
        _clipped = Clip(_chosen)
        _columns = Transpose(_clipped)
        _gram = MatMul(_square, _columns)
        y = Log(_gram)""",
        "int64[3] order = {2, 0, 1}",
    )
    picked = (WIDE**2)[[2, 0, 1]]
    assert_close(model, [LARGE], [np.log(WIDE**2 @ np.where(picked > WIDE, picked, WIDE**2).T)])


def test_large_values_cross_branches_and_loops():
    model = parse("""g (float16[3, 16] x, bool c, int64 n) => (float16[3, 16] y, float16[?, 3, 16] z) {
        square = If(c) <
            then_branch = a () => (float16[3, 16] p) { p = Mul(x, x) },
            else_branch = b () => (float16[3, 16] q) { q = Identity(x) }>
        total, each = Loop(n, c, square) <body = b (int64 i, bool go, float16[3, 16] sum)
            => (bool on, float16[3, 16] more, float16[3, 16] row) {
            on = Identity(go)
            more = Add(sum, square)
            row = Identity(more)
        }>
        y = Sqrt(total)
        z = Sqrt(each)
    }""")
    assert_close(
        model, [LARGE, np.array(True), np.array(2)], [np.sqrt(3 * WIDE**2), np.sqrt([2 * WIDE**2, 3 * WIDE**2])]
    )


@pytest.mark.filterwarnings("ignore:overflow")
def test_ports_and_casts_round():
    model = graph(
        "float[3] x, float16[3] h",
        """_half = Cast<to = 10>(x)
        rounded = Cast<to = 1>(_half)
        square = Mul(h, h)
        root = Sqrt(square)""",
    )
    x, h = np.float32([1.0001, 1e5, 1e-9]), np.float16([3, 300, 0.1])
    rounded, square, root = runner(model)([x, h])
    assert_same([rounded, square, root], [np.float32([1, np.inf, 0]), h * h, h], rtol=0, atol=0)

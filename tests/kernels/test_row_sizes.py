"""The kernels that go along an axis, at sizes that leave every kind of remainder."""

import numpy as np
import pytest

import relay_onnx
from tests.kernels import references
from tests.support.graphs import graph

BLOCK = "float[a, b, c] x"
BLOCK_SIZES = {"a": (1, 9), "b": (1, 75), "c": (1, 75)}
AXES = "int64[1] middle = {1}, int64[1] last = {2}, int64[2] outer = {0, 1}, int64[2] ends = {0, 2}"


def test_softmax(sweep):
    model = graph("float[m, n] x", "y = Softmax(x)")
    sweep.check({"softmax"}, model, references.softmax, {"m": (1, 20), "n": (1, 150)}, tolerance=5e-7)


def test_log_softmax(sweep):
    def reference(x):
        return np.log(references.softmax(x))

    model = graph("float[m, n] x", "y = LogSoftmax(x)")
    sweep.check({"log_softmax"}, model, reference, {"m": (1, 20), "n": (1, 150)}, tolerance=5e-7)


def test_totals_down_long_columns_and_along_many_short_rows(sweep):
    nodes = """down = ReduceSum<keepdims=0>(x, first) running = CumSum<reverse=1>(x, zero)
        _t = Transpose(x) along = ReduceMax<keepdims=0>(_t, second)  merged = ReduceSum<keepdims=0>(rows, last)"""
    constants = "int64[1] first = {0}, int64[1] second = {1}, int64[2] last = {1, 2}, int64 zero = {0}"
    model = graph("float[m, n] x, float[n, 3, 7] rows", nodes, constants)

    def reference(x, rows):
        return [x.sum(0), x[::-1].cumsum(0)[::-1], x.max(0), rows.sum((1, 2))]

    sweep.check({"reduce", "cumulative"}, model, reference, {"m": (1, 200), "n": (0, 2500)})


def test_the_least_and_the_greatest_together(sweep):
    def reference(x):
        return [x.min(), x.max()]

    model = graph("float[n] x", "least = ReduceMin<keepdims=0>(x) greatest = ReduceMax<keepdims=0>(x)")
    sweep.check({"extremes"}, model, reference, {"n": (1, 60_000)}, tolerance=1e-30)


def test_a_nan_anywhere_is_both_the_least_and_the_greatest(sweep):
    model = graph("float[n] x", "least = ReduceMin<keepdims=0>(x) greatest = ReduceMax<keepdims=0>(x)")
    compiled = relay_onnx.compile(model, sweep.target)
    for place in (0, 5, 16_383, 16_384, 39_999, 40_002):
        x = sweep.numbers.real(40_003)
        x[place] = np.nan
        assert np.isnan(compiled.run({"x": x})).all()


def test_layer_norm(sweep):
    model = graph("float[m, n] x, float[n] scale, float[n] bias", "y = LayerNormalization(x, scale, bias)")
    sweep.check({"layer_norm"}, model, references.layer_norm, {"m": (1, 20), "n": (1, 150)}, tolerance=2e-6)


def test_layer_norm_with_work_before_and_after(sweep):
    model = graph(
        "float[2, 3, n] x, float[n] scale, float[n] bias",
        """_square = Mul(x, x) _normal = LayerNormalization(_square, scale, bias)
        _turned = Transpose<perm=[1, 0, 2]>(_normal) y = Cast<to=11>(_turned)""",
    )

    def reference(x, scale, bias):
        return references.layer_norm(x * x, scale, bias).swapaxes(0, 1)

    sweep.check({"layer_norm"}, model, reference, {"n": (1, 150)}, tolerance=2e-6)


@pytest.mark.parametrize(("operator", "reduction"), [("ReduceSum", np.sum), ("ReduceMin", np.min)])
def test_reductions(sweep, operator, reduction):
    nodes = " ".join(f"over_{axes} = {operator}<keepdims=0>(x, {axes})" for axes in ("middle", "last", "outer", "ends"))

    def reference(x):
        return [reduction(x, axes) for axes in (1, 2, (0, 1), (0, 2))]

    # Among few distinct numbers, a minimum would not miss one.
    sweep.check({"reduce"}, graph(BLOCK, nodes, AXES), reference, BLOCK_SIZES, tolerance=1e-5)


def test_cumulative_sums(sweep):
    nodes = "y = CumSum(x, one) z = CumSum<exclusive=1, reverse=1>(x, two)"

    def reference(x):
        return [x.cumsum(1), x.sum(2, keepdims=True) - x.cumsum(2)]

    sweep.check({"cumulative"}, graph(BLOCK, nodes, "int64 one = {1}, int64 two = {2}"), reference, BLOCK_SIZES)


@pytest.mark.parametrize("dtype", ["float", "int8"])
def test_concatenation(sweep, dtype):
    inputs = f"{dtype}[m, n] x, {dtype}[m, k] beside, {dtype}[n, j] below"
    nodes = "y = Concat<axis=1>(beside, x, beside) _t = Transpose(below) z = Concat<axis=0>(x, _t)"

    def reference(x, beside, below):
        return [np.hstack([beside, x, beside]), np.vstack([x, below.T])]

    sweep.check({"concat"}, graph(inputs, nodes), reference, dict.fromkeys("mnkj", (0, 40)))


@pytest.mark.parametrize(("reduction", "combine"), [("add", np.add), ("max", np.maximum)])
def test_scatters_with_repeated_and_negative_rows(sweep, reduction, combine):
    inputs = "float[m, n] x, int64[k, 1] rows, float[k, n] updates"
    model = graph(inputs, f'y = ScatterND<reduction="{reduction}">(x, rows, updates)')

    def reference(x, rows, updates):
        return references.scatter(x, rows[:, 0], updates, combine)

    sweep.check({"scatter"}, model, reference, {"m": (5, 20), "n": (1, 70), "k": (0, 12)})


@pytest.mark.parametrize(("axis", "largest"), [(0, 0), (1, 1)])
def test_sorting_keeps_ties_in_order(sweep, axis, largest):
    nodes = f"""_all = Shape<start={axis}, end={axis + 1}>(x)
        values, order = TopK<axis={axis}, largest={largest}>(x, _all)"""

    def reference(x):
        order = np.argsort(-x if largest else x, axis, kind="stable")
        return [np.take_along_axis(x, order, axis), order]

    sweep.check({"tournament"}, graph("float[m, n] x", nodes), reference, {"m": (1, 70), "n": (1, 70)})

"""The ways of keeping vectors full where elements do not lie in a row, at sizes that leave every kind of remainder."""

import numpy as np
import pytest

from tests.kernels import references
from tests.support.checking import assert_same, oracle, runner
from tests.support.graphs import EDGES, graph


@pytest.mark.parametrize("dtype", ["float", "uint8"])
def test_transposes_by_tiles(sweep, dtype):
    nodes = """last = Transpose<perm=[1,2,0]>(x) _t = Transpose(square) both = Max(_t, square)
        joined = Concat<axis=1>(square, _t) swapped = Transpose<perm=[1,0,2]>(pairs)"""

    def reference(x, square, pairs):
        return [x.transpose(1, 2, 0), np.maximum(square.T, square), np.hstack([square, square.T]), pairs.swapaxes(0, 1)]

    model = graph(f"{dtype}[c, h, w] x, {dtype}[c, c] square, {dtype}[c, w, 2] pairs", nodes)
    sweep.check({"transpose", "concat"}, model, reference, {"c": (0, 90), "h": (1, 4), "w": (0, 40)})


def test_transposes_of_what_is_padded(sweep):
    constants = "int64[4] rows = {3, 0, 18, 0}, int64[4] both = {1, 2, 0, 5}, float fill = {7}"
    nodes = """_minus = Neg(x) _tall = Pad(_minus, rows, fill) y = Transpose(_tall)
        _framed = Pad(x, both) z = Transpose(_framed)"""

    def reference(x):
        return [np.pad(-x, [(3, 18), (0, 0)], constant_values=7).T, np.pad(x, [(1, 0), (2, 5)]).T]

    sweep.check({"transpose"}, graph("float[m, n] x", nodes, constants), reference, {"m": (0, 70), "n": (0, 70)})


def test_strides_repeats_and_margins(sweep):
    constants = """int64[1] one = {1}, int64[1] end = {999}, int64[1] three = {3}, int64[1] back = {-1},
        int64[1] before = {-999}, float[2] scales = {2, 3}, int64[4] pads = {1, 2, 2, 5},
        int64[6] frame = {1,2,0,0,1,0}"""
    nodes = """thinned = Slice(x, one, end, one, three) reversed = Slice(x, back, before, one, back)
        enlarged = Resize(x, "", scales) zeros = Pad(x, pads) mirrored = Pad<mode="reflect">(x, pads)
        framed = Pad(picture, frame)"""

    def reference(x, picture):
        padded = [np.pad(x, [(1, 2), (2, 5)], mode) for mode in ("constant", "reflect")]
        framed = np.pad(picture, [(1, 0), (2, 1), (0, 0)])
        return [x[:, 1::3], x[:, ::-1], x.repeat(2, 0).repeat(3, 1), *padded, framed]

    model = graph("float[m, n] x, float[m, n, 3] picture", nodes, constants)
    sweep.check({"repeat"}, model, reference, {"m": (1, 5), "n": (1, 150)})


def test_pools_of_long_rows_and_of_large_windows(sweep):
    line = {"kernel_shape": [5], "strides": [2], "pads": [3, 1]}
    square = {"kernel_shape": [5, 4], "pads": [2, 1, 2, 2]}
    nodes = """y = MaxPool<kernel_shape=[5], strides=[2], pads=[3,1]>(x)
        _first = Transpose<perm=[0,3,1,2]>(image) z = MaxPool<kernel_shape=[5,4], pads=[2,1,2,2]>(_first)"""

    def reference(x, image):
        first = image.transpose(0, 3, 1, 2)
        return [references.pool(x, np.max, -np.inf, **line), references.pool(first, np.max, -np.inf, **square)]

    model = graph("float[1, 1, n] x, float[1, h, 5, 19] image", nodes)
    sweep.check({"planar_pool", "stencil"}, model, reference, {"n": (1, 2500), "h": (1, 9)}, tolerance=1e-7)


def test_a_pool_of_nothing_but_padding_reads_nothing(sweep):
    nodes = """mean = AveragePool<kernel_shape=[3], pads=[2,2], count_include_pad=1>(empty)
        most = MaxPool<kernel_shape=[3], pads=[2,2]>(empty)"""
    empty = np.ones((1, 1, 0), np.float32)
    results = runner(graph("float[1, 1, 0] empty", nodes), sweep.target)([empty])
    assert_same(results, [np.full((1, 1, 2), identity, np.float32) for identity in (0, -np.inf)])


def test_filters_of_long_signals(sweep):
    nodes = "y = Conv<strides=[3], dilations=[2], pads=[4,1]>(x, long) z = Conv<group=2>(x, short)"
    weights = {"long": sweep.numbers.whole(1, 2, 41), "short": sweep.numbers.whole(12, 1, 3)}

    def reference(x, long, short):
        return [references.conv(x, long, strides=[3], dilations=[2], pads=[4, 1]), references.conv(x, short, 2)]

    sweep.check(
        {"planar_conv"}, graph("float[b, 2, n] x", nodes), reference, {"b": (1, 2), "n": (80, 3000)}, weights=weights
    )


def test_products_of_float64_and_of_one_row_by_rows(sweep):
    model = graph("double[m, k] a, double[k, n] b, double[1, k] row", "y = MatMul(a, b) z = Gemm<transB=1>(row, a)")
    sizes = {"m": (1, 40), "k": (1, 60), "n": (1, 70)}
    sweep.check({"gemm", "reduce"}, model, lambda a, b, row: [a @ b, row @ a.T], sizes)


@pytest.mark.parametrize(("element", "largest"), [("float", 0), ("float", 1), ("double", 1)])
def test_the_tournament_and_the_heap_rank_any_floats(sweep, element, largest):
    nodes = f"_rows = Flatten(x) _best, order = TopK<largest={largest}>(_rows, k)"
    run = runner(graph(f"{element}[2, m, n] x, int64[1] k", nodes), sweep.target)
    for length in (1, 15, 64, 65, 513, 2048, 2049, 70_001):
        x = np.where(sweep.numbers.whole(2, length) > 2, np.resize(EDGES, length), sweep.numbers.real(2, length))
        keys = np.nan_to_num(x.astype(np.float64), nan=np.inf)
        x = x.astype(np.float32 if element == "float" else np.float64)
        order = np.argsort(-keys if largest else keys, kind="stable")
        for count in (0, length // 3, length):
            np.testing.assert_array_equal(run([x[:, None], np.array([count])])[0], order[:, :count])


def test_the_tournament_ranks_the_ends_of_the_integers(sweep):
    x = np.resize(np.int32([-(2**31), 0, 2**31 - 1, -1, 1 - 2**31]), 203)
    model = graph("int32[203] x", "_a, down = TopK(x, k) _b, up = TopK<largest=0>(x, k)", "int64[1] k = {203}")
    assert_same(runner(model, sweep.target)([x]), [np.argsort(~x, kind="stable"), np.argsort(x, kind="stable")])


def test_a_nan_is_both_the_least_and_the_greatest():
    x = np.where(np.arange(40_000) == 20_001, np.nan, 1).astype(np.float32)
    assert np.isnan(runner(graph("float[n] x", "least = ReduceMin(x) greatest = ReduceMax(x)"))([x])).all()


def test_suppression_among_more_boxes_than_a_vector_holds(sweep):
    inputs = "float[b, n, 4] boxes, float[b, c, n] scores, int64[1] limit, float[1] least"
    model = graph(inputs, "y = NonMaxSuppression(boxes, scores, limit, overlap, least)", "float[1] overlap = {0.3}")
    run = runner(model, sweep.target)
    for count, limit, least in [(0, 5, 0), (1, 1, -9), (70, 17, 0), (333, 999, -99), (2500, 48, 1)]:
        scores = np.round(sweep.numbers.real(2, 3, count), 1)
        feeds = [sweep.numbers.real(2, count, 4), scores, np.array([limit]), np.float32([least])]
        assert_same(run(feeds), oracle(model, feeds))

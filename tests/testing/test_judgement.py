"""What passes for right. The outputs that are judged are made with NumPy, so nothing is compiled."""

import numpy as np
import onnx
import pytest

from relay_onnx.testing.judgement import Judge
from relay_onnx.testing.oracle import consult
from relay_onnx.testing.variants import nudged
from tests.support.checking import parse, random


def judge_of(text, feeds, weights=None, **options):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in (weights or {}).items())
    return Judge(model, feeds, consult(model, feeds).outputs, **options)


@pytest.mark.parametrize(
    ("got", "want", "problem"),
    [
        (np.float32([1, np.nan, np.inf]), np.float32([1, np.nan, np.inf]), None),
        (np.float16([1.001]), np.float16([1]), None),
        (np.float32([1.001]), np.float32([1]), "relative error 1.0e-03"),
        (np.float32([1e-8]), np.float32([0]), None),
        (np.float32([1e-3]), np.float32([0]), "should be zero"),
        (np.float32([1, np.nan]), np.float32([1, 2]), "NaN"),
        (np.float32([1]), np.float64([1]), "should be float64[1]"),
        (np.float32([1]), np.float32([[1]]), "should be float32[1, 1]"),
        (np.int64([2**62 + 1, 0]), np.int64([2**62, 0]), "1 of 2 values differ"),
        ([np.int8([1]), np.int8([2])], [np.int8([1]), np.int8([3])], "1 of 1 values differ"),
        ([np.int8([1])], [np.int8([[1]])], "should be int8[1, 1]"),
        (None, [], "should be sequence of 0"),
        (None, None, None),
    ],
)
def test_what_counts_as_a_mismatch(got, want, problem):
    model = parse("g (float[1] x) => (float[1] y) { y = Identity(x) }")
    # With no inputs the oracle cannot run again, so `want` is all that there is to go by.
    difference = Judge(model, {}, [want]).compare("y", got)
    assert difference.matches == (problem is None) and (problem or "") in str(difference)


@pytest.mark.parametrize("centre", [-12, -16, -20, -40])
@pytest.mark.parametrize("size", [1, 100])
def test_the_exact_tail_of_a_sigmoid_is_right(centre, size):
    x = random(size) + np.float32(centre)
    exact = 1 / (1 + np.exp(-x.astype(np.float64)))
    judge = judge_of("g (float[n] x) => (float[n] y, float[n] z) { y = Sigmoid(x) z = Mul(x, y) }", {"x": x})
    assert all(difference.matches for difference in judge.compare_all([np.float32(exact), np.float32(x * exact)]))
    assert not judge.compare("y", np.float32(exact + 1e-4)).matches


@pytest.mark.parametrize("factor", [0, 1.05, 2])
def test_tiny_outputs_can_be_wrong(factor):
    x = random(20) * np.float32(1e-12)
    text = "g (float[20] x) => (float[20] y) { y = Neg(x) }"
    assert not judge_of(text, {"x": x}).compare("y", -x * factor).matches
    assert judge_of(text, {"x": x}, absolute_tolerance=1e-9).compare("y", -x * factor).matches


QUANTISED = """g (int64[512] ids) => (float[512, 64] y, int64[512] best, int8[512, 64] q) <float step = {0.37}> {
    x = Gather(table, ids)
    product = MatMul(x, w)
    q = QuantizeLinear<output_dtype = 3>(product, step)
    y = DequantizeLinear(q, step)
    best = ArgMax<axis = 1, keepdims = 0>(y)
}"""


def test_a_quantised_model_may_round_the_other_way_and_no_more():
    weights = {"table": random(512, 64, seed=1), "w": random(64, 64, seed=2)}
    feeds = {"ids": np.arange(512)}
    steps = weights["table"].astype(np.float64) @ weights["w"] / np.float32(0.37)

    def verdicts(q, **options):
        outputs = [np.float32(q) * np.float32(0.37), q.argmax(1), np.int8(q)]
        return [d.matches for d in judge_of(QUANTISED, feeds, weights, **options).compare_all(outputs)]

    tipped = np.round(steps)
    closest = np.argsort(np.abs(steps % 1 - 0.5), axis=None)[:3]
    tipped.flat[closest] += np.sign(steps - tipped).flat[closest]
    assert verdicts(tipped) == [True, True, True]
    assert verdicts(tipped, tolerance=1e-5)[::2] == [False, False]
    assert verdicts(np.floor(steps)) == [False, False, False]
    tipped[0, 0] += 20
    assert verdicts(tipped)[::2] == [False, False]


def test_an_index_may_differ_only_as_often_as_there_are_near_ties():
    x = random(50, 8)
    x[0, :2] = 9.1, np.nextafter(np.float32(9.1), np.float32(0))
    judge = judge_of("g (float[50, 8] x) => (int64[50] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }", {"x": x})
    assert judge.compare("y", np.int64([1, *x[1:].argmax(1)])).matches
    assert not judge.compare("y", np.int64([1, *x[1:9].argmin(1), *x[9:].argmax(1)])).matches


def test_a_mistake_that_the_optimiser_shares_is_still_one():
    x = random(4, 8)
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { y = Neg(x) }")
    optimised = -x * np.float32(1.009)
    judge = Judge(model, {"x": x}, [optimised])
    assert not judge.compare("y", optimised).matches
    assert judge.compare("y", -x).matches and judge.compare("y", -x * np.float32(1.0003)).matches
    assert Judge(model, {"x": x}, [optimised], tolerance=1e-4).compare("y", optimised).matches


def test_an_exact_sum_is_right_where_onnxruntime_drifts():
    x = np.full((400_000, 2), 1.0625, np.float32) + np.float32([0, 0.125])
    x[0] = 2**20
    text = "g (float[n, 2] x) => (float[1, 2] y) <int64[1] axes = {0}> { y = ReduceSum(x, axes) }"
    difference = judge_of(text, {"x": x}).compare("y", np.float32(x.sum(0, np.float64, keepdims=True)))
    assert difference.matches and "evaluator" in difference.allowance


def test_an_overflow_between_float16_nodes_is_a_fault():
    x = (300 * random(2, 64)).astype(np.float16)
    text = """g (float16[2, 64] x) => (float16[2, 64] y) <int64[1] axes = {-1}>
              { square = Mul(x, x) total = ReduceSum(square, axes) norm = Sqrt(total) y = Div(x, norm) }"""
    judge = judge_of(text, {"x": x})
    assert judge.compare("y", np.float16(x / np.linalg.norm(np.float64(x), axis=1, keepdims=True))).matches
    assert not judge.compare("y", np.zeros_like(x)).matches


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_only_inexact_floats_are_nudged(dtype):
    exact = np.array([0, -0.0, 2, 0.5, -255, np.inf, -np.inf], dtype)
    assert nudged(exact, np.random.default_rng(0)).tobytes() == exact.tobytes()
    inexact = np.full(100, 0.1, dtype)
    moved = nudged(inexact, np.random.default_rng(0))
    assert moved.dtype == inexact.dtype and 0 < np.abs(np.float64(moved) - np.float64(inexact)).max() < 1e-3

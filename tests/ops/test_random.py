"""Random operators, tested by distribution. Draws that are measured have a seed, so no test fails by chance."""

import importlib.util
import math

import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from tests.support.checking import cross_check, interpreter, parse, random, runner

COUNT = 40_000


def assert_distributed(sample, cdf):
    """Kolmogorov and Smirnov's test at the 0.1% level, and no correlation between neighbours."""
    sample = sample.astype("float64").ravel()
    distance = np.abs(cdf(np.sort(sample)) - (np.arange(sample.size) + 0.5) / sample.size).max()
    assert distance < 1.95 / math.sqrt(sample.size)
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 4 / math.sqrt(sample.size)


def assert_frequency(hits, chance):
    assert abs(hits.mean() - chance) <= 4 * math.sqrt(chance * (1 - chance) / hits.size)


def normal_cdf(mean, scale):
    return np.vectorize(lambda x: (1 + math.erf((x - mean) / scale / math.sqrt(2))) / 2)


def test_uniform_and_normal():
    model = parse("""g (double[n, 4] x) => (a, b, c, d, half) {
        a = RandomUniform<shape=[200, 200], low=-1.0, high=3.0, seed=1.0>()
        b = RandomUniformLike<seed=2.0>(x)
        c = RandomNormal<shape=[40000], mean=5.0, scale=0.5, seed=3.0>()
        d = RandomNormalLike<seed=4.0>(x)
        half = RandomUniformLike<dtype=10, seed=2.5>(x)
    }""")
    a, b, c, d, half = runner(model)([np.zeros((COUNT // 4, 4))])
    assert [(y.dtype.name, y.shape) for y in (a, b, c, d, half)] == [
        ("float32", (200, 200)),
        ("float64", (COUNT // 4, 4)),
        ("float32", (COUNT,)),
        ("float64", (COUNT // 4, 4)),
        ("float16", (COUNT // 4, 4)),
    ]
    assert_distributed(a, lambda x: (x + 1) / 4)
    assert_distributed(b, lambda x: x)
    assert_distributed(c, normal_cdf(5, 0.5))
    assert_distributed(d, normal_cdf(0, 1))
    assert_distributed(half, lambda x: x)
    assert half.max() < 1
    assert abs(np.corrcoef(b.ravel(), half.ravel())[0, 1]) < 0.02


def test_bernoulli_multinomial_and_dropout():
    model = parse("""g (float[n, 4] p, float[2, 4] logits, float ratio, bool training) => (coins, classes, y, mask) {
        coins = Bernoulli<dtype=9, seed=1.0>(p)
        classes = Multinomial<sample_size=10000, seed=2.0>(logits)
        y, mask = Dropout<seed=3>(p, ratio, training)
    }""")
    chances = np.array([0, 0.1, 0.9, 1], "float32")
    p, run = np.tile(chances, (COUNT // 4, 1)), runner(model)
    logits = np.array([[-np.inf, 1000, 1000 + math.log(3), -np.inf], [0, 0, 0, 0]], "float32")
    coins, classes, y, mask = run([p, logits, np.array(0.2, "float32"), np.array(True)])
    assert (coins.dtype, classes.dtype, classes.shape) == (bool, "int32", (2, 10000))
    for column in range(4):
        assert_frequency(coins[:, column], chances[column])
        assert_frequency(classes[0] == column, [0, 0.25, 0.75, 0][column])
        assert_frequency(classes[1] == column, 0.25)
    assert_frequency(mask, 0.8)
    np.testing.assert_allclose(y, p * mask / 0.8, rtol=1e-6)

    *_, y, mask = run([p, logits, np.array(7, "float32"), np.array(False)])
    assert mask.all() and (y == p).all()
    with pytest.raises(InputError, match="the ratio must be"):
        run([p, logits, np.array(1, "float32"), np.array(True)])


def test_draws_that_have_only_one_outcome():
    model = parse("""g (float[n, 2] p) => (a, b, c, d, e, f) {
        a = RandomUniform<shape=[2], low=3.0, high=3.0>()  b = RandomUniformLike<low=2.0, high=2.0>(p)
        c = RandomNormal<shape=[2], mean=1.0, scale=0.0>()  d = RandomNormalLike<mean=4.0, scale=0.0, dtype=11>(p)
        e = Bernoulli(p)  logits = Log(p)  f = Multinomial<sample_size=2, dtype=7>(logits)
    }""")
    p = np.array([[0, 1], [1, 0]], "float32")
    fills = [np.full(2, 3, "float32"), np.full_like(p, 2), np.ones(2, "float32"), np.full((2, 2), 4.0)]
    cross_check(model, [p], expected=[[*fills, p, np.array([[1, 1], [0, 0]])]])


def test_a_seed_gives_the_same_numbers_however_the_model_is_run():
    model = parse("g (float[n] x) => (y) { y = RandomUniformLike<seed=7.0>(x) }")
    (folded,) = interpreter(model, shape={"n": 50})([random(50)])
    cross_check(model, [random(50)], [random(50)], expected=[[folded]] * 2, rtol=0, atol=0)


def test_unseeded_nodes_and_runs_differ():
    run = runner(parse("g (double[50] x) => (a, b) { a = RandomUniformLike(x)  b = RandomUniformLike(x) }"))
    first, second = run([np.zeros(50)]), run([np.zeros(50)])
    assert np.unique(first).size == 100
    if not importlib.util.find_spec("tvm.relay"):  # Relay has no source of entropy at run time
        assert np.unique([first, second]).size == 200


def test_each_iteration_draws_anew():
    model = parse("""g (int64 count, double[3, 4] rows) => (draws, seeded, scanned) {
        draws, seeded = Loop(count, "") <body = outer (int64 i, bool go) => (bool on, a, b) {
            on = Identity(go)
            a, b = Loop(count, "") <body = inner (int64 j, bool more) => (bool still, c, d) {
                still = Identity(more)
                c = RandomUniform<shape=[4], dtype=11>()
                d = RandomUniform<shape=[4], dtype=11, seed=1.0>()
            }>
        }>
        scanned = Scan<num_scan_inputs=1, body = each (row) => (e) { e = RandomNormalLike<seed=1.0>(row) }>(rows)
    }""")
    results = runner(model)([np.array(3), np.zeros((3, 4))])
    assert [np.unique(y).size for y in results] == [36, 36, 12]


@pytest.mark.parametrize(
    ("opset", "attributes", "mask_type"),
    [(6, "<is_test=1>", "float32"), (7, "", "float32"), (10, "", bool), (13, "", bool)],
)
def test_dropout_does_nothing_in_inference(opset, attributes, mask_type):
    model, x = parse(f"g (float[n] x) => (y, mask) {{ y, mask = Dropout{attributes}(x) }}", opset), random(5)
    cross_check(model, [x], expected=[[x, np.ones(5, mask_type)]])


def test_dropout_trains_before_opset_7_unless_told_otherwise():
    (y,) = interpreter(parse("g (float[n] x) => (y) { y = Dropout<ratio=0.75>(x) }", 6))([np.ones(500, "float32")])
    assert set(y) == {0, 4}


def test_a_result_that_is_no_float():
    with pytest.raises(ModelError, match="set the attribute 'dtype'"):
        interpreter(parse("g (int64[2] x) => (y) { y = RandomNormalLike(x) }"))

import numpy as np
import pytest

from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.graphs import graph

NODES = """
    a = Softmax(x)  b = Softmax<axis=0>(x)  c = Softmax<axis=-2>(x)
    d = LogSoftmax(x)  e = LogSoftmax<axis=0>(x)  f = Hardmax(x)  g = Hardmax<axis=-3>(x)"""


@pytest.mark.parametrize("opset", [11, 13])
def test_one_axis_from_opset_13_and_all_later_axes_before(opset):
    ties = random(2, 3, 4, dtype="int32").astype("float32")
    cross_check(graph("float[n,3,m] x", NODES, opset=opset), [random(2, 3, 4)], [1000 * random(1, 3, 5)], [ties])


def test_empty_tensors():
    run = interpreter(graph("float[n,3,m] x", NODES))
    for x in (random(0, 3, 2), random(2, 3, 0)):
        assert_same(run([x]), [x] * 7)


def test_infinities_and_nan():
    x = np.float32([[0, -np.inf, 0], [-np.inf] * 3, [1, np.nan, 2], [1, np.inf, 2]])
    probabilities = np.float32([[0.5, 0, 0.5], *[[np.nan] * 3] * 3])
    logarithms = np.float32([[np.log(0.5), -np.inf, np.log(0.5)], *[[np.nan] * 3] * 3])
    cross_check(graph("float[4,3] x", "a = Softmax(x)  b = LogSoftmax(x)"), [x], expected=[[probabilities, logarithms]])


@pytest.mark.parametrize(("name", "dtype", "rtol"), [("float", "float32", 1e-5), ("double", "float64", 1e-11)])
def test_log_softmax_keeps_the_logarithm_of_a_probability_near_one(name, dtype, rtol):
    """onnxruntime rounds it to zero."""
    gaps = np.array([1, 4, 5, 9, 10, 18, 40.0])
    x = np.stack([0 * gaps, -gaps], 1)
    expected = (x - np.log1p(np.exp(-gaps))[:, None]).astype(dtype)
    cross_check(
        graph(f"{name}[7,2] x", "y = LogSoftmax(x)"), [x.astype(dtype)], expected=[[expected]], rtol=rtol, atol=0
    )


def test_a_probability_may_be_subnormal():
    x = np.float32([[0, -gap, -1e4] for gap in (86, 87.5, 88.2, 90, 95, 100, 103, 104.5, 110)])
    expected = np.exp(x.astype(np.float64)).astype(np.float32)
    cross_check(graph("float[9,3] x", "y = Softmax(x)"), [x], expected=[[expected]], rtol=2e-5, atol=1.5e-45)


def test_half_precision():
    x = random(2, 3, 4, dtype="float16")
    cross_check(graph("float16[2,3,4] x", NODES), [x], rtol=1e-3, atol=1e-4)


def test_hardmax_passes_over_nan_unless_it_comes_first():
    x = np.float32([[np.nan, 1, 2], [3, np.nan, 2], [1, 2, np.nan], [np.nan] * 3, [-np.inf, np.nan, -np.inf]])
    long = np.float32([np.where(np.arange(40) == at, np.nan, np.arange(40)) for at in (0, 20, 39)])
    cross_check(graph("float[n,m] x", "y = Hardmax(x)"), [x], [long])


def test_hardmax_marks_the_largest_number_where_onnxruntime_loses_it_to_a_nan():
    """From four elements on, onnxruntime compares vectors, and a NaN can hide the others in its lane."""
    model = graph("float[n,m] x", "y = Hardmax(x)")
    x = np.where(np.eye(16, dtype=bool), np.nan, np.arange(16)).astype("float32")[1:]
    largest = np.eye(16, dtype="float32")[np.nanargmax(x, 1)]
    assert_same(interpreter(model)([x]), [largest])
    assert (oracle(model, [x])[0] == largest).all(1).mean() > 0.5

"""Decomposed forms are put back together, and look-alikes are not."""

import numpy as np
import onnx
import pytest

from relay_onnx.importer import import_model
from tests.support.checking import assert_same, interpreter, oracle, parse, random

CONSTANTS = """<float half = {0.5}, float one = {1}, float two = {2}, float three = {3}, float root = {1.41421356},
    float eps = {0.001}, float c = {0.044715}, float k = {0.79788456}, int64[1] last = {-1}, int64[1] first = {0},
    float[4] g = {1, 2, 3, 4}, float[4] h = {4, 1, 0, 2}>"""
NORMALISE = """m = ReduceMean(x, {0}) d = Sub(x, m) s = Pow(d, two) v = ReduceMean(s, {0}) e = Add(v, eps) r = Sqrt(e)
    n = Div(d, r) a = Mul(n, g) y = Add(h, a)"""
SOFTMAX = "m = ReduceMax(x, first) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, {}) y = Div(e, s)"
ERF = "d = Div(x, {}) e = Erf(d) a = Add(e, one)"


def names(model, *inputs):
    assert_same(interpreter(model)(inputs), oracle(model, inputs), 1e-4, 1e-5)
    return [node.op.name for node in import_model(model).graph.nodes]


def graph(body):
    return parse(f"g(float[3,4] x) => (float[3,4] y) {CONSTANTS} {{ {body} }}")


@pytest.mark.parametrize(
    ("body", "composite"),
    [
        (NORMALISE.format("last"), "layer_norm"),
        (SOFTMAX.format("first"), "softmax"),
        (ERF.format("root") + " b = Mul(x, a) y = Mul(b, half)", "gelu"),
        (ERF.format("root") + " b = Mul(half, a) y = Mul(x, b)", "gelu"),
        (
            "b = Mul(x, half) p = Pow(x, three) q = Mul(p, c) s = Add(x, q) u = Mul(s, k) t = Tanh(u) a = Add(t, one) "
            "y = Mul(b, a)",
            "gelu_tanh",
        ),
    ],
)
def test_recognised(body, composite):
    assert names(graph(body), random(3, 4)) == [composite]


@pytest.mark.parametrize(
    "body", [NORMALISE.format("first"), SOFTMAX.format("last"), ERF.format("two") + " b = Mul(x, a) y = Mul(b, half)"]
)
def test_left_alone(body):
    assert not {"layer_norm", "softmax", "gelu"} & set(names(graph(body), random(3, 4)))


@pytest.mark.parametrize("bias", ["", ", b"])
def test_batch_norm_folds_into_the_convolution_before_it(bias):
    model = parse(f"""g(float[1,2,4,4] x) => (float[1,3,3,3] y) {{
        p = Conv(x, w{bias}) y = BatchNormalization(p, s, b, m, v) }}""")
    arrays = {"w": random(3, 2, 2, 2), "v": np.abs(random(3))} | {n: random(3, seed=i) for i, n in enumerate("sbm", 1)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    assert names(model, random(1, 2, 4, 4)) == ["conv", "add"]

import numpy as np
import pytest

from relay_onnx import ModelError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import EDGES, each, graph

ACTIVATIONS = "Relu LeakyRelu ThresholdedRelu Shrink Elu Selu Celu Sigmoid HardSigmoid HardSwish Softsign Softplus Mish"


def test_defaults():
    cross_check(graph("float[n] x", each(ACTIVATIONS, "(x)")), [3 * random(50)], [EDGES[3:]], [random(0)])


def test_nan_and_infinity():
    operators = "Relu LeakyRelu ThresholdedRelu Shrink Elu Selu Sigmoid HardSigmoid Softsign Softplus"
    cross_check(graph("float[3] x", each(operators, "(x)")), [EDGES[:3]])


def test_attributes():
    nodes = """
        leaky = LeakyRelu <alpha = 1.5> (x)
        thresholded = ThresholdedRelu <alpha = -0.5> (x)
        shrunk = Shrink <bias = 0.25, lambd = 1.0> (x)
        elu = Elu <alpha = 2.0> (x)
        selu = Selu <alpha = 2.0, gamma = 3.0> (x)
        celu = Celu <alpha = 0.5> (x)
        hard = HardSigmoid <alpha = 0.5, beta = 0.25> (x)
        gelu = Gelu (x)
        approximate = Gelu <approximate = "tanh"> (x)"""
    cross_check(graph("float[50] x", nodes), [3 * random(50)])


def test_float16():
    model = graph("float16[50] x", each("Relu LeakyRelu Elu Sigmoid HardSigmoid Softplus", "(x)"))
    cross_check(model, [random(50, dtype="float16")], rtol=1e-3)


def test_softplus_is_accurate_in_both_tails():
    x = np.float32([-80, -30, -10, 20, 90, 1e4])
    cross_check(graph("float[6] x", "y = Softplus (x)"), [x], expected=[[np.logaddexp(x, 0)]], atol=0)


def test_gated_activations():
    nodes = """
        swish = Swish <alpha = 0.5> (a)
        swiglu = SwiGLU <alpha = 2.0> (a, b)
        geglu = GeGLU (a, b)
        approximate = GeGLU <approximate = "tanh"> (a, b)"""
    cross_check(graph("float[n, 4] a, float[m, 4] b", nodes, opset=29), [random(3, 4), random(3, 4, seed=1)])
    with pytest.raises(ModelError, match="the linear input and the gate"):
        interpreter(graph("float[3, 4] a, float[1, 4] b", "y = SwiGLU (a, b)", opset=29))


def test_clip_with_each_bound_constant_omitted_or_given_at_run_time():
    bounds = ["", ", one", ', "", one', ", minus, one", ", one, minus", ", low", ', "", high', ", low, high"]
    nodes = "\n".join(f"y{position} = Clip (x{text})" for position, text in enumerate(bounds))
    model = graph("float[14] x, float low, float high", nodes, "float one = {1}, float minus = {-1}")
    cross_check(model, [EDGES, np.float32(-2), np.float32(0.75)], [EDGES, np.float32(3), np.float32(2)])


def test_clip_by_attributes():
    nodes = "both = Clip <min = -1.0, max = 0.5> (x)\n upper = Clip <max = 0.0> (x)"
    cross_check(graph("float[14] x", nodes, opset=10), [EDGES])


def test_a_clip_bound_of_nan_bounds_nothing():
    bounds = ["none, one", "one, none", "none, none", "none", "low, high"]
    nodes = "\n".join(f"y{position} = Clip (x, {text})" for position, text in enumerate(bounds))
    model = graph("float[14] x, float low, float high", nodes, "float one = {1}, float none = {nan}")
    nan, one = np.float32([np.nan, 1])
    cross_check(model, [EDGES, nan, one], [EDGES, one, nan], [EDGES, nan, nan])


def test_a_clip_attribute_of_nan_bounds_nothing():
    """onnxruntime refuses it, so it means what the same input does."""
    model = graph("float[14] x", "y = Clip <min = nan, max = 1.0> (x)", opset=10)
    cross_check(model, [EDGES], expected=[[np.minimum(EDGES, 1)]])


def test_integers():
    nodes = 'relu = Relu (x)\n upper = Clip (x, "", three)\n lower = Clip (x, three)\n shrunk = Shrink <bias = 2.0> (x)'
    cross_check(graph("int32[20] x", nodes, "int32 three = {3}"), [random(20, dtype="int32")])


def test_prelu_broadcasts_from_the_right():
    cross_check(graph("float[2, 3, 3] x, float[3] slope", "y = PRelu (x, slope)"), [random(2, 3, 3), random(3)])


def test_prelu_has_a_slope_for_each_channel_before_opset_7():
    x, slope = random(2, 3, 3), random(3)
    model = graph("float[2, 3, 3] x, float[3] slope", "y = PRelu (x, slope)", opset=6)
    cross_check(model, [x, slope], expected=[[np.where(x < 0, slope[:, None] * x, x)]])

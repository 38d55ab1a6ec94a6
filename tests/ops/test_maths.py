import numpy as np
import pytest

from tests.support.checking import cross_check, random
from tests.support.graphs import EDGES, each, graph
from tests.support.releases import IS_OLD_ONNXRUNTIME


@pytest.mark.parametrize(
    "operators",
    [
        "Abs Neg Sign Floor Ceil Round Reciprocal Sqrt IsNaN",
        "Exp Log Erf Tanh Sinh Cosh",
        "Asin Acos Atan Asinh Acosh Atanh",
    ],
)
def test_functions_of_floats(operators):
    edges = EDGES[1:] if IS_OLD_ONNXRUNTIME and "Erf" in operators else EDGES  # its Erf of NaN is 1
    cross_check(graph("float[n] x", each(operators, "(x)")), [edges], [3 * random(40)], [random(0)])


def test_circular_functions():
    cross_check(graph("float[n] x", each("Sin Cos Tan", "(x)")), [EDGES[:-2]], [3 * random(40)])


def test_doubles_keep_their_precision():
    model = graph("double[40] x", each("Sqrt Exp Log Sin Cos Tanh Reciprocal", "(x)"))
    cross_check(model, [abs(random(40, dtype="float64"))], rtol=1e-13, atol=0)


def test_halves_round_to_even():
    x = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 8388609])
    cross_check(graph("float[8] x", "y = Round (x)"), [x], rtol=0, atol=0)


def test_functions_of_integers():
    model = graph("int32[20] x, uint8[3] u", each("Abs Neg Sign", "(x)") + each("Abs Sign", "(u)"))
    cross_check(model, [random(20, dtype="int32"), np.uint8([0, 1, 200])])


@pytest.mark.parametrize(("name", "dtype", "rtol"), [("float", np.float32, 1e-6), ("double", np.float64, 2e-15)])
def test_expm1_and_log1p_are_accurate_near_zero(name, dtype, rtol):
    small = np.geomspace(1e-30, 0.9, 200)
    x = np.concatenate([small, -small, np.linspace(-0.3, 0.3, 101), [np.nan, np.inf, -np.inf, -1, 30]]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = [np.expm1(x), np.log1p(x)]
    model = graph(f"{name}[n] x", each("Expm1 Log1p", "(x)"), opset=29)
    cross_check(model, [x], expected=[expected], rtol=rtol, atol=0)


def test_infinities_of_either_sign():
    attributes = [f"<detect_negative = {low}, detect_positive = {high}> (x)" for low in (0, 1) for high in (0, 1)]
    cross_check(graph("float[14] x", "".join(each("IsInf", text) for text in attributes)), [EDGES])

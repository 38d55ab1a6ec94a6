import math
import re

import numpy as np
import pytest

from relay_onnx.testing.contexts import TARGETS
from tests.support.checking import parse, runner
from tests.support.graphs import each, graph

SPECIAL = [0.0, -0.0, 1e-30, -1e-8, 88.7, 88.8, -87.5, -103.0, -110.0, 1e30, -1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(("operator", "exact"), [("Exp", np.exp), ("Tanh", np.tanh), ("Erf", np.vectorize(math.erf))])
def test_polynomials_are_accurate_everywhere(operator, exact):
    x = np.concatenate([np.linspace(-12, 12, 200_001), np.linspace(-87, 88, 50_001), SPECIAL]).astype(np.float32)
    (y,) = runner(parse(f"g(float[n] x) => (float[n] y) {{ y = {operator}(x) }}"))([x])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(y, exact(x.astype(np.float64)).astype(np.float32), rtol=5e-7, atol=2e-45)


def test_fused_floats_are_not_simplified_as_reals():
    model = parse("""g(float[3] x, float[3] big) => (float[3] absorbed, float[3] difference, float[3] product)
        <float zero = {0}> { s = Add(x, big) absorbed = Sub(s, big) difference = Sub(x, x) product = Mul(x, zero) }""")
    absorbed, difference, product = runner(model)([np.float32([1, np.nan, np.inf]), np.float32([1e30] * 3)])
    np.testing.assert_array_equal(absorbed, [0, np.nan, np.inf])
    np.testing.assert_array_equal(difference, [0, np.nan, np.nan])
    np.testing.assert_array_equal(product, [0, np.nan, np.nan])


def test_signed_integers_wrap_around_within_a_fused_kernel():
    model = parse("g(int32[2] x) => (bool[2] y) <int32 one = {1}> { next = Add(x, one) y = Greater(next, x) }")
    np.testing.assert_array_equal(runner(model)([np.int32([0, 2**31 - 1])])[0], [True, False])


def test_unsigned_integers_wrap_around_within_a_fused_kernel():
    model = parse("""g(uint64[2] x) => (uint64[2] y) <uint64 k = {11400714819323198485}>
        { a = Add(x, k) b = Mul(a, k) y = Sub(b, a) }""")
    x, k = np.uint64([1, 2**64 - 1]), np.uint64(11400714819323198485)
    np.testing.assert_array_equal(runner(model)([x])[0], (x + k) * k - (x + k))


def test_a_long_chain_of_reused_values_compiles():
    steps = " ".join(f"a{i} = Mul(x{i}, x{i}) x{i + 1} = Sub(a{i}, x{i})" for i in range(150))
    x = expected = np.float32([0.25, -0.5, 0.75])
    for _ in range(150):
        expected = expected * expected - expected
    np.testing.assert_allclose(
        runner(parse(f"g(float[3] x0) => (float[3] x150) {{ {steps} }}"))([x])[0], expected, 1e-4
    )


@pytest.mark.parametrize("target", ["llvm", "baseline"])
@pytest.mark.parametrize(
    ("dtype", "rtol", "operators"),
    [("float32", 3e-7, "Log Sin Cos Tan Asin Acos Atan"), ("float64", 1e-15, "Exp Tanh Sin")],
)
def test_the_formulas_that_replace_the_math_library(target, dtype, rtol, operators):
    magnitudes = np.geomspace(1e-45, 1e38, 20_001)
    zeros_of_sines = np.arange(-5000, 5000) * 67 * np.pi / 2
    spans = [np.linspace(-end, end, 20_001) for end in (1, 25, 760)]
    x = np.concatenate([SPECIAL, magnitudes, -magnitudes, zeros_of_sines, *spans, SPECIAL]).astype(dtype)
    model = graph(f"{'float' if dtype == 'float32' else 'double'}[n] x", each(operators, "(x)"))
    for name, y in zip(operators.lower().split(), runner(model, TARGETS[target])([x]), strict=True):
        with np.errstate(all="ignore"):
            exact = getattr(np, re.sub("^a", "arc", name))(x.astype(np.float64)).astype(dtype)
        np.testing.assert_allclose(y, exact, rtol, np.finfo(dtype).smallest_subnormal, err_msg=name)
        np.testing.assert_array_equal(np.signbit(y[exact == 0]), np.signbit(exact[exact == 0]), err_msg=name)


def test_remainders_of_floats_are_exact():
    sizes = np.concatenate([SPECIAL, np.geomspace(1e-44, 1e38, 150), -np.arange(100) / 10]).astype(np.float32)
    a, b = (grid.ravel() for grid in np.meshgrid(sizes, sizes))
    (y,) = runner(graph("float[n] a, float[n] b", "y = Mod<fmod=1>(a, b)"))([a, b])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y, np.fmod(a, b))

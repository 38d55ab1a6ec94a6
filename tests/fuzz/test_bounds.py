"""Tolerances are tight, except just where a graph is ill-conditioned."""

import numpy as np
import pytest

from tests.fuzz.bounds import Bounds
from tests.fuzz.case import Case
from tests.fuzz.trial import ILL_CONDITIONED, REJECTED, judge
from tests.support.checking import random
from tests.support.graphs import graph


def bounds_of(model, **feeds):
    return Bounds.of(Case(model, [feeds]))[0]


def test_one_element_that_is_slightly_off():
    model = graph("float[9, 64] x, float[64, 9] w", "_p = MatMul(x, w) y = Softplus(_p)")
    bounds = bounds_of(model, x=random(9, 64), w=random(64, 9) / 8)
    y = bounds.expected[0].copy()
    y[2, 3] += 1e-6
    assert bounds.complaint([y]) is None
    y[2, 3] += 1e-4
    assert bounds.complaint([y]).startswith("1 of the 81 elements of y are off. y[2, 3]")


@pytest.mark.parametrize("spoil", [np.float64, np.ravel, lambda y: np.where(y > 1, np.float32("nan"), y)])
def test_another_dtype_another_shape_or_a_nan(spoil):
    bounds = bounds_of(graph("float[4, 5] x", "y = Exp(x)"), x=random(4, 5))
    assert bounds.complaint([spoil(bounds.expected[0])])


def test_only_a_value_at_a_tie_may_round_the_other_way():
    model = graph("float[2] x", "y = QuantizeLinear(x, scale)", "float scale = {0.1}")
    bounds = bounds_of(model, x=np.float32([0.25, 0.251]))
    assert bounds.complaint([np.uint8([2, 3])]) is None
    assert bounds.complaint([np.uint8([3, 3])]) is None
    assert bounds.complaint([np.uint8([3, 2])])


def test_a_long_sum_may_be_exact_but_may_not_drift():
    x = np.full((1, 1, 2_000_000), 0.1, np.float32)
    bounds = bounds_of(graph("float[1, 1, n] x", "y = GlobalAveragePool(x)"), x=x)
    assert bounds.complaint([x[..., :1]]) is None
    assert bounds.complaint([x.cumsum(-1)[..., -1:] / x.size])


def test_float16_may_round_between_nodes_but_may_not_overflow():
    model = graph("float16[n] x", "_square = Mul(x, x) y = Sqrt(_square)")
    for scale, is_right in ((1, True), (300, False)):
        x = scale * random(50, dtype="float16")
        with np.errstate(over="ignore"):
            assert (bounds_of(model, x=x).complaint([np.sqrt(x * x)]) is None) == is_right


def test_an_answer_that_is_all_rounding_is_not_called_a_pass():
    model = graph("float[n] x", "_sum = Add(x, big) y = Sub(_sum, big)", "float big = {1e7}")
    verdict = judge(Case(model, [{"x": random(50)}]), lambda _: lambda feeds: [feeds["x"]])
    assert verdict.outcome == ILL_CONDITIONED


def test_an_invalid_graph_is_not_called_a_pass():
    case = Case(graph("float[2] x, float[3] z", "y = Add(x, z)"), [{"x": random(2), "z": random(3)}])
    assert judge(case, compiler=None).outcome == REJECTED

import numpy as np
import pytest

from relay_onnx import InputError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import each, graph

VARIANTS = [f"<exclusive = {exclusive}, reverse = {reverse}> (x, axis)" for exclusive in (0, 1) for reverse in (0, 1)]


def test_cum_sum():
    model = graph("float[n, 3] x", "".join(each("CumSum", text) for text in VARIANTS), "int64 axis = {0}")
    cross_check(model, [random(4, 3)], [random(0, 3)], [np.float32([[1, np.inf, np.nan], [2, 3, 4]])])


def test_cum_prod():
    model = graph("int64[2, 4] x", "".join(each("CumProd", text) for text in VARIANTS), "int32 axis = {-1}", opset=26)
    cross_check(model, [np.int64([[2, 3, 0, 5], [-1, 4, 2, 7]])])


def test_a_run_time_axis():
    model = graph("float[2, 3, 4] x, int32 axis", each("CumSum", VARIANTS[0]) + each("CumSum", VARIANTS[3]))
    cross_check(model, *([random(2, 3, 4), np.int32(axis)] for axis in (0, 1, -1)))
    with pytest.raises(InputError, match="out of range"):
        interpreter(model)([random(2, 3, 4), np.int32(3)])


def test_log_cum_sum_exp_is_stable_in_every_prefix():
    edges = np.float32(
        [[-1000, -1000, 1000, 0, 1000], [-np.inf, -np.inf, 1, np.inf, np.inf], [0, np.inf, np.nan, 1, 2]]
    )
    datasets = [edges, random(3, 37), random(3, 1), random(3, 0)]
    with np.errstate(invalid="ignore"):
        expected = [[np.logaddexp.accumulate(x, 1)] for x in datasets]
    model = graph("float[3, n] x", "y = LogCumSumExp <axis = -1> (x)", opset=29)
    cross_check(model, *([x] for x in datasets), expected=expected)

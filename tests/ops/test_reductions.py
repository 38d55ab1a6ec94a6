import numpy as np
import pytest

from relay_onnx import InputError
from tests.support.checking import assert_same, cross_check, interpreter, random
from tests.support.graphs import each, graph, ints

SUMS = "ReduceSum ReduceSumSquare ReduceL1 ReduceL2"
OTHERS = "ReduceProd ReduceMax ReduceMin ReduceMean ReduceLogSum ReduceLogSumExp"


@pytest.mark.parametrize("operands", ["(x, outer)", "<keepdims = 0> (x)"])
def test_every_reduction(operands):
    model = graph("float[n, 3, 4] x", each(f"{SUMS} {OTHERS}", operands), "int64[2] outer = {-1, 0}")
    cross_check(model, [abs(random(2, 3, 4))], [random(1, 3, 4)])


def test_axes_as_an_attribute():
    model = graph("float[2, 3, 4] x", each(f"{SUMS} {OTHERS}", "<axes = [1], keepdims = 0> (x)"), opset=12)
    cross_check(model, [abs(random(2, 3, 4))])


def test_run_time_axes():
    nodes = each("ReduceSum ReduceMean", "(x, axes)") + each("ReduceMax", "<keepdims = 0> (x, axes)")
    model = graph("float[2, n, 4] x, int64[2] axes", nodes)
    cross_check(model, *([random(2, 3, 4), ints(*axes)] for axes in [(0, 1), (-1, 0), (1, 2)]))
    with pytest.raises(InputError, match="out of range for rank 3"):
        interpreter(model)([random(2, 3, 4), ints(0, 3)])


def test_no_axes_can_mean_no_reduction_and_still_apply_the_function():
    nodes = each("ReduceSum ReduceSumSquare ReduceL1 ReduceLogSum", "<noop_with_empty_axes = 1> (x, none)")
    x = abs(random(2, 3))
    model = graph("float[2, 3] x, int64[0] none", nodes + "all = ReduceMax (x, none)")
    cross_check(model, [x, ints()], expected=[[x, x * x, x, np.log(x), x.max(keepdims=True)]])


def test_reducing_nothing_gives_the_identity():
    nodes = each("ReduceSum ReduceProd ReduceMax ReduceMin ReduceL2 ReduceLogSumExp", "(x, last)")
    expected = [np.full((2, 1), identity, np.float32) for identity in (0, 1, -np.inf, np.inf, 0, -np.inf)]
    cross_check(graph("float[2, n] x", nodes, "int64[1] last = {1}"), [random(2, 0)], expected=[expected])


def test_nan_infinities_and_huge_values():
    x = np.float32([[1, np.nan], [np.nan, 1], [-np.inf, -np.inf], [np.inf, 1], [1000, 1000], [-1000, -1000]])
    model = graph(
        "float[6, 2] x", each("ReduceMax ReduceMin ReduceLogSumExp", "<keepdims = 0> (x, last)"), "int64[1] last = {1}"
    )
    with np.errstate(invalid="ignore"):
        cross_check(model, [x], expected=[[x.max(1), x.min(1), np.logaddexp(*x.T)]])


def test_integers_and_booleans():
    nodes = each(f"{SUMS} ReduceProd ReduceMax ReduceMin ReduceMean", "(x, last)") + each(
        "ReduceMax ReduceMin", "(p, last)"
    )
    model = graph("int32[5, 3] x, bool[6, 2] p", nodes, "int64[1] last = {1}")
    cross_check(model, [random(5, 3, dtype="int32"), random(6, 2, dtype="bool")])


def test_the_mean_of_integers_whose_sum_overflows():
    run = interpreter(graph("int32[3] x", "y = ReduceMean (x)"))
    assert_same(run([np.int32([2**31 - 1, 2**31 - 1, 5])]), [np.int32([1431655766])])


def test_float16_accumulates_in_float32():
    model = graph("float16[5000] x", each("ReduceSum ReduceMean", "<keepdims = 0> (x)"))
    cross_check(model, [np.ones(5000, np.float16)], expected=[[np.float16(5000), np.float16(1)]])

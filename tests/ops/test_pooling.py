import platform
import warnings

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from relay_onnx import InputError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.graphs import declared, graph
from tests.support.releases import IS_OLD_ONNXRUNTIME


def line(*elements, dtype="float32"):
    return np.array([[elements]], dtype)


def test_max_pool():
    nodes = """
        plain = MaxPool<kernel_shape=[2, 3]>(x)
        padded = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 2, 1]>(x)
        rounded = MaxPool<kernel_shape=[3, 2], strides=[3, 2], dilations=[1, 2], ceil_mode=1>(x)
        same = MaxPool<kernel_shape=[2, 2], auto_pad="SAME_LOWER">(x)
        a, by_row = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1]>(x)
        b, by_column = MaxPool<kernel_shape=[3, 2], strides=[2, 3], storage_order=1, ceil_mode=1>(x)"""
    ties = random(2, 3, 7, 8, dtype="int32").astype("float32")
    cross_check(graph("float[2,3,7,8] x", nodes), [random(2, 3, 7, 8)], [ties])


def test_max_pool_of_bytes_ignores_the_padding():
    nodes = """
        a = MaxPool<kernel_shape=[2, 2], pads=[1, 1, 1, 1]>(signed)
        b, where = MaxPool<kernel_shape=[2, 2, 2], pads=[1, 0, 1, 0, 1, 1], storage_order=1>(unsigned)"""
    model = graph("int8[1,2,3,3] signed, uint8[1,2,2,3,4] unsigned", nodes)
    cross_check(model, [random(1, 2, 3, 3, dtype="int8") - 100, random(1, 2, 2, 3, 4, dtype="uint8") + 1])


def test_indices_of_the_least_value_and_of_nan_are_inside_the_input():
    model = graph("float[1,1,3] x", "y, at = MaxPool<kernel_shape=[2], pads=[1, 1]>(x)")
    expected = [line(-np.inf, -np.inf, np.nan, np.nan), line(0, 0, 2, 2, dtype="int64")]
    cross_check(model, [line(-np.inf, -np.inf, np.nan)], expected=[expected])


def test_global_max_pool_passes_over_nan():
    model = graph("float[1,c,n] x", "y = GlobalMaxPool(x)")
    short = np.float32([[[np.nan, 1, 2], [3, np.nan, 2], [1, 2, np.nan]]])
    long = np.float32([[[np.nan, *range(15)], [*range(5), np.nan, *range(10)], [np.nan] * 16]])
    cross_check(model, [short], [long])


def test_max_pools_treat_a_nan_alike_wherever_it_lies():
    """The specification is silent, and onnxruntime has no one answer: it keeps a NaN only in some lanes of a vector."""
    model = graph("float[1,4,2,2] x", "whole = GlobalMaxPool(x)  sliding = MaxPool<kernel_shape=[2, 2]>(x)")
    x = np.where(np.eye(4, dtype=bool), np.nan, 1).astype("float32").reshape(1, 4, 2, 2)
    ones = np.ones((1, 4, 1, 1), "float32")
    cross_check(model, [x], expected=[[ones, np.nan * ones]])
    if platform.machine() == "x86_64":  # other processors' vector maximum differs
        assert [np.isnan(y).sum() for y in oracle(model, [x])] == [1, 1]


def test_average_and_lp_pools():
    nodes = """
        plain = AveragePool<kernel_shape=[2, 3], strides=[2, 1]>(x)
        without = AveragePool<kernel_shape=[3, 3], pads=[1, 2, 0, 1]>(x)
        counted = AveragePool<kernel_shape=[3, 3], pads=[1, 2, 0, 1], count_include_pad=1>(x)
        overhang = AveragePool<kernel_shape=[3,3], strides=[3,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)
        dilated = AveragePool<kernel_shape=[2, 2], dilations=[2, 3], strides=[2, 3], ceil_mode=1>(x)
        l1 = LpPool<kernel_shape=[2, 2], p=1, auto_pad="SAME_UPPER">(x)
        l2 = LpPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1>(x)
        l3 = LpPool<kernel_shape=[2, 2], p=3, dilations=[2, 2], pads=[1, 1, 0, 0]>(x)"""
    cross_check(graph("float[2,3,6,8] x", nodes), [random(2, 3, 6, 8)])


def test_pools_with_open_dims():
    nodes = """
        a = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)
        b = AveragePool<kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER">(x)
        c = GlobalAveragePool(x)  d = GlobalMaxPool(x)  e = GlobalLpPool<p=3>(x)"""
    cross_check(graph("float[n,2,h,w] x", nodes), [random(2, 2, 5, 6)], [random(1, 2, 8, 3)])


def test_first_opset():
    nodes = """
        a = MaxPool<kernel_shape=[2]>(x)  b = AveragePool<kernel_shape=[2], pads=[1, 0]>(x)
        c = LpPool<kernel_shape=[2], p=0.5>(x)  d = GlobalLpPool<p=0.5>(x)"""
    expected = [line(1, 9), line(1, -1.5, 2.5), line(9, 25), line(36)]
    cross_check(graph("float[1,1,3] x", nodes, opset=1), [line(1, -4, 9)], expected=[expected])


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    model = graph("float[1,1,n] x", "y = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)")
    assert_same(interpreter(model)([line(1, 2, 3)]), [line(1, 3)])
    assert_same(interpreter(model)([line(1, 2, 3, 4)]), [line(1, 3, 4)])


def test_the_overhang_of_ceil_mode_is_padding_from_opset_22():
    """As in ONNX's test data. Before that it is not, as in onnxruntime and PyTorch."""
    node = "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)"
    with pytest.warns(UserWarning, match="onnxruntime and PyTorch leave the overhang out"):
        cross_check(graph("float[1,1,3] x", node, opset=22), [line(1, 3, 4)], expected=[[line(2, 2)]])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(interpreter(graph("float[1,1,4] x", node, opset=22))([line(1, 3, 4, 6)]), [line(2, 5)])
        assert_same(interpreter(graph("float[1,1,3] x", node, opset=21))([line(1, 3, 4)]), [line(2, 4)])


def test_ceil_mode_does_not_enlarge_valid_pooling():
    """The specification's formulas agree for both modes. onnxruntime rounds up."""
    model = graph("float[1,1,3] x", 'y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1>(x)')
    assert_same(interpreter(model)([line(1, 2, 3)]), [line(2)])


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))

    def ints(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    op = draw(st.sampled_from(["MaxPool", "AveragePool", "LpPool"]))
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    kernel, strides = ints(1, 4), ints(1, 3)
    dilations = [1] * rank if auto_pad.startswith("SAME") else ints(1, 2)  # onnxruntime cannot combine them
    attributes = f'kernel_shape={kernel}, strides={strides}, dilations={dilations}, auto_pad="{auto_pad}"'
    if auto_pad == "NOTSET":
        pads = [draw(st.integers(0, taps - 1)) for taps in kernel * 2]
        attributes += f", pads={pads}, ceil_mode={draw(st.integers(0, 1))}"
    elif auto_pad != "VALID":
        assume(all(np.less_equal(strides, kernel)))  # onnxruntime crops where SAME needs less than no padding
    option = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op]
    attributes += f", {option}={draw(st.integers(1, 3) if op == 'LpPool' else st.integers(0, 1))}"
    if IS_OLD_ONNXRUNTIME:  # it miscounts the padding of some averages
        assume("count_include_pad=1" not in attributes)
    x = random(draw(st.integers(1, 2)), 2, *(np.multiply(kernel, dilations) + ints(0, 4)).tolist())
    node = f"{'y, at' if op == 'MaxPool' else 'y'} = {op}<{attributes}>(x)"
    return graph(declared("x", x.shape, is_open=draw(st.booleans())), node, opset=21), [x]


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(pools())
def test_random_pools_match_onnxruntime(case):
    model, data = case
    assert_same(interpreter(model)(data), oracle(model, data))


def test_max_unpool_inverts_max_pool():
    nodes = """
        peaks, at = MaxPool<kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1]>(x)
        y = MaxUnpool<kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1]>(peaks, at)"""
    cross_check(graph("float[n,2,4,5] x", nodes), [random(1, 2, 4, 5)], [random(3, 2, 4, 5)])


def test_max_unpool_to_a_run_time_shape():
    model = graph(
        "float[1,1,2] x, int64[1,1,2] at, int64[3] shape", "y = MaxUnpool<kernel_shape=[2], strides=[2]>(x, at, shape)"
    )
    cross_check(model, [line(5, 6), line(1, 2, dtype="int64"), np.array([1, 1, 5])], expected=[[line(0, 5, 6, 0, 0)]])
    with pytest.raises(InputError, match="outside the output"):
        interpreter(model)([line(5, 6), line(1, 5, dtype="int64"), np.array([1, 1, 5])])

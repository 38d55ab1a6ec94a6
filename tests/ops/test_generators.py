import numpy as np
import onnx
import pytest

from relay_onnx import InputError, ModelError
from tests.support.checking import cross_check, interpreter, parse, random
from tests.support.graphs import each, graph, ints


def test_constant_in_every_form():
    nodes = """
        tensor = Constant <value = uint8[1, 2] {3, 250}> ()
        whole = Constant <value_int = -5> ()
        wholes = Constant <value_ints = [1, 2]> ()
        real = Constant <value_float = 0.75> ()
        reals = Constant <value_floats = [1.0, -2.0]> ()
        _word = Constant <value_string = "8"> ()
        _words = Constant <value_strings = ["1.5", "2"]> ()
        word = Cast <to = 7> (_word)
        words = Cast <to = 1> (_words)
        sparse = Constant ()"""
    model = graph("", nodes)
    values, places = map(onnx.numpy_helper.from_array, (np.float32([4, 5]), ints(1, 2)))
    sparse = onnx.helper.make_sparse_tensor(values, places, [2, 2])
    model.graph.node[-1].attribute.append(onnx.helper.make_attribute("sparse_value", sparse))
    expected = [np.uint8([[3, 250]]), np.int64(-5), ints(1, 2), np.float32(0.75), np.float32([1, -2]), np.int64(8)]
    cross_check(model, expected=[[*expected, np.float32([1.5, 2]), np.float32([[0, 4], [5, 0]])]])


@pytest.mark.parametrize("attributes", ["", "<value_int = 1, value_float = 1.0>", "<values = 1>"])
def test_constant_has_exactly_one_form(attributes):
    with pytest.raises(ModelError, match="exactly one"):
        interpreter(graph("", f"y = Constant {attributes} ()"))


def test_constant_of_shape():
    nodes = """
        zeros = ConstantOfShape (shape)
        truths = ConstantOfShape <value = bool[1] {1}> (shape)
        scalar = ConstantOfShape <value = int32[1] {7}> (nothing)"""
    model = graph("int64[2] shape", nodes, "int64[0] nothing = {}")
    cross_check(model, [ints(2, 3)], [ints(4, 0)])
    with pytest.raises(InputError, match="each of the shape must be between 0"):
        interpreter(model)([ints(2, -3)])


def test_initializers_that_are_listed_as_inputs_are_constants():
    model = parse("""
        g (int32[2] shape, int64[2] k, int32[1] depth, float[2] values) => (ones, hot)
        <int32[2] shape = {1, 2}, int32[1] depth = {3}, float[2] values = {0, 1}> {
            ones = ConstantOfShape <value = int64[1] {1}> (shape)
            hot = OneHot (k, depth, values)
        }""")
    cross_check(model, [ints(2, 0)], expected=[[ints([1, 1]), np.float32([[0, 0, 1], [1, 0, 0]])]])


def test_constant_fill():
    nodes = """
        like = ConstantFill <value = 1.5, extra_shape = [2]> (x)
        given = ConstantFill <input_as_shape = 1, dtype = 7, value = 4.0> (shape)
        fixed = ConstantFill <shape = [1, 3]> ()"""
    expected = [np.full((3, 2), 1.5, np.float32), np.full((2, 1), 4), np.zeros((1, 3), np.float32)]
    cross_check(graph("float[n] x, int64[2] shape", nodes, opset=8), [random(3), ints(2, 1)], expected=[expected])


def test_eye_like():
    nodes = "plain = EyeLike (x)\n above = EyeLike <k = 1, dtype = 1> (x)\n below = EyeLike <k = -2, dtype = 7> (x)"
    cross_check(graph("int32[?, ?] x", nodes), [random(4, 3, dtype="int32")], [random(1, 5, dtype="int32")])


def test_trilu():
    nodes = each("Trilu", "(x)") + each("Trilu", "(x, k)") + each("Trilu", "<upper = 0> (x, k)")
    x = np.where(random(2, 3, 4) > 1, np.float32(np.nan), random(2, 3, 4))
    cross_check(graph("float[2, n, m] x, int64 k", nodes), *([x, np.int64(k)] for k in (-9, -1, 0, 2, 9)))


def test_one_hot():
    nodes = each("OneHot", "(k, depth, values)") + each("OneHot", "<axis = 0> (k, depth, values)")
    model = graph("int64[2, 3] k, int64 depth, float[2] values", nodes)
    k = ints([0, 2, -1], [-4, 3, -9])
    cross_check(model, [k, np.int64(3), np.float32([-1, 5])], [k, np.int64(5), np.float32([0, np.inf])])


def test_one_hot_ignores_negative_indices_before_opset_11():
    model = graph("float[2] k", "y = OneHot (k, depth, values)", "float depth = {2}, int32[2] values = {0, 1}", opset=9)
    cross_check(model, [np.float32([1.5, -1])], expected=[[np.int32([[0, 1], [0, 0]])]])


@pytest.mark.parametrize(
    ("name", "dtype", "ranges"),
    [
        ("int64", np.int64, [(0, 5, 1), (10, 3, -3), (2, 2, 1), (5, 0, 2), (-7, 8, 5), (2**60, 2**60 + 4096, 1024)]),
        ("int32", np.int32, [(-(2**31), 2**31 - 1, 2**30), (3, -3, -2)]),
        ("float", np.float32, [(0, 1, 0.25), (0, 0.3, 0.1), (1, -1, -0.3), (1, 0, 1)]),
    ],
)
def test_range_of_run_time_bounds(name, dtype, ranges):
    model = graph(f"{name} start, {name} limit, {name} delta", "y = Range (start, limit, delta)")
    datasets = [[dtype(bound) for bound in bounds] for bounds in ranges]
    expected = [[np.arange(*(bound.item() for bound in bounds)).astype(dtype)] for bounds in datasets]
    cross_check(model, *datasets, expected=expected)
    with pytest.raises(InputError, match="zero"):
        interpreter(model)([dtype(0), dtype(1), dtype(0)])


@pytest.mark.parametrize("bounds", [(-(2**62), 2**62, 2**61), (5, 10, 2**63 - 1)])
def test_a_range_whose_length_would_overflow_is_not_taken_for_empty(bounds):
    run = interpreter(graph("int64 start, int64 limit, int64 delta", "y = Range (start, limit, delta)"))
    with pytest.raises(InputError, match="of zero"):
        run(list(map(np.int64, bounds)))


def test_a_range_of_halves_does_not_stall():
    model = graph("float16 start, float16 limit, float16 delta", "y = Range (start, limit, delta)", opset=27)
    (y,) = interpreter(model)([np.float16(2048), np.float16(2056), np.float16(1)])
    assert y.tolist() == [2048, 2048, 2050, 2052, 2052, 2052, 2054, 2056]

import numpy as np
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import each, graph, ints


def test_shape_size_and_identity():
    windows = ["", "<start = 1>", "<end = -1>", "<start = -9, end = 9>", "<start = 2, end = 1>"]
    nodes = "".join(each("Shape", f"{window} (x)") for window in windows) + each("Size Identity", "(x)")
    model = graph("float[n, 3, m] x, float scalar", nodes + each("Shape Size", "(scalar)"))
    cross_check(model, [random(2, 3, 4), random()], [random(0, 3, 1), random()])


def test_identity_passes_a_sequence():
    nodes = "_both = SequenceConstruct (a, b)\n _same = Identity (_both)\n y = SequenceAt (_same, last)"
    cross_check(graph("float[2] a, float[3] b", nodes, "int64 last = {-1}"), [random(2), random(3)])


def test_reshape_by_constants():
    nodes = """
        copied = Reshape (x, copy)
        inferred = Reshape (x, infer)
        scalar = Reshape (one, nothing)
        literal = Reshape <allowzero = 1> (empty, zero)"""
    constants = "int64[3] copy = {0, -1, 2}, int64[2] infer = {-1, 4}, int64[0] nothing = {}, int64[2] zero = {0, 7}"
    model = graph("float[n, 3, 4] x, float[1, 1] one, float[2, 0] empty", nodes, constants)
    cross_check(model, [random(2, 3, 4), random(1, 1), random(2, 0)], [random(5, 3, 4), random(1, 1), random(2, 0)])


def test_reshape_by_a_run_time_shape():
    model = graph("float[n, 6] x, int64[3] shape", "y = Reshape (x, shape)")
    shapes = [(2, 3, 4), (0, -1, 2), (-1, 0, 1), (1, 1, -1)]
    cross_check(model, *([random(4, 6), ints(*shape)] for shape in shapes), [random(0, 6), ints(-1, 2, 3)])
    for shape, message in [((5, 5, 1), "cannot reshape"), ((-1, -1, 2), "ambiguous"), ((-2, -3, 4), "between 0")]:
        with pytest.raises(InputError, match=message):
            interpreter(model)([random(4, 6), ints(*shape)])


def test_reshape_by_a_partly_known_shape():
    nodes = """
        _beside_number = Concat <axis = 0> (size, two)
        _beside_rest = Concat <axis = 0> (two, rest)
        _with_rest = Concat <axis = 0> (width, _beside_rest)
        determined = Reshape (x, _beside_number)
        open = Reshape (x, _with_rest)"""
    model = graph("float[4, 6] x, int64[1] size, int64[1] width", nodes, "int64[1] two = {2}, int64[1] rest = {-1}")
    cross_check(model, [random(4, 6), ints(12), ints(3)], [random(4, 6), ints(-1), ints(0)])
    with pytest.raises(InputError, match="must hold 24 elements"):
        interpreter(model)([random(4, 6), ints(11), ints(3)])


def test_an_open_dim_of_zero_is_not_silently_taken_literally():
    run = interpreter(graph("float[n, m] x, float[a, b] like", "_shape = Shape (like)\n y = Reshape (x, _shape)"))
    assert run([random(0, 3), random(0, 5)])[0].shape == (0, 5)
    with pytest.raises(InputError, match="means to copy"):
        run([random(3, 0), random(0, 0)])


def test_the_length_of_a_shape_must_be_known():
    with pytest.raises(UnsupportedError, match="the length of the shape"):
        interpreter(graph("float[4] x, int64[n] shape", "y = Reshape (x, shape)"))


def test_int32_shapes():
    model = graph(
        "float[6] x", each("Reshape", "(x, a)") + each("Expand", "(x, b)"), "int32[2] a = {3, 2}, int32[2] b = {2, 1}"
    )
    x = random(6)
    cross_check(model, [x], expected=[[x.reshape(3, 2), np.stack([x, x])]])


def test_reshape_by_an_attribute():
    x = random(2, 6)
    cross_check(
        graph("float[2, 6] x", "y = Reshape <shape = [0, 3, -1]> (x)", opset=4), [x], expected=[[x.reshape(2, 3, 2)]]
    )


def test_flatten_and_transpose():
    nodes = "\n".join(f"flat{axis + 3} = Flatten <axis = {axis}> (x)" for axis in (-3, -1, 1, 3))
    nodes += "\n reversed = Transpose (x)\n rotated = Transpose <perm = [1, 2, 0]> (x)"
    cross_check(graph("float[n, 3, 4] x", nodes), [random(2, 3, 4)], [random(0, 3, 4)])


def test_squeeze_and_unsqueeze():
    nodes = "all = Squeeze (x)\n some = Squeeze (x, last)\n more = Unsqueeze (x, unsorted)"
    model = graph("float[1, n, 1, 3] x", nodes, "int64[1] last = {-2}, int64[2] unsorted = {-1, 1}")
    cross_check(model, [random(1, 2, 1, 3)], [random(1, 0, 1, 3)], [random(1, 1, 1, 3)])


def test_empty_axes_squeeze_nothing():
    """The specification squeezes every axis only if the axes are omitted. onnxruntime does here too."""
    run = interpreter(graph("float[1, 2] x", "y = Squeeze (x, none)", "int64[0] none = {}"))
    assert run([random(1, 2)])[0].shape == (1, 2)


def test_squeeze_and_unsqueeze_by_attributes():
    nodes = "less = Squeeze <axes = [-3]> (x)\n more = Unsqueeze <axes = [0, -1]> (x)"
    cross_check(graph("float[1, 2, 1] x", nodes, opset=12), [random(1, 2, 1)])


def test_squeeze_and_unsqueeze_by_run_time_axes():
    model = graph("float[1, 2, 1, 3, 1] x, int64[2] axes", each("Squeeze Unsqueeze", "(x, axes)"))
    x = random(1, 2, 1, 3, 1)
    cross_check(model, [x, ints(0, 2)], [x, ints(-1, 0)], [x, ints(4, 2)])
    for axes, message in [((0, 1), "must be 1"), ((0, -5), "repeat"), ((0, 5), "out of range")]:
        with pytest.raises(InputError, match=message):
            interpreter(model)([x, ints(*axes)])


def test_moving_blocks_between_depth_and_space():
    nodes = each("DepthToSpace SpaceToDepth", "<blocksize = 2> (x)")
    nodes += each("DepthToSpace", '<blocksize = 2, mode = "CRD"> (x)')
    cross_check(graph("float[n, 8, h, w] x", nodes), [random(2, 8, 4, 6)])


def test_space_to_depth_undoes_depth_to_space_in_the_same_mode():
    nodes = """
        _space = DepthToSpace <blocksize = 3, mode = "CRD"> (x)
        y = SpaceToDepth <blocksize = 3, mode = "CRD"> (_space)"""
    x = random(1, 18, 2, 1)
    cross_check(graph("float[1, 18, 2, 1] x", nodes, opset=28), [x], expected=[[x]])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = Reshape (x, five)", "cannot reshape"),
        ("y = Flatten <axis = 5> (x)", "out of range"),
        ("y = Squeeze (x, one)", "squeezed dim"),
        ("y = Transpose <perm = [0, 0, 1, 2]> (x)", "not a permutation"),
        ("y = DepthToSpace <blocksize = 2> (x)", "blocks of 4"),
    ],
)
def test_malformed_nodes(node, message):
    with pytest.raises(ModelError, match=message):
        interpreter(graph("float[1, 2, 3, 4] x", node, "int64[1] five = {5}, int64[1] one = {1}"))

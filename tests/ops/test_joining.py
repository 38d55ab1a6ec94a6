import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import graph, ints


def test_expand():
    model = graph(
        "float[n, 1] x, int64[3] shape", "y = Expand (x, shape)\n same = Expand (x, one)", "int64[1] one = {1}"
    )
    datasets = [(3, (2, 1, 4)), (3, (1, 3, 1)), (1, (2, 5, 2)), (3, (0, 3, 2))]
    cross_check(model, *([random(n, 1), ints(*shape)] for n, shape in datasets))


def test_expand_checks_the_shape_too():
    with pytest.raises(InputError, match="cannot broadcast"):
        interpreter(graph("float[3] x, int64[1] shape", "y = Expand (x, shape)"))([random(3), ints(2)])


def test_tile():
    nodes = "y = Tile (x, repeats)\n fixed = Tile (x, twice)"
    model = graph("float[n, 3] x, int64[2] repeats", nodes, "int64[2] twice = {1, 2}")
    cross_check(model, [random(2, 3), ints(3, 2)], [random(1, 3), ints(1, 0)])


def test_tile_along_one_axis_before_opset_6():
    x = random(2, 3)
    model = graph("float[2, 3] x", "y = Tile (x, tiles, axis)", "float tiles = {2}, float axis = {1}", opset=5)
    cross_check(model, [x], expected=[[np.tile(x, (1, 2))]])


def test_concat():
    nodes = """
        rows = Concat <axis = 0> (a, b, a)
        columns = Concat <axis = -1> (a, nothing, a)
        alone = Concat <axis = 1> (b)"""
    model = graph("float[2, 3] a, float[n, m] b", nodes, "float[2, 0] nothing = {}")
    cross_check(model, [random(2, 3), random(4, 3)], [random(2, 3), random(0, 3)])


def test_concat_joins_axis_1_by_default_before_opset_4():
    x = random(2, 3)
    cross_check(graph("float[2, 3] x", "y = Concat (x, x)", opset=3), [x], expected=[[np.hstack([x, x])]])


def test_split():
    nodes = """
        a, b, c = Split <num_outputs = 3> (x)
        d, e = Split <axis = -1> (x, parts)
        f, g = Split <axis = 1> (x, fixed)"""
    model = graph("float[n, 4] x, int64[2] parts", nodes, "int64[2] fixed = {1, 3}")
    cross_check(model, [random(6, 4), ints(3, 1)], [random(7, 4), ints(0, 4)])
    with pytest.raises(InputError, match="the sum of the parts"):
        interpreter(model)([random(6, 4), ints(3, 2)])


def test_split_evenly_or_by_an_attribute():
    nodes = "a, b = Split (x)\n c, d = Split <axis = 1, split = [2, 1]> (x)"
    cross_check(graph("float[n, 3] x", nodes, opset=11), [random(4, 3)])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("a, b = Split (x)", "the sum of the parts"),
        ("a, b = Split <num_outputs = 3> (x)", "has 2 outputs"),
        ("y = Tile (x, pair)", "one repeat count for each dim"),
        ("y = Concat <axis = 0> (x, pair)", "cannot concatenate"),
    ],
)
def test_malformed_nodes(node, message):
    with pytest.raises(ModelError, match=message):
        interpreter(graph("float[3] x", node, "int64[2] pair = {1, 2}"))

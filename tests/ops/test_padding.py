import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import each, graph, ints

EVERY_MODE = "".join(
    each("Pad", f'<mode = "{mode}"> (x, pads, value)') for mode in ("constant", "edge", "reflect", "wrap")
)


@pytest.mark.parametrize("pads", ["1, 2, 0, 1", "-1, 2, 1, -1"])
def test_constant_pads(pads):
    model = graph("float[n, 5] x, float value", EVERY_MODE, f"int64[4] pads = {{{pads}}}")
    cross_check(model, [random(3, 5), np.float32(np.inf)], [random(6, 5), np.float32(2)])


def test_run_time_pads():
    model = graph("float[4, 5] x, int64[4] pads", EVERY_MODE, "float value = {7}")
    cross_check(model, *([random(4, 5), ints(*pads)] for pads in [(1, 2, 3, 0), (0, 0, 0, 0), (-1, 1, 2, -2)]))
    with pytest.raises(InputError, match="a padded dim must be between 0"):
        interpreter(model)([random(4, 5), ints(-3, 0, -3, 0)])


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("size", [1, 3])
def test_pads_longer_than_the_axis_repeat_as_in_numpy(mode, size):
    run = interpreter(graph("float[n] x", f'y = Pad <mode = "{mode}"> (x, pads)', "int64[2] pads = {7, 8}"))
    np.testing.assert_array_equal(run([random(size)])[0], np.pad(random(size), (7, 8), mode))
    with pytest.raises(InputError, match="an empty axis"):
        run([random(0)])


def test_axes():
    nodes = 'fixed = Pad (x, pads, "", last)\n open = Pad (x, pads, "", axis)'
    model = graph("int32[2, 3] x, int64[1] axis", nodes, "int64[2] pads = {2, 1}, int64[1] last = {-1}")
    cross_check(model, [random(2, 3, dtype="int32"), ints(0)], [random(2, 3, dtype="int32"), ints(-1)])


def test_pads_as_attributes():
    nodes = 'a = Pad <pads = [1, 0, 0, 2], value = 1.5> (x)\n b = Pad <pads = [0, 1, 0, 1], mode = "reflect"> (x)'
    cross_check(graph("double[2, 3] x", nodes, opset=10), [random(2, 3, dtype="float64")])


def test_paddings_of_the_first_opset():
    model = graph("float[2] x", "y = Pad <paddings = [1, 2]> (x)", opset=1)
    cross_check(model, [np.float32([3, 4])], expected=[[np.float32([0, 3, 4, 0, 0])]])


def test_center_crop_pad():
    nodes = "both = CenterCropPad (x, shape)\n last = CenterCropPad <axes = [-1]> (x, four)"
    model = graph("float[5, n] x, int64[2] shape", nodes, "int64[1] four = {4}")
    cross_check(model, [random(5, 7), ints(2, 10)], [random(5, 1), ints(8, 1)])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = Pad (x, pair)", "two pads for each of the 2 axes"),
        ('y = Pad <mode = "mirror"> (x, pair)', "mode must be"),
        ('y = Pad (x, four, "", pair)', "repeat"),
        ("y = CenterCropPad (x, four)", "one size for each"),
    ],
)
def test_malformed_nodes(node, message):
    with pytest.raises(ModelError, match=message):
        interpreter(graph("float[2, 3] x", node, "int64[2] pair = {1, 1}, int64[4] four = {1, 1, 1, 1}"))

import itertools

import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from tests.support.checking import cross_check, interpreter, random, runner
from tests.support.graphs import each, graph, ints

REDUCTIONS = ("add", "mul", "max", "min")


def test_gather():
    nodes = """
        rows = Gather (x, k)
        columns = Gather <axis = -1> (x, k)
        last = Gather (x, minus)
        none = Gather <axis = 1> (x, nothing)"""
    model = graph("float[n, 4] x, int32[2, m] k", nodes, "int64 minus = {-1}, int64[0] nothing = {}")
    cross_check(model, [random(3, 4), np.int32([[0, -1], [2, -3]])], [random(1, 4), np.int32([[], []])])


def test_an_index_out_of_range_is_an_error():
    nodes = "a = Gather (x, i)\n b = GatherElements (x, j)\n c = ScatterElements (x, k, one)"
    run = runner(graph("float[3] x, int64[1] i, int64[1] j, int64[1] k", nodes, "float[1] one = {1}"))
    for indices in [(3, 0, 0), (0, -4, 0), (0, 0, 2**40)]:
        with pytest.raises(InputError, match="out of range"):
            run([random(3), *map(ints, indices)])


def test_gather_elements_with_fewer_indices_than_data():
    nodes = each("GatherElements", "(x, k)") + each("GatherElements", "<axis = 1> (x, k)")
    cross_check(graph("float[3, 4] x, int64[2, 3] k", nodes), [random(3, 4), ints([0, -1, 2], [-3, 1, 1])])


def test_gather_nd():
    nodes = "slices = GatherND (x, k)\n batched = GatherND <batch_dims = 1> (x, k)"
    model = graph("float[2, 3, 4] x, int64[2, n, 2] k", nodes)
    cross_check(model, [random(2, 3, 4), ints([[0, -1], [1, 2]], [[-2, 0], [-1, -3]])])


def test_tuples_of_open_length_and_type_int32():
    model = graph("int64[?, ?] x, int32[?, ?] k, int64[?] v", "a = GatherND (x, k)\n b = ScatterND (x, k, v)")
    x = ints([1, 2], [3, 4])
    cross_check(model, [x, np.int32([[1, 0], [0, -1]]), ints(7, 8)], expected=[[ints(3, 2), ints([1, 8], [7, 4])]])
    with pytest.raises(InputError, match="unless `shape` fixes it"):
        interpreter(model)([x, np.int32([[1], [0]]), ints(7, 8)])


def test_scatter_elements():
    nodes = "".join(each("ScatterElements", f'<axis = 1, reduction = "{op}"> (x, repeated, v)') for op in REDUCTIONS)
    nodes += "set = ScatterElements <axis = -1> (x, distinct, v)"
    model = graph("float[3, 4] x, int64[2, 3] repeated, int32[2, 3] distinct, float[2, 3] v", nodes)
    cross_check(model, [random(3, 4), ints([1, 1, -3], [0, 3, -1]), np.int32([[0, -1, 1], [2, 1, 0]]), random(2, 3)])


def test_scatter_of_opset_9():
    model = graph("float[3, 2] x, int64[1, 2] k, float[1, 2] v", "y = Scatter (x, k, v)", opset=9)
    cross_check(model, [random(3, 2), ints([2, 0]), random(1, 2)])


def test_scatter_nd():
    nodes = "".join(each("ScatterND", f'<reduction = "{op}"> (x, repeated, v)') for op in REDUCTIONS)
    model = graph(
        "float[4, 2] x, int64[n, 1] repeated, int64[n, 1] distinct, float[n, 2] v",
        nodes + "set = ScatterND (x, distinct, v)",
    )
    nothing = np.zeros((0, 1), np.int64)
    cross_check(
        model,
        [random(4, 2), ints([3], [-1], [0]), ints([1], [-1], [0]), random(3, 2)],
        [random(4, 2), nothing, nothing, random(0, 2)],
    )


@pytest.mark.parametrize(("name", "dtype"), [("float", "float32"), ("float16", "float16")])
def test_a_nan_in_a_max_or_min_scatter_lasts_until_the_next_update(name, dtype):
    nodes = """
        most = ScatterElements <reduction = "max"> (x, k, v)
        least = ScatterElements <reduction = "min"> (x, k, v)"""
    if dtype == "float32":  # onnxruntime has no more
        nodes += """
            _rows = Unsqueeze (k, last)
            most_rows = ScatterND <reduction = "max"> (x, _rows, v)
            least_rows = ScatterND <reduction = "min"> (x, _rows, v)"""
    model = graph(f"{name}[n] x, int64[m] k, {name}[m] v", nodes, "int64[1] last = {-1}")
    histories = np.array(list(itertools.product([np.nan, -np.inf, 1, 2, np.inf], repeat=4)), dtype).T
    x, targets = histories[0], np.arange(histories.shape[1])
    cross_check(model, *([x, np.tile(targets, count), histories[1 : 1 + count].ravel()] for count in range(4)))


def test_weights_may_come_from_a_max_scatter_that_is_too_large_to_fold():
    constants = "float nine = {9}, int64[2] size = {80, 80}, int64[3, 1] k = {1, 1, 1}, float[3, 1] v = {nan, 3, 2}"
    nodes = '_nines = Expand(nine, size) _w = ScatterElements<reduction="max">(_nines, k, v) y = MatMul(x, _w)'
    cross_check(graph("float[2, 80] x", nodes, constants), [np.ones((2, 80), np.float32)])


def test_scatter_mean_rounds_down_and_does_not_overflow():
    nodes = """
        whole = ScatterElements <reduction = "mean"> (x, k, v)
        real = ScatterND <reduction = "mean"> (y, everything, w)"""
    inputs = "int64[3] x, int64[3] k, int64[3] v, float[2] y, int64[2, 0] everything, float[2, 2] w"
    big = 2**63 - 1
    data = [ints(big, -1, 5), ints(0, 0, 1), ints(big, big - 1, -2)]
    data += [np.float32([3e38, 1]), ints([], []), np.float32([[3e38, 2], [3e38, 6]])]
    cross_check(graph(inputs, nodes, opset=29), data, expected=[[ints(big - 1, -2, 5), np.float32([3e38, 3])]])


def test_tensor_scatter():
    nodes = """
        prefill = TensorScatter (cache, update)
        linear = TensorScatter (cache, update, at)
        circular = TensorScatter <mode = "circular", axis = 2> (cache, update, around)"""
    model = graph("float[2, 2, 4, 3] cache, float[2, 2, n, 3] update, int64[2] at, int64[2] around", nodes, opset=24)
    cache, update = random(2, 2, 4, 3), random(2, 2, 2, 3)
    cross_check(model, [cache, update, ints(2, 0), ints(3, 9)])
    with pytest.raises(InputError, match="does not lie within the cache"):
        interpreter(model)([cache, update, ints(3, 0), ints(0, 0)])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = Gather (x, five)", "out of range"),
        ("y = Gather (x, x)", "must be integers"),
        ("y = GatherElements (x, k)", "reach beyond the data"),
        ("y = GatherND (x, k)", "too many indices"),
        ("y = ScatterElements (x, k, x)", "the updates and the indices"),
    ],
)
def test_malformed_nodes(node, message):
    with pytest.raises(ModelError, match=message):
        interpreter(graph("float[2, 2] x, int64[1, 3] k", node, "int64 five = {5}"))

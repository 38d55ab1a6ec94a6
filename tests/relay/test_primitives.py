"""Each primitive on Relay against its NumPy evaluation, on the inputs that TVM's simplifiers get wrong."""

import numpy as np
import pytest

pytest.importorskip("tvm.relay")

from relay_onnx import InputError, build
from relay_onnx.core import TensorType, Value, dims, ops
from relay_onnx.core.primitive import tracing
from relay_onnx.dialects.relay import emit
from relay_onnx.signature import Port, Signature
from tests.support.checking import assert_same, random
from tests.support.interpreter import interpret
from tests.support.operands import whole_range

CORNERS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.5, 1e-8, 3.0, 89.0, 1e30, -7.25]


def compiled(function, arrays, shapes=None):
    """The graph of a function over Values, and its compiled form. In `shapes`, a string is an open dim."""
    symbols = {}
    shapes = [
        tuple(symbols.setdefault(size, dims.Symbol(size).dim) if isinstance(size, str) else size for size in shape)
        for shape in shapes or [array.shape for array in arrays]
    ]
    inputs = [Value(TensorType(shape, array.dtype)) for shape, array in zip(shapes, arrays, strict=True)]
    with tracing(inputs) as graph:
        graph.outputs = list(function(*inputs))
    ports = [[Port.of(f"v{i}", value.type) for i, value in enumerate(side)] for side in (inputs, graph.outputs)]
    model = build(emit(graph, Signature(*map(tuple, ports)), {}, {})[0], kernels="tvm")
    return graph, lambda arrays: model.run({f"v{i}": array for i, array in enumerate(arrays)})


def agree(function, *datasets, shapes=None, rtol=0, atol=0):
    graph, run = compiled(function, datasets[0], shapes)
    for arrays in datasets:
        assert_same(run(arrays), interpret(graph, arrays), rtol, atol)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(CORNERS, dtype)] * 2)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_are_not_reals(dtype):
    def function(x, y):
        numbers = [x - x, (x + y) - y, x * 0, 0 / x, x / 0, x / 49, (x + 1e8) + -1e8, 1 / -x, ops.rint(x)]
        numbers += [ops.maximum(x, y), ops.minimum(x, y), ops.maximum(x, y) - y, ops.maximum(1, x), ops.rem(x, y)]
        numbers += [ops.relu(x), ops.clip(x, low=-1, high=2), ops.where(x < 0, 1, ops.where(x >= 0, 2, y))]
        truths = [ops.equal(x, x), ~(x < y), ~ops.equal(x, y), (x <= y) | (y < x), x <= x, x.astype(np.dtype(bool))]
        return [ops.stack(numbers), ops.stack(truths), x[0] * 0, x[12] / 49]

    agree(function, pairs(dtype))


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-6), ("float64", 1e-12)])
def test_functions_are_accurate_for_small_and_large_inputs(dtype, rtol):
    x = np.array([*CORNERS, *np.geomspace(1e-6, 10, 40), *-np.geomspace(1e-6, 10, 40)], dtype)
    agree(lambda x: [f(x) for f in (ops.erf, ops.tanh, ops.sinh, ops.cosh)], [x], rtol=rtol)


def test_tanh_near_its_limits_is_within_a_rounding():
    """GELU adds 1 to it, so there its last bit is all that is left."""
    x = np.linspace(3, 9, 200, dtype="float32") * np.float32([[1], [-1]])
    _, run = compiled(lambda x: [ops.tanh(x)], [x])
    assert np.abs(run([x])[0] - np.tanh(x.astype("float64"))).max() < 0.55 * 2**-24


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_has_its_place_in_every_order(dtype):
    def function(x):
        reduced = [f(op, x, 1) for f in (ops.reduce, ops.arg_reduce) for op in ("max", "min")]
        scattered = [ops.index_update(x[:, 0], [ops.iota(x.shape[0])], x[:, 1], op) for op in ("max", "min")]
        pooled = ops.max_pool(x[None, None], (1, 2), (1, 1), [(0, 0), (1, 0)], (1, 1))
        return [*reduced, *scattered, pooled, ops.argsort(x.reshape(x.size))]

    agree(function, [np.stack(pairs(dtype), 1)])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "uint64"])
def test_integers_wrap_around(dtype):
    def function(x, y):
        wrapped = [x + y, x - y, x * y, -x, (x * 3 + 1) >> 2, x / 7, ops.rem(x, 7)]
        signs = [(x + 100).astype(np.dtype("int64")) < 50, x.astype(np.dtype("int8")).astype(np.dtype("int32")) < 0]
        return [ops.stack(wrapped), ops.stack(signs), ops.argsort(x), ops.arg_reduce("min", x | 127, 0)]

    agree(function, [whole_range(40, dtype=dtype), whole_range(40, dtype=dtype, seed=1)])


def test_casts_in_a_row_each_round():
    def function(x):
        through = [x.astype(np.dtype(between)).astype(x.dtype) for between in ("float32", "uint8", "int16", "bool")]
        return [*through, (x & 15) - 8, ((x & 15) - 8).astype(np.dtype("uint8")).astype(x.dtype) > 100]

    agree(function, [whole_range(20, dtype="int32") // 2])


def test_open_dims_may_be_empty():
    def function(x, rows):
        flat = x.reshape(x.shape[0] * x.shape[1], 4)
        sliced = ops.concat([x[:, ::-2], x[:, 1:, :]], 1)
        product = (flat @ ops.constant(random(4, 3))).reshape(*x.shape[:2], 3)
        reduced = [ops.reduce("max", x, 1), ops.mean(x, 2), ops.cumulative("sum", x, 0), ops.softmax(x, axis=1)]
        products = [x @ x.T, x.T @ x, flat.T @ flat, ops.constant(random(3, 4)) @ x.T]
        return [sliced, product, *products, ops.take(flat, rows), abs(x) * x.shape[0], *reduced]

    datasets = [[random(*shape, 4), np.array([0, 9])] for shape in [(2, 3), (1, 1), (0, 2), (2, 0)]]
    agree(function, *datasets, shapes=[("n", "m", 4), (2,)], rtol=1e-5, atol=1e-6)


def test_convolutions_and_pools():
    def function(x, w):
        pads, ones = [(1, 0), (2, 1)], (1, 1)
        return [
            ops.conv(x, w[:, :2], (2, 1), pads, (1, 2), groups=2),
            ops.conv(x, ops.concat([w, w])[:, :1], ones, pads, ones, groups=4),
            ops.conv(x, w[:, :1], (1, 2), pads, ones, groups=4),
            ops.conv_transpose(x, w[:, :3], (2, 3), [(1, -1), (0, 1)], ones),
            ops.avg_pool(x, (2, 3), (2, 1), pads, ones, count_pads=False),
            ops.avg_pool(x, (2, 3), ones, pads, (2, 1), count_pads=True),
        ]

    agree(function, [random(2, 4, 5, 6), random(4, 4, 2, 3)], rtol=1e-5, atol=1e-5)


def test_windows_and_padding_along_an_open_length():
    def function(x, w):
        convolutions = [ops.conv(x, w[:, : 2 // groups], (2,), [(1, 2)], (1,), groups) for groups in (1, 2)]
        padded = ops.pad(x, [(1, 0), (x.shape[2] // 2, x.shape[2])], 7)
        return [*convolutions, padded, x.reshape(2, 1, 1, x.shape[2], 1) + 1]

    datasets = [[random(1, 2, length), random(4, 2, 3)] for length in (5, 1, 0)]
    agree(function, *datasets, shapes=[(1, 2, "n"), (4, 2, 3)], rtol=1e-5, atol=1e-6)


def test_a_failed_check_stops_before_its_sizes_are_used():
    def function(x, y, size):
        return [(x.reshape(ops.as_size(size), 3) + y)[:, 1]]

    arrays = [random(6), random(2, 3), np.array(2)]
    graph, run = compiled(function, arrays, [("n",), ("m", 3), ()])
    for bad, message in [(-1, "must be between 0 and"), (2**31 - 1, "cannot reshape")]:
        with pytest.raises(InputError, match=message):
            run([*arrays[:2], np.array(bad)])
    with pytest.raises(InputError, match="cannot broadcast"):
        run([arrays[0], random(5, 3), arrays[2]])
    assert_same(run(arrays), interpret(graph, arrays))


def test_a_failed_check_ends_a_loop_that_would_not_end():
    def function(table, limit):
        def step(position):
            return ops.gather(table, position) < limit, [position + 1]

        return ops.while_loop(True, [ops.constant(0)], step)

    table = np.arange(20_000)
    _, run = compiled(function, [table, np.array(0)])
    assert run([table, np.array(19_998)]) == [19_999]
    with pytest.raises(InputError, match="an index is out of range"):
        run([table, np.array(2**62)])


def test_a_loop_uses_a_transpose_and_a_bias_that_were_made_outside_it():
    def function(x, w, b):
        weights, bias = w.T, b.reshape(1, 3)
        return ops.while_loop(True, [x, ops.constant(0)], lambda x, k: (k < 2, [x @ weights + bias, k + 1]))

    agree(function, [random(2, 3), random(3, 3), random(3)], rtol=1e-5, atol=1e-6)


def test_a_value_outlives_nested_branches_that_use_it():
    def function(x, outer, inner):
        kept = ops.cumulative("sum", x, 0)
        (picked,) = ops.cond(outer, lambda: ops.cond(inner, lambda: [-kept], lambda: [kept * 2]), lambda: [x])
        return [picked + kept]

    agree(function, *([np.arange(3), np.array(a), np.array(b)] for a in (True, False) for b in (True, False)))


def test_branches_may_differ_in_size():
    def function(x, flag):
        (picked,) = ops.cond(flag, lambda: [x], lambda: [ops.constant([7, 8])])
        return [picked * 2, x + 1]

    agree(function, *([np.arange(3), np.array(flag)] for flag in (True, False)))


@pytest.mark.parametrize(("size", "steps"), [(4, 40), ("n", 8)])
def test_a_long_chain_of_reused_values_compiles(size, steps):
    def function(x):
        for _ in range(steps):
            x = ops.maximum(x * x - 0.5, -x)
        return [x]

    agree(function, [np.array([0, 1, np.nan, 4], "float64")], shapes=[(size,)], rtol=1e-6)

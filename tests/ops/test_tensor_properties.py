"""Random nodes against onnxruntime, with each operand a constant, an input, or an input with open dims."""

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.checking import assert_same, interpreter, oracle, random
from tests.support.graphs import EDGES, ints
from tests.support.releases import IS_OLD_ONNXRUNTIME

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def shapes(min_dims=1, min_side=0):
    return arrays.array_shapes(min_dims=min_dims, max_dims=3, min_side=min_side, max_side=4)


def floats(data, shape, edges=EDGES):
    """Ordinary numbers, with some edge values among them."""
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    return np.where(rng.random(shape) < 0.2, rng.choice(edges, shape), random(*shape))


def integers(data, shape, low, high):
    return np.asarray(np.random.default_rng(data.draw(st.integers(0, 99))).integers(low, high, shape))


def some_axes(data, rank, min_size=1):
    axes = data.draw(st.lists(st.integers(0, rank - 1), min_size=min_size, unique=True)) if rank else []
    return [axis - rank * data.draw(st.booleans()) for axis in axes]


def agree(data, operator, operands, may_be_open=(0,), **attributes):
    """Operands that decide a rank by their length are not among those that `may_be_open`."""

    def build(roles):
        inputs, constants = [], []
        for position, (array, role) in enumerate(zip(operands, roles, strict=True)):
            tensor = onnx.numpy_helper.from_array(array, f"x{position}")
            if role == "constant":
                constants.append(tensor)
            else:
                shape = [None] * array.ndim if role == "open" and position in may_be_open else array.shape
                inputs.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, shape))
        node = onnx.helper.make_node(operator, [f"x{position}" for position in range(len(roles))], ["y"], **attributes)
        graph = onnx.helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name="y")], constants)
        return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])

    roles = [data.draw(st.sampled_from(["input", "constant", "open"])) for _ in operands]
    fed = [array for array, role in zip(operands, roles, strict=True) if role != "constant"]
    assert_same(interpreter(build(roles))(fed), oracle(build(["input"] * len(roles)), operands), atol=1e-5)


@seeded
@given(st.data(), arrays.mutually_broadcastable_shapes(num_shapes=3, max_dims=3, min_side=0, max_side=3))
def test_broadcasting(data, broadcast):
    operands = [floats(data, shape) for shape in broadcast.input_shapes]
    operator = data.draw(st.sampled_from(["Add", "Sub", "Mul", "Div", "Less", "Equal", "Min", "Max", "Sum", "Where"]))
    if operator == "Where":
        operands[0] = np.asarray(operands[0] > 0)
    agree(data, operator, operands if operator in ("Min", "Max", "Sum", "Where") else operands[:2], (0, 1, 2))


@seeded
@given(st.data(), shapes())
def test_slice(data, shape):
    axes = some_axes(data, len(shape))
    bounds = st.integers(-6, 6) | st.sampled_from([-(2**63), -(2**31), 2**31, 2**62])
    steps = st.sampled_from([1, 2, 3, -1, -2, 2**40, -(2**40)])
    starts, ends, steps = (ints(*(data.draw(numbers) for _ in axes)) for numbers in (bounds, bounds, steps))
    agree(data, "Slice", [floats(data, shape), starts, ends, ints(*axes), steps])


@seeded
@given(st.data(), st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pad(data, mode):
    shape = data.draw(shapes(min_side=0 if mode == "constant" else 1))
    axes, widths = some_axes(data, len(shape)), []
    for axis in axes:
        crop = data.draw(st.integers(0, max(shape[axis] - 1, 0)))
        most = 5 if mode in ("constant", "edge") else shape[axis] - crop - 1  # onnxruntime does not repeat
        sides = [-crop or data.draw(st.integers(0, most)), data.draw(st.integers(0, most))]
        widths.append(data.draw(st.permutations(sides)))
    agree(data, "Pad", [floats(data, shape), ints(*widths).T.flatten(), floats(data, ()), ints(*axes)], mode=mode)


@seeded
@given(st.data(), shapes(min_side=1), shapes(min_dims=0))
def test_gather(data, shape, count):
    axis = some_axes(data, len(shape))[0]
    agree(data, "Gather", [floats(data, shape), integers(data, count, -shape[axis], shape[axis])], (0, 1), axis=axis)


@seeded
@given(st.data(), shapes(min_side=1), st.sampled_from([None, "add", "mul", "max", "min"]))
def test_gather_and_scatter_elements(data, shape, reduction):
    axis = some_axes(data, len(shape))[0]
    count = [data.draw(st.integers(0, 5 if other == axis % len(shape) else size)) for other, size in enumerate(shape)]
    operands = [floats(data, shape, EDGES[1:]), integers(data, count, -shape[axis], shape[axis])]
    if reduction is None:
        agree(data, "GatherElements", operands, (0, 1), axis=axis)
    else:
        agree(data, "ScatterElements", [*operands, random(*count)], (0, 1, 2), axis=axis, reduction=reduction)


@seeded
@given(st.data(), shapes(min_side=1), shapes(min_dims=0), st.sampled_from([None, "add", "mul", "max", "min"]))
def test_gather_and_scatter_nd(data, shape, count, reduction):
    batch = 0 if reduction else data.draw(st.integers(0, len(shape) - 1))
    indexed = ints(*shape[batch : data.draw(st.integers(batch + 1, len(shape)))])
    operands = [
        floats(data, shape, EDGES[1:]),
        integers(data, (*shape[:batch], *count, len(indexed)), -indexed, indexed),
    ]
    if reduction is None:
        agree(data, "GatherND", operands, batch_dims=batch)
    else:
        agree(data, "ScatterND", [*operands, random(*count, *shape[len(indexed) :])], (0, 1, 2), reduction=reduction)


@seeded
@given(st.data(), st.sampled_from(["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSumExp"]))
def test_reductions(data, name):
    # The mean of nothing is undefined, and the old onnxruntime gives empty tensors the wrong shapes.
    shape = data.draw(shapes(min_dims=0, min_side=1 if name == "Mean" or IS_OLD_ONNXRUNTIME else 0))
    # Whether onnxruntime's max sees a NaN depends on where it lies, and huge terms cancel as they are ordered.
    edges = EDGES[1:] if name in ("Max", "Min") else EDGES[3:-2] if name == "LogSumExp" else EDGES[:-4]
    operands = [floats(data, shape, edges), ints(*some_axes(data, len(shape), min_size=0))]
    agree(data, f"Reduce{name}", operands, keepdims=data.draw(st.integers(0, 1)))

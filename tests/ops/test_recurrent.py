import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.releases import IS_OLD_ONNXRUNTIME

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SIZE, FEATURES = 4, 3
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


class Layer:
    """A model of one layer with open lengths. `optional` says which of B, lengths, h, c and P it has."""

    def __init__(self, op, optional="", *, opset=21, dtype="float32", feeds_weights=False, outputs=None, **attributes):
        self.dtype, self.layout = dtype, attributes.get("layout", 0)
        self.count = count = 2 if attributes.get("direction") == "bidirectional" else 1
        rows = GATES[op] * SIZE
        shapes = {
            "W": (count, rows, FEATURES),
            "R": (count, rows, SIZE),
            "B": (count, 2 * rows),
            "P": (count, 3 * SIZE),
        }
        slots = ["B", "lengths", "h", "c", "P"][: 5 if op == "LSTM" else 3]
        names = ["X", "W", "R", *(name if name in optional.split() else "" for name in slots)]
        self.weights = {name: random(*shapes[name], dtype=dtype) / 2 for name in names if name in shapes}
        frozen = {} if feeds_weights else self.weights
        self.names = [name for name in names if name and name not in frozen]
        outputs = outputs or ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(op, names, outputs, hidden_size=SIZE, **attributes)],
            "layer",
            [self._declare(name, x) for name, x in zip(self.names, self.inputs(11, 13), strict=True)],
            [onnx.helper.make_tensor_value_info(name, _code(dtype), None) for name in outputs if name],
            [onnx.numpy_helper.from_array(array, name) for name, array in frozen.items()],
        )
        self.model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10)

    @staticmethod
    def _declare(name, example):
        shape = [{11: "steps", 13: "batch"}.get(size, size) for size in example.shape]
        return onnx.helper.make_tensor_value_info(name, _code(example.dtype), shape)

    def inputs(self, steps, batch, lengths=None):
        shapes = {"X": (steps, batch, FEATURES), "h": (self.count, batch, SIZE), "c": (self.count, batch, SIZE)}
        data = {name: random(*shape, dtype=self.dtype, seed=ord(name)) for name, shape in shapes.items()}
        data = {name: np.ascontiguousarray(x.swapaxes(0, self.layout)) for name, x in data.items()}
        data["lengths"] = np.array([steps] * batch if lengths is None else lengths, "int32")
        return [(data | self.weights)[name] for name in self.names]


def _code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.parametrize("op", GATES)
def test_defaults(op):
    layer = Layer(op, opset=7)
    cross_check(layer.model, layer.inputs(5, 2), layer.inputs(1, 1), **TOLERANCE)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_every_input_in_both_directions(op, attributes):
    layer = Layer(op, "B lengths h c P", direction="bidirectional", clip=0.9, **attributes)
    shortest = 1 if IS_OLD_ONNXRUNTIME and op == "RNN" else 0  # it leaves an empty sequence's state unwritten
    cross_check(layer.model, layer.inputs(5, 3, [5, 2, shortest]), layer.inputs(2, 1), **TOLERANCE)


def test_weights_at_run_time_and_fixed_sizes():
    layer = Layer("GRU", "B h", direction="reverse", feeds_weights=True)
    cross_check(layer.model, layer.inputs(4, 2), shape={"steps": 4, "batch": 2}, **TOLERANCE)


def test_half_floats_round_only_at_the_end():
    layer = Layer("LSTM", "B", dtype="float16", outputs=["", "", "Y_c"])
    cross_check(layer.model, layer.inputs(30, 2), rtol=1e-3, atol=1e-3)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data())
def test_attributes_agree_with_onnxruntime(data):
    op = data.draw(st.sampled_from(list(GATES)))
    attributes = {"direction": data.draw(st.sampled_from(["forward", "reverse", "bidirectional"]))}
    flag = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op)
    attributes |= {flag: data.draw(st.integers(0, 1))} if flag else {}
    attributes |= data.draw(st.sampled_from([{}, {"clip": 0.7}]))
    optional = data.draw(st.sets(st.sampled_from(["B", "lengths", "h", "c", "P"])))
    layer = Layer(op, " ".join(optional), **attributes)
    steps = data.draw(st.integers(1, 4))
    inputs = layer.inputs(steps, 2, [data.draw(st.integers(0, steps)), data.draw(st.integers(1, steps))])
    shape = data.draw(st.sampled_from([{}, {"steps": steps, "batch": 2}]))
    assert_same(interpreter(layer.model, shape=shape)(inputs), oracle(layer.model, inputs), **TOLERANCE)


@pytest.mark.parametrize(
    ("activations", "alphas", "betas"),
    [
        (["HardSigmoid", "LeakyRelu", "Softsign"], [], []),
        (["Sigmoid", "Elu", "ScaledTanh"], [0.5, 1.5], [0.25]),
        (["HardSigmoid", "Affine", "Softplus"], [0.3, 0.5], [0.4, 0.1]),
        (["Sigmoid", "ThresholdedRelu", "Relu"], [0.2], []),
    ],
)
def test_activations_use_up_alphas_and_betas_in_order(activations, alphas, betas):
    parameters = {name: values for name, values in [("activation_alpha", alphas), ("activation_beta", betas)] if values}
    layer = Layer("LSTM", "B", activations=activations, **parameters)
    assert_same(interpreter(layer.model)(layer.inputs(3, 2)), oracle(layer.model, layer.inputs(3, 2)), **TOLERANCE)


@pytest.mark.parametrize("op", GATES)
def test_batch_first(op):
    """onnxruntime lacks this layout, so its answer for the other is transposed."""
    usual, swapped = (Layer(op, "B lengths h c", direction="bidirectional", layout=layout) for layout in (0, 1))
    y, *finals = oracle(usual.model, usual.inputs(4, 3, [4, 1, 3]))
    expected = [y.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals)]
    assert_same(interpreter(swapped.model)(swapped.inputs(4, 3, [4, 1, 3])), expected, **TOLERANCE)


@pytest.mark.parametrize("op", GATES)
def test_the_first_opset(op):
    old, new = Layer(op, "B", opset=1, output_sequence=1), Layer(op, "B")
    assert_same(interpreter(old.model)(old.inputs(3, 2)), oracle(new.model, new.inputs(3, 2)), **TOLERANCE)


def test_no_steps_give_the_initial_state():
    layer = Layer("RNN", "h")
    x, h = layer.inputs(0, 2)
    assert_same(interpreter(layer.model)([x, h]), [np.empty((0, 1, 2, SIZE), "float32"), h])


@pytest.mark.parametrize(("op", "attributes"), [("RNN", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})])
def test_a_step_is_one_product_with_constant_weights(op, attributes):
    graph = import_model(Layer(op, "B", **attributes).model, {"steps": 100, "batch": 1}).graph
    (loop,) = (node for node in graph.nodes if node.subgraphs)
    body = loop.params["body"].nodes
    assert [node.inputs[1].const.shape for node in body if node.op.name == "matmul"] == [(SIZE, GATES[op] * SIZE)]
    assert not {"check", "bind_dim", "cond", "concat"} & {node.op.name for node in body}


def test_lengths_are_checked():
    layer = Layer("RNN", "lengths")
    with pytest.raises(InputError, match="sequence_lens"):
        interpreter(layer.model)(layer.inputs(2, 2, [1, 3]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "direction must be one of"),
        ({"activations": ["Tanh"]}, "must have 2 entries"),
        ({"activations": ["Tanh", "Cosh"]}, "unknown activation 'Cosh'"),
        ({"input_forget": 1}, "unknown attribute 'input_forget'"),
    ],
)
def test_malformed(attributes, message):
    with pytest.raises(ModelError, match=message):
        import_model(Layer("GRU", **attributes).model)

"""DynamicQuantizeLSTM. The tolerance is far below a step of its quantisation, so every rounding must agree."""

import numpy as np
import onnx
import pytest

from relay_onnx import ModelError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.graphs import graph
from tests.support.operands import whole_range

TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def layer(node, count, dtype="int8", per_channel=False):
    """A model of one node, `LSTM`, with three features and a hidden size of four."""
    inputs = f"float[t, n, 3] x, int32[n] lengths, float[{count}, n, 4] h, float[{count}, n, 4] c"
    model = graph(inputs, node.replace("LSTM<", "com.microsoft.DynamicQuantizeLSTM<hidden_size=4, "), com_microsoft=1)
    shape = (count, 16) if per_channel else (count,)
    weights = {"b": random(count, 32) / 2, "p": random(count, 12) / 2}
    for name, rows in (("w", 3), ("r", 4)):
        # Without VNNI, onnxruntime's products saturate unless the weights have 7 bits.
        weights[name] = whole_range(count, rows, 16, dtype=dtype) // 2
        weights[f"{name}s"] = 0.005 + np.abs(random(*shape, seed=rows)) / 100
        weights[f"{name}z"] = np.full(shape, 0 if dtype == "int8" else 60 + rows, dtype)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def data(count, steps, lengths):
    x = random(steps, len(lengths), 3)
    x[max(lengths) :] *= 9  # the steps that no sequence reaches would coarsen the others
    return [x, np.int32(lengths), *(random(count, len(lengths), 4, seed=seed) for seed in (1, 2))]


def test_plain():
    model = layer('y = LSTM<direction="forward">(x, w, r, b, "", "", "", "", ws, wz, rs, rz)', 1)
    cross_check(model, data(1, 5, [5, 5]), data(1, 1, [1]), **TOLERANCE)


def test_both_directions_with_every_input():
    node = 'y, yh, yc = LSTM<direction="bidirectional">(x, w, r, b, lengths, h, c, p, ws, wz, rs, rz)'
    model = layer(node, 2, "uint8", per_channel=True)
    cross_check(model, data(2, 7, [2, 5, 0, 4]), data(2, 3, [3, 3]), **TOLERANCE)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "node",
    [
        'y, yh = LSTM<direction="reverse">(x, w, r, "", "", h, "", "", ws, wz, rs, rz)',
        '"", yh, yc = LSTM<direction="reverse">(x, w, r, b, lengths, h, c, "", ws, wz, rs, rz)',
        'y = LSTM<clip=0.5, input_forget=1>(x, w, r, b, lengths, "", c, p, ws, wz, rs, rz)',
        'y = LSTM<activations=["Sigmoid", "Softsign", "Relu"]>(x, w, r, b, lengths, "", "", "", ws, wz, rs, rz)',
    ],
)
def test_variants(node, per_channel, dtype):
    model, inputs = layer(node, 1, dtype, per_channel), data(1, 7, [6, 1, 3])
    assert_same(interpreter(model)(inputs), oracle(model, inputs), **TOLERANCE)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [("ws, wz, rs", "a scale and a zero point for each"), ("ws, wz, h, rz", "a vector or a matrix")],
)
def test_malformed_nodes(parameters, message):
    with pytest.raises(ModelError, match=message):
        interpreter(layer(f'y = LSTM<clip=9.0>(x, w, r, b, "", "", "", "", {parameters})', 1))

"""Caffe2's and PyTorch's leftovers, the optimisers and LinearRegressor, and what is out of scope."""

import numpy as np
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from tests.support.checking import cross_check, interpreter, parse, random
from tests.support.operands import around

TRAINING = {"ai_onnx_preview_training": 1}


def check(nodes, inputs, expected, constants=None, **options):
    """`expected` maps each output's name to its value."""
    model = around(nodes, ", ".join(expected), inputs, constants, **options)
    cross_check(model, list(inputs.values()), expected=[list(expected.values())], atol=1e-5)


def test_experimental_activations():
    model = parse(
        """g (float[n] x) => (a, b, c, d) {
            a = Affine<alpha=2.0, beta=-1.0>(x)  b = ScaledTanh<alpha=2.0, beta=0.3>(x)
            c = ParametricSoftplus<alpha=0.5, beta=3.0>(x)  d = Scale<scale=1.5>(x)
        }""",
        opset=9,
    )
    cross_check(model, [np.array([-100, -1, 0, 0.5, 100], "float32")])


def test_experimental_image_operators():
    model = parse(
        """g (float[2, 2, h, 4] x, int64[1] start) => (a, b, c, d, e, f) <int64[1] end = {9}, int64[1] axis = {2}> {
            a = ImageScaler<scale=0.5, bias=[1.0, -2.0]>(x)  b = DynamicSlice(x, start, end, axis)
            c = Crop<border=[1, 0, 0, 2]>(x)  d = Crop<border=[0, 1, 0, 0], scale=[2, 3]>(x)
            e = MeanVarianceNormalization<across_channels=1>(x)  f = MeanVarianceNormalization<normalize_variance=0>(x)
        }""",
        opset=8,
    )
    cross_check(model, [random(2, 2, 5, 4), np.array([-2])], [random(2, 2, 3, 4), np.array([1])], atol=1e-5)
    with pytest.raises(InputError, match="within the image"):
        interpreter(model)([random(2, 2, 2, 4), np.array([0])])


def test_caffe2_layers():
    x, w, v = random(2, 3, 3), random(4, 9), random(3) ** 2
    nodes = """
        a = FC(x, w)  b = FC<axis=2, axis_w=2>(x, deep, v)
        c = SpatialBN<is_test=1, epsilon=0.5>(x, v, v, v, v)  d = SpatialBN<order="NHWC", epsilon=0.5>(x, v, v, v, v)"""

    def normalised(v):
        return (x - v) / np.sqrt(v + 0.5) * v + v

    expected = {
        "a": x.reshape(2, 9) @ w.T,
        "b": x @ random(3, 3).T + v,
        "c": normalised(v[:, None]),
        "d": normalised(v),
    }
    check(nodes, {"x": x}, expected, {"w": w, "v": v, "deep": random(3, 3)[None]}, opset=7)


def test_aten_shapes():
    x = random(2, 6)
    nodes = """
        width = ATen<operator="size">(x, last)  a = ATen<operator="arange">(two, width, two)
        b = org.pytorch.aten.ATen<operator="aten::arange", overload_name="">(n, float_type, two, two, two)
        c = ATen<operator="reshape">(x, shape)"""
    constants = {"last": -1, "two": 2, "float_type": 6, "shape": [3, -1]}
    expected = {"width": np.array(6), "a": np.array([2, 4]), "b": np.arange(3, dtype="float32"), "c": x.reshape(3, 4)}
    check(nodes, {"x": x, "n": np.array(3)}, expected, constants, org_pytorch_aten=1)


def test_aten_index_put():
    x, rows, columns, values = random(3, 4), np.array([[0], [-1]]), np.array([1, 3, 0]), random(2, 3)
    replaced, summed = x.copy(), x.copy()
    replaced[rows, columns] = values
    summed[1] += 2 * x[0]
    cube = random(3, 2, 4)
    masked, behind, apart = cube.copy(), cube.copy(), cube.copy()
    masked[cube[..., 0] > 0] = x[0]
    behind[:, :, columns] = values
    apart[columns % 3, :, columns] = values.T
    nodes = """
        a = ATen<operator="index_put">(x, rows, columns, values, no)
        b = ATen<operator="index_put", accumulate=1>(x, twice, first)
        c = ATen<operator="index_put">(cube, mask, first, no)
        d = ATen<operator="index_put">(cube, "", "", columns, values, no)
        turned = Transpose(values)
        e = ATen<operator="index_put">(cube, planes, "", columns, turned, no)"""
    inputs = {"x": x, "rows": rows, "columns": columns, "values": values, "cube": cube, "mask": cube[..., 0] > 0}
    constants = {"no": False, "twice": [1, 1], "first": x[0], "planes": columns % 3}
    check(nodes, inputs, {"a": replaced, "b": summed, "c": masked, "d": behind, "e": apart}, constants)


def test_aten_embedding_bag_with_ragged_and_empty_bags():
    table, indices, offsets, weights = random(5, 3), np.array([4, 0, 2, 2, 1]), np.array([0, 3, 3]), random(5)
    nodes = """
        a, bags, sizes, unused = ATen<operator="embedding_bag", mode=1, sparse=0>(table, indices, offsets)
        b, "", "", winners = ATen<operator="embedding_bag", mode=2>(table, indices, offsets)
        c = ATen<operator="embedding_bag">(table, indices, offsets, no, sum, no, weights)
        d = ATen<operator="embedding_bag", include_last_offset=1, padding_idx=2>(table, indices, offsets)"""
    rows, empty = table[indices], np.zeros(3, "float32")
    expected = {
        "a": np.stack([rows[:3].mean(0), empty, rows[3:].mean(0)]),
        "bags": np.array([0, 0, 0, 2, 2]),
        "sizes": np.array([3, 0, 2]),
        "b": np.stack([rows[:3].max(0), empty, rows[3:].max(0)]),
        "winners": np.stack([indices[rows[:3].argmax(0)], [0, 0, 0], indices[3 + rows[3:].argmax(0)]]),
        "c": np.stack([weights[:3] @ rows[:3], empty, weights[3:] @ rows[3:]]),
        "d": np.stack([rows[:2].sum(0), empty]),
    }
    inputs = {"table": table, "indices": indices, "offsets": offsets, "weights": weights}
    check(nodes, inputs, expected, {"no": False, "sum": 0})


@pytest.mark.parametrize("offsets", [[0, 3], [0, 2, 1], [1, 2]])
def test_aten_embedding_bag_checks_its_offsets(offsets):
    inputs = {"table": random(5, 3), "indices": np.array([4, 0]), "offsets": np.array(offsets)}
    run = interpreter(around('y = ATen<operator="embedding_bag">(table, indices, offsets)', "y", inputs))
    with pytest.raises(InputError, match="the offsets must"):
        run(list(inputs.values()))


@pytest.mark.parametrize(
    ("operator", "states"),
    [
        ("Adagrad<decay_factor=0.1, epsilon=0.01, norm_coefficient=0.2>", 1),
        ("Adam<alpha=0.8, beta=0.7, epsilon=0.01, norm_coefficient=0.2, norm_coefficient_post=0.1>", 2),
        ('Momentum<alpha=0.9, beta=0.5, mode="standard", norm_coefficient=0.2>', 1),
        ('Momentum<alpha=0.9, beta=0.5, mode="nesterov", norm_coefficient=0.2>', 1),
    ],
)
def test_optimisers_update_several_tensors(operator, states):
    tensors = {f"t{at}": np.abs(random(2 + at % 2, seed=at)) for at in range(4 + 2 * states)}
    inputs = {"rate": np.array(0.1, "float32"), "step": np.array(3)} | tensors
    outputs = ", ".join(f"y{at}" for at in range(2 + 2 * states))
    node = f"{outputs} = ai.onnx.preview.training.{operator}({', '.join(inputs)})"
    datasets = [list((inputs | {"step": np.array(step)}).values()) for step in (0, 3)]
    cross_check(around(node, outputs, inputs, **TRAINING), *datasets)


def test_an_optimiser_with_an_input_missing():
    text = "g (float r, int64 t, float[2] x) => (y) { y = ai.onnx.preview.training.Adam(r, t, x, x, x) }"
    with pytest.raises(ModelError, match="needs 4 inputs"):
        interpreter(parse(text, **TRAINING))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ImageDecoder(x)", "ImageDecoder"),
        ('ai.onnx.preview.training.Gradient<xs=["x"], y="x">(x)', "ai.onnx.preview.training.Gradient"),
        ("Cast<to=14>(x)", "complex numbers"),
        ('ATen<operator="triu">(x)', "the ATen operator 'triu'"),
    ],
)
def test_what_is_out_of_scope_is_refused_by_name(node, message):
    with pytest.raises(UnsupportedError, match=message):
        interpreter(parse(f"g (float[2] x) => (y) {{ y = {node} }}", ai_onnx_ml=1, **TRAINING))

"""Shapes of graph that exporters produce, at a size where a careless compiler takes for ever or refuses them."""

import numpy as np
import onnx
import pytest

from relay_onnx import UnsupportedError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, parse, random, runner

UP = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'


def with_weights(model, *shape):
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(*shape) / 4, "w"))
    return model


def test_a_feature_pyramid_with_open_sizes():
    down = "Conv<strides = [2, 2], pads = [1, 1, 1, 1]>"
    nodes = f"a0_1 = {down}(a0_0, w) a0_2 = {down}(a0_1, w)"
    for k in range(3):
        nodes += f"""
            up{k}_1 = {UP}(a{k}_2, "", twice) sum{k}_1 = Add(a{k}_1, up{k}_1) b{k}_1 = Tanh(sum{k}_1)
            up{k}_0 = {UP}(b{k}_1, "", twice) sum{k}_0 = Add(a{k}_0, up{k}_0) a{k + 1}_0 = Tanh(sum{k}_0)
            down{k}_1 = {down}(a{k + 1}_0, w) a{k + 1}_1 = Add(b{k}_1, down{k}_1)
            down{k}_2 = {down}(a{k + 1}_1, w) a{k + 1}_2 = Add(a{k}_2, down{k}_2)"""
    model = parse(f"g (float[1, 2, h, v] a0_0) => (a3_2) <float[4] twice = {{1, 1, 2, 2}}> {{ {nodes} }}")
    cross_check(with_weights(model, 2, 2, 3, 3), [random(1, 2, 16, 8)], [random(1, 2, 4, 12)], atol=1e-5)


@pytest.mark.parametrize("spare", ["", "cut{k} = Slice(up{k}, one, end, two)"], ids=["even", "cropped"])
def test_residual_blocks_that_halve_and_double_an_open_length(spare):
    block = """down{k} = Conv<strides = [2], pads = [1, 1]>(x{k}, w)
        up{k} = Resize(down{k}, "", twice)"""
    block += f" {spare} x{{next}} = Add(x{{k}}, {'cut' if spare else 'up'}{{k}})"
    nodes = " ".join(block.format(k=k, next=k + 1) for k in range(6 if spare else 16))
    constants = "float[3] twice = {1, 1, 2}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {9999}"
    model = with_weights(
        parse(f"g (float[1, 4, t] x0) => (x{6 if spare else 16}) <{constants}> {{ {nodes} }}"), 4, 4, 3
    )
    cross_check(model, [random(1, 4, 7 if spare else 8)], rtol=1e-4, atol=1e-4)


def test_pools_and_norms_of_a_large_image_after_a_convolution():
    model = parse("""g (float[1, 1, 1080, 1920] x) => (float[1, 2, 1, 1] mean, float[1, 2, 1080, 1920] normal)
        <float[2, 1, 1, 1] w = {1, 2}, float[2] ones = {1, 1}, float[2] tens = {10, 10}> {
        image = Conv(x, w)
        mean = GlobalAveragePool(image)
        normal = InstanceNormalization(image, ones, tens)
    }""")
    x = np.tile(3 + random(36, 48), (1, 1, 30, 40))
    image = x * np.float64([1, 2]).reshape(2, 1, 1)
    mean = image.mean((2, 3), keepdims=True)
    normal = (image - mean) / np.sqrt(image.var((2, 3), keepdims=True) + 1e-5) + 10
    assert_same(runner(model)([x]), [np.float32(mean), np.float32(normal)], rtol=2e-6)


def test_a_concat_of_very_many_tensors():
    names = [f"v{k}" for k in range(70)]
    inputs = ", ".join(f"float[n, {1 + k % 2}] {name}" for k, name in enumerate(names))
    model = parse(f"g ({inputs}) => (y) {{ y = Concat<axis = 1>({', '.join(names)}) }}")
    cross_check(model, [random(3, 1 + k % 2, seed=k) for k in range(70)])


def test_subgraphs_of_ir_3_list_their_initializers_as_inputs():
    model = parse(
        """g (float[3] x, int64 n, bool c) => (float[3] y, float[3] z, float last) {
        y = Loop(n, c, x) <body = b (int64 i, bool go, float[3] s, float[3] w) => (bool on, float[3] t)
            <float[3] w = {1, 2, 3}> { t = Add(s, w) on = Identity(go) }>
        z = If(c) <
            then_branch = p (float[3] u) => (float[3] more) <float[3] u = {4, 5, 6}> { more = Add(x, u) },
            else_branch = q () => (float[3] less) { less = Neg(x) }>
        start = ReduceSum<keepdims = 0>(x)
        last = Scan(start, x) <num_scan_inputs = 1, body = r (float sum, float item, float k) => (float next)
            <float k = {2}> { scaled = Mul(item, k) next = Add(sum, scaled) }>
    }""",
        opset=9,
    )
    model.ir_version = 3
    x = random(3)
    expected = [x + np.float32([2, 4, 6]), x + np.float32([4, 5, 6]), 3 * x.sum()]
    cross_check(model, [x, np.array(2), np.array(True)], expected=[expected])


def test_attributes_that_start_with_two_underscores_are_notes():
    model = parse("g (float[2, 3] x) => (y, z) { y = Softmax(x) z = Swish(x) }", opset=24)
    x = random(2, 3)
    for node in model.graph.node:
        node.attribute.append(onnx.helper.make_attribute("__source", "model.py:12"))
    cross_check(model, [x], expected=[[np.exp(x) / np.exp(x).sum(1, keepdims=True), x / (1 + np.exp(-x))]])


def test_onnxruntimes_blocked_layout_is_refused_with_advice():
    model = parse("g (float[1, 8, 2, 2] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }", com_microsoft_nchwc=1)
    with pytest.raises(UnsupportedError, match="use the model that it optimised"):
        import_model(model)

"""Which nodes share a kernel, and how their values share memory."""

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.backends.choices import Choices
from relay_onnx.backends.cpu.device import CpuDevice
from relay_onnx.core import TensorType, Value, dtypes
from relay_onnx.importer import import_model
from relay_onnx.schedule.arena import plan_arena
from relay_onnx.schedule.fusion import Kernel, fuse
from relay_onnx.targets import parse_target
from tests.support.checking import parse, random
from tests.support.graphs import graph


def kernels(text, **weights):
    model, device = parse(text), CpuDevice(parse_target("llvm"), Choices(), "float32")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(random(*shape), name) for name, shape in weights.items()
    )
    steps = fuse(device.lower(import_model(model).graph), device.template_of, device.has_vectors)
    return [[n.op.name for n in step.members if n.op.name != "reshape"] for step in steps if isinstance(step, Kernel)]


def test_a_residual_block_stays_channels_last_and_has_one_kernel_for_each_convolution():
    text = """g(float[1,16,8,8] x) => (float[1,16,1,1] y) {
        a = Conv<pads=[1,1,1,1]>(x, u, b) r = Relu(a) c = Conv(r, v, b) s = Add(c, r) t = Relu(s)
        y = GlobalAveragePool(t) }"""
    assert kernels(text, u=(16, 16, 3, 3), v=(16, 16, 1, 1), b=(16,)) == [
        ["transpose"],
        ["direct_conv", "add", "relu"],
        ["gemm"],
        ["add", "add", "relu", "reduce", "div"],
    ]


def test_tokens_from_a_convolution_are_not_transposed_again():
    text = """g(float[1,16,9] x, float[1,9,16] p) => (float[1,9,16] y) {
        c = Conv(x, w) t = Transpose<perm=[0,2,1]>(c) y = Add(t, p) }"""
    assert kernels(text, w=(16, 16, 1))[-1][-2:] == ["gemm", "add"]


@pytest.mark.parametrize(
    ("activation", "also", "is_fused"),
    [("Relu(e)", "", True), ("Relu(e)", ", e", False), ("Add(e, map)", "", False), ("Add(e, other)", "", False)],
)
def test_a_wide_image_is_not_stored_unless_more_than_its_depthwise_convolution_needs_it(activation, also, is_fused):
    text = f"""g(float[1,8,64,64] x) => (y{also}) {{
        e = Conv(x, u) other = Conv(x, v) a = {activation} y = Conv<group=96>(a, w) }}"""
    found = kernels(text, u=(96, 8, 1, 1), v=(96, 8, 1, 1), map=(64, 1), w=(96, 1, 3, 3))
    assert any("expansion" in kernel for kernel in found) == is_fused


def test_a_large_transpose_goes_by_tiles_of_its_own_and_a_flip_joins_its_scan():
    assert kernels("g(float[99,8] x) => (y) { p = MatMul(x, w) y = Transpose(p) }", w=(8, 99))[-1] == ["transpose"]
    assert len(kernels("g(float[9,40] x) => (y) <int64 axis = {0}> { y = CumSum<reverse=1>(x, axis) }")) == 1


def test_an_open_dim_meets_a_fixed_one_without_a_table_of_indices(sweep):
    assert kernels("g(float[m,n] x) => (y) { y = Add(x, b) }", b=(40,)) == [["iota", "take", "add"]]
    bias = random(40)
    model = relay_onnx.compile(graph("float[m,n] x, float[40] b", "y = Add(x, b)"), sweep.target)
    for x in (random(3, 40), random(3, 1)):
        np.testing.assert_array_equal(model.run({"x": x, "b": bias})[0], x + bias)


def test_what_is_broadcast_is_computed_once():
    text = "g(float[64,64] x, float[64] v) => (float[64,64] y) { e = Exp(v) y = Mul(x, e) }"
    assert kernels(text) == [["exp"], ["mul"]]


def test_attention_whose_weights_are_wanted_too_is_not_fused():
    text = (
        "g(float[16,16] q, float[16,16] k) => (float[16,16] y{}) {{ s = MatMul(q, k) p = Softmax(s) y = MatMul(p, k) }}"
    )
    assert ["attention"] in kernels(text.format(""))
    assert ["attention"] not in kernels(text.format(", float[16,16] p"))


def test_a_chain_alternates_between_two_places_in_the_arena():
    values = [Value(TensorType((100,), dtypes.FLOAT32)) for _ in range(5)]
    offsets, total = plan_arena({value: (step, step + 1) for step, value in enumerate(values)})
    assert ([offsets[value] for value in values], total) == ([0, 448, 0, 448, 0], 896)

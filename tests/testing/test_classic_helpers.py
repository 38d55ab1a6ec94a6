"""Tests as TVM's own frontend tests are written."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from relay_onnx import InputError, UnsupportedError, testing
from relay_onnx.seeding import seeded_inputs
from relay_onnx.signature import Port
from relay_onnx.testing import ctx_list, get_onnxruntime_output, get_tvm_output, get_tvm_output_with_vm, verify_with_ort
from tests.support.checking import parse, random

SQUARE = parse("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
DENSE = parse("""
    g (float[n, 4] x, float[4, 3] w) => (float[n, 3] y, int64[2] shape) {
        product = MatMul(x, w)
        y = Relu(product)
        shape = Shape(y)
    }""")


def test_one_input_and_one_output():
    x = random(5, 5)
    for target, ctx in ctx_list():
        assert_allclose(get_tvm_output(SQUARE, x, target, ctx, (5, 5)), get_onnxruntime_output(SQUARE, x), atol=1e-5)


def test_several_outputs_with_open_dims():
    x, w = random(2, 4), random(4, 3)
    for target, ctx in ctx_list():
        y, shape = get_tvm_output_with_vm(DENSE, [x, w], target, ctx)
        assert_allclose(y, np.maximum(x @ w, 0), atol=1e-5)
        assert shape.tolist() == [2, 3]


def test_the_opset_can_be_overridden():
    model = parse("g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }", opset=13)
    target, ctx = ctx_list()[0]
    assert_allclose(get_tvm_output(model, random(2, 3, 4), target, ctx, opset=11).sum((1, 2)), [1, 1], rtol=1e-5)


def test_the_target_is_honoured():
    with pytest.raises(UnsupportedError, match="vulkan"):
        get_tvm_output(SQUARE, random(2, 2), "vulkan", ctx_list()[0][1])


def test_verify_with_ort(monkeypatch):
    x = random(3, 3)
    verify_with_ort(SQUARE, x)
    monkeypatch.setattr(testing.oracle.OnnxRuntime, "run", lambda *_: [(x @ x).astype(np.float64)])
    with pytest.raises(AssertionError, match=r"is float32\[3, 3\], but should be float64"):
        verify_with_ort(SQUARE, x)


def test_the_environment_narrows_the_targets(monkeypatch):
    monkeypatch.delenv("RELAY_TEST_TARGETS", raising=False)
    (native, _), (baseline, _), *_ = ctx_list()
    assert native == "llvm"
    assert baseline.startswith("llvm -mcpu=")
    for setting, targets in [("llvm", [native]), ("baseline", [baseline]), (f"{baseline}; llvm", [native, baseline])]:
        monkeypatch.setenv("RELAY_TEST_TARGETS", setting)
        assert [target for target, _ in ctx_list()] == targets
    monkeypatch.setenv("RELAY_TEST_TARGETS", "lvm")
    with pytest.raises(InputError, match="names 'lvm'"):
        ctx_list()


def test_a_generated_mask_lets_something_through():
    masks = [seeded_inputs([Port("mask", "int64", (1, 1))], seed=seed)["mask"] for seed in range(8)]
    assert [mask.item() for mask in masks] == [1] * 8

"""Each weight is stored once, at its own width."""

import numpy as np
import onnx
import pytest

from relay_onnx import from_onnx
from relay_onnx.backends.cpu.isa import InstructionSet
from relay_onnx.building import compile_module
from relay_onnx.codegen.weights import have_same_bits
from relay_onnx.targets import parse_target
from tests.support.checking import assert_same, cross_check, parse, random, runner


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def stored_bytes(model):
    return compile_module(from_onnx(model)[0], "llvm", {}).artifact.weights.nbytes


def test_both_branches_share_a_weight_and_its_copy():
    w = random(96, 128)
    model = with_weights(
        """g (bool c, float[n, 96] x) => (float[n, 128] y) {
        y = If(c) <
            then_branch = a () => (float[n, 128] p) { p = MatMul(x, w) },
            else_branch = b () => (float[n, 128] q) { minus = Neg(x) q = MatMul(minus, copy) }>
    }""",
        w=w,
        copy=w.copy(),
    )
    cross_check(model, *([np.array(c), random(5, 96)] for c in (True, False)), atol=1e-4)
    assert stored_bytes(model) < 1.1 * w.nbytes


TIED = """g (int64[b, n] ids) => ({0}[b, n, 67] rows, {0}[b, n, 1003] logits) {{
    rows = Gather(table, ids)
    logits = MatMul(rows, columns)
}}"""
IDS = [np.array([[0, 1002, -1], [17, 992, 500]])]


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_an_embedding_that_is_also_the_output_layer(name, dtype):
    table = random(1003, 67, dtype=dtype)
    model = with_weights(TIED.format(name), table=table, columns=table.T.copy())
    tolerance = 1e-4 if dtype == np.float32 else 2e-3
    cross_check(model, IDS, rtol=tolerance, atol=tolerance)
    is_widened = dtype == np.float16 and not InstructionSet.of(parse_target("llvm")).widens_halves
    assert stored_bytes(model) < 1.1 * table.nbytes * (1 + is_widened)


def test_weights_that_are_nearly_tied_stay_apart():
    table = random(1003, 67)
    columns = table.T.copy()
    columns[40, 1002] += 1
    cross_check(with_weights(TIED.format("float"), table=table, columns=columns), IDS, rtol=1e-4, atol=1e-4)


def test_one_weight_that_float16_cannot_hold_keeps_them_all_wide():
    w = random(64, 128).astype(np.float16).astype(np.float32)
    w[33, 77] = 1e5
    model = with_weights("g (float[3, 64] x, float16 h) => (y, z) { y = MatMul(x, w) z = Sqrt(h) }", w=w)
    cross_check(model, [random(3, 64), np.float16(4)], atol=1e-4)


def test_twins_have_the_same_bits():
    zeros = np.zeros(1000, np.float32)
    other = zeros.copy()
    other[1] = -0.0
    assert not have_same_bits(zeros, other)
    assert have_same_bits(zeros + np.nan, other + np.nan)


def test_weights_that_bfloat16_holds_are_stored_so_and_change_no_result():
    table = (random(1003, 67).view(np.uint32) & 0xFFFF0000).view(np.float32)
    model = with_weights(TIED.format("float"), table=table, columns=table.T.copy())
    cross_check(model, IDS, rtol=1e-4, atol=1e-4)
    assert stored_bytes(model) < 0.55 * table.nbytes


@pytest.mark.parametrize("rows", ["n", 1])
def test_few_rows_stream_large_weights(rows):
    w = np.random.default_rng(0).integers(-999, 999, (300, 1001)).astype(np.float32)
    model = with_weights(f"g (float[{rows}, 300] x) => (y) {{ product = MatMul(x, w) y = Neg(product) }}", w=w)
    run = runner(model)
    for count in range(6) if rows == "n" else [1]:
        x = random(count, 300, dtype="int32").astype(np.float32)
        assert_same(run([x]), [-x @ w], 0, 0)

"""com.microsoft's operators on weights that are quantised in blocks, beside onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

from relay_onnx import ModelError, UnsupportedError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.operands import contrib, whole_range
from tests.support.releases import needs_new_onnxruntime

COLUMNS = 5


def product(bits=4, depth=80, block=32, zeros=None, more="", dtype="float32"):
    blocks = -(-depth // block)
    weights = {"w": whole_range(COLUMNS, blocks, block * bits // 8), "bias": random(COLUMNS, dtype=dtype)}
    weights["scales"] = random(COLUMNS, blocks, dtype=dtype) / 2**bits
    if zeros == "packed":
        weights["zeros"] = whole_range(COLUMNS, -(-blocks * bits // 8))
    elif zeros == "float":
        weights["zeros"] = random(COLUMNS, blocks, dtype=dtype, seed=1) + 7
    node = f"""y = ms.MatMulNBits<K={depth}, N={COLUMNS}, bits={bits}, block_size={block}{more}>
        (x, w, scales, {"zeros" if zeros else '""'}, "", bias)"""
    return node, {"x": random(2, 3, depth, dtype=dtype)}, weights


@pytest.mark.parametrize("bits", [pytest.param(2, marks=needs_new_onnxruntime), 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize(("depth", "block"), [(80, 32), (16, 16), (100, 128), (257, 64)])
def test_products_at_any_width_and_block_size(bits, zeros, depth, block):
    node, inputs, weights = product(bits, depth, block, zeros)
    model, dataset = contrib(node, "y", inputs, weights)
    assert_same(interpreter(model)(dataset), oracle(model, dataset), atol=2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 2e-2)])
def test_a_product_with_float_zero_points(dtype, tolerance):
    node, inputs, weights = product(zeros="float", dtype=dtype)
    cross_check(*contrib(node, "y", inputs, weights), atol=tolerance)


def test_packed_weights_may_be_inputs():
    node, inputs, weights = product(zeros="packed")
    cross_check(*contrib(node, "y", inputs | weights), atol=2e-5)


def test_features_may_name_their_blocks():
    node, inputs, weights = product(depth=96, zeros="float")
    weights["order"] = np.random.default_rng(0).permutation(np.arange(96, dtype="int32") // 32)
    cross_check(*contrib(node.replace('"", bias', "order, bias"), "y", inputs, weights), atol=2e-5)


def test_naming_the_blocks_in_their_order_changes_nothing():
    """It does in onnxruntime, which then misreads packed zero points."""
    node, inputs, weights = product(depth=96, zeros="packed")
    in_order = weights | {"order": np.arange(96, dtype="int32") // 32}
    model, dataset = contrib(node.replace('"", bias', "order, bias"), "y", inputs, in_order)
    assert_same(interpreter(model)(dataset), oracle(*contrib(node, "y", inputs, weights)), atol=2e-5)


def test_a_lower_accuracy_level_only_allows_rounding():
    node, inputs, weights = product()
    exact = oracle(*contrib(node, "y", inputs, weights))
    model, dataset = contrib(product(more=", accuracy_level=4")[0], "y", inputs, weights)
    assert_same(interpreter(model)(dataset), exact, atol=2e-5)


def test_a_product_without_weights_is_its_bias():
    node, inputs, weights = product()
    model, dataset = contrib(node, "y", inputs, weights | {"w": weights["w"][:0]})
    assert_same(interpreter(model)(dataset), [np.broadcast_to(weights["bias"], (2, 3, COLUMNS))])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [({"more": ", weight_prepacked=1"}, UnsupportedError, "weight_prepacked"), ({"bits": 3}, ModelError, "of 3 bits")],
)
def test_other_layouts_are_refused(options, error, words):
    node, inputs, weights = product(**options)
    with pytest.raises(error, match=words):
        interpreter(contrib(node, "y", inputs, weights)[0])


@needs_new_onnxruntime
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_packed_rows(bits):
    nodes = f"""
        a = ms.GatherBlockQuantized<bits={bits}, block_size=16>(table, rows, scales)
        b = ms.GatherBlockQuantized<bits={bits}, block_size=16>(table, rows, scales, zeros)"""
    weights = {"table": whole_range(7, 6 * bits), "scales": random(7, 3), "zeros": whole_range(7, -(-3 * bits // 8))}
    cross_check(*contrib(nodes, "a, b", {"rows": np.array([[0, 6, -1], [3, -7, 3]])}, weights))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gathering_four_bit_elements_along_any_axis(dtype):
    nodes = """
        a = ms.GatherBlockQuantized<block_size=16, gather_axis=2>(table, rows, scales, zeros)
        b = ms.GatherBlockQuantized<block_size=16, gather_axis=-2>(table, far, scales, zeros)
        c = ms.GatherBlockQuantized<block_size=16>(table, first, halves)"""
    weights = {"table": whole_range(2, 40, 3).astype(dtype), "zeros": whole_range(2, 3, 3).astype(dtype)}
    weights |= {"scales": random(2, 3, 3), "halves": random(2, 3, 3, dtype="float16")}
    inputs = {"rows": np.array([2, 0], "int32"), "far": np.array([[39], [16], [15]]), "first": np.array(1)}
    cross_check(*contrib(nodes, "a, b, c", inputs, weights))


def test_a_row_that_is_out_of_range_is_zeros():
    weights = {"table": np.full((2, 8), 0x99, "uint8"), "scales": np.full((2, 1), 3, "float32")}
    node = "y = ms.GatherBlockQuantized<block_size=16>(table, rows, scales)"
    model, dataset = contrib(node, "y", {"rows": np.array([2, 1, -3])}, weights)
    cross_check(model, dataset, expected=[[np.array([[0], [3], [0]], "float32").repeat(16, 1)]])

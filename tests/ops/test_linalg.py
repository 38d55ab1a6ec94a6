import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import each, graph, ints


def test_matmul_of_vectors_matrices_and_batches():
    nodes = "".join(each("MatMul", pair) for pair in ["(v, v)", "(v, b)", "(a, v)", "(a, b)"])
    model = graph("float[k] v, float[2, 1, 3, k] a, float[n, k, 5] b", nodes)
    cross_check(model, *([random(k), random(2, 1, 3, k), random(n, k, 5)] for n, k in [(3, 4), (1, 1)]))


@pytest.mark.parametrize(("name", "dtype"), [("int32", "int32"), ("double", "float64"), ("float16", "float16")])
def test_matmul_of_other_types(name, dtype):
    model = graph(f"{name}[3, 4] a, {name}[4, 2] b", "y = MatMul (a, b)")
    cross_check(model, [random(3, 4, dtype="int32").astype(dtype), random(4, 2, dtype="int32").astype(dtype)])


def test_gemm():
    nodes = """
        plain = Gemm (a, b)
        biased = Gemm <alpha = 0.5, beta = -2.0> (a, b, row)
        transposed = Gemm <transA = 1, transB = 1> (b, a, scalar)"""
    model = graph("float[n, 4] a, float[4, 3] b, float[3] row, float scalar", nodes)
    cross_check(model, *([random(n, 4), random(4, 3), random(3), random()] for n in (2, 0)))


def test_gemm_of_any_rank_and_with_an_unused_bias():
    nodes = """
        batched = Gemm <transA = 1> (a, b, c)
        vector = Gemm <transA = 1, beta = 0.0> (v, b, nan)"""
    a, v, b, c = random(2, 4, 5), random(4), random(4, 3), random(5, 1)
    model = graph("float[2, 4, 5] a, float[4] v, float[4, 3] b, float[5, 1] c, float nan", nodes, opset=29)
    cross_check(model, [a, v, b, c, np.float32(np.nan)], expected=[[a.transpose(0, 2, 1) @ b + c, v @ b]])


def test_integer_gemm_rounds_once():
    model = graph("int64[1, 1] a, int64[1, 1] b, int64[1] c", "y = Gemm <beta = -0.5> (a, b, c)")
    cross_check(model, [ints([2]), ints([3]), ints(3)], expected=[[ints([4])]])


def test_gemm_with_the_broadcast_attribute():
    a, b, c = random(2, 4), random(4, 3), random(3)
    model = graph("float[2, 4] a, float[4, 3] b, float[3] c", "y = Gemm <broadcast = 1> (a, b, c)", opset=6)
    cross_check(model, [a, b, c], expected=[[a @ b + c]])


@pytest.mark.parametrize(("declared", "rows"), [("1", 1), ("n", 5)])
def test_grouped_matmul(declared, rows):
    nodes = "y = GroupedMatMul (x, w, groups, bias)\n z = GroupedMatMul <transB = 1> (x, w, groups)"
    inputs = f"float[{declared}, 4] x, float[3, 4, 4] w, int64[{declared}, 2] groups, float[3, 4] bias"
    x, w, groups, bias = random(rows, 4), random(3, 4, 4), random(rows, 2, dtype="int64") % 3, random(3, 4)
    expected = [np.einsum("mk,mskn->msn", x, w[groups]) + bias[groups], np.einsum("mk,msnk->msn", x, w[groups])]
    model = graph(inputs, nodes, opset=29)
    cross_check(model, [x, w, groups, bias], expected=[expected])
    with pytest.raises(InputError, match="group index is out of range"):
        interpreter(model)([x, w, groups - 3, bias])


def test_inner_dims_must_agree():
    with pytest.raises(ModelError, match="inner dims"):
        interpreter(graph("float[2, 3] a", "y = Gemm (a, a)"))

"""Dims that the model gives one name, whether or not they have one size."""

import numpy as np
import pytest

import relay_onnx
from relay_onnx import InputError
from relay_onnx.core import ops
from relay_onnx.importer import import_model
from relay_onnx.passes.attention import form_attention
from relay_onnx.signature import Port
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse, random, runner

ATTENTION = """g (float[batch, seq, 8] x, float[batch, seq] mask,
    float[batch, past, 8] keys, float[batch, past, 8] values)
    => (float[batch, seq, 8] y, float[batch, seq, 8] z) <int64[1] one = {1}> {
    columns = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, columns)
    bias = Unsqueeze(mask, one)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    y = MatMul(weights, x)
    all_keys = Concat<axis = 1>(keys, x)
    all_values = Concat<axis = 1>(values, x)
    all_columns = Transpose<perm = [0, 2, 1]>(all_keys)
    more_scores = MatMul(x, all_columns)
    more_weights = Softmax(more_scores)
    z = MatMul(more_weights, all_values)
}"""


@pytest.mark.parametrize("name", ["None", '"*"', "n"])
def test_every_dim_has_one_name(name):
    model = parse(f"""g (float[{name}, 2, {name}, {name}] x, float[3, 2, 3, 3] w)
        => (float[{name}, 3, {name}, {name}] y) {{
        y = Conv<pads = [1, 1, 1, 1]>(x, w)
    }}""")
    cross_check(model, [random(1, 2, 4, 6), random(3, 2, 3, 3)], [random(2, 2, 5, 3), random(3, 2, 3, 3)], atol=1e-5)


def test_only_what_the_graph_needs_must_agree(tmp_path):
    model = parse("""g (float[batch, seq] a, float[batch, seq] b) => (float[batch, ?] y, int64[2] dims) {
        y = Concat<axis = 1>(a, b)
        dims = Shape(b)
    }""")
    cross_check(model, [random(2, 5), random(2, 3)], [random(1, 0), random(1, 4)])
    relay_onnx.compile(model).export(tmp_path / "model.so")
    library = relay_onnx.load(tmp_path / "model.so")
    assert library.inputs[1] == Port("b", "float32", ("batch", "seq"))
    assert library.run({"a": random(2, 5), "b": random(2, 3)})[0].shape == (2, 8)
    with pytest.raises(InputError, match="'batch' is 2 in the input 'a', but 3 in the input 'b'"):
        library.run({"a": random(2, 5), "b": random(3, 5)})


def test_namesakes_broadcast():
    model = parse("g (float[n, m] a, float[n, m] b) => (float[n, m] y) { y = Sub(a, b) }")
    shapes = [((3, 20), (3, 20)), ((1, 20), (3, 20)), ((3, 20), (3, 1)), ((3, 1), (1, 20))]
    cross_check(model, *([random(*a), random(*b, seed=1)] for a, b in shapes))


def test_namesakes_that_were_broadcast_are_not_tied_by_what_follows():
    model = parse("g (float[1, n] a, float[1, n] b, float[1, n] c) => (y) { s = Mul(a, b) y = Concat<axis = 0>(s, c) }")
    cross_check(model, [random(1, 5), random(1, 1), random(1, 5)])


def test_a_sum_of_namesakes_ties_none_of_them():
    model = parse("""g (float[n] a, float[n] b, float[n, 2] c) => (y) <int64[1] flat = {-1}> {
        joined = Concat<axis = 0>(a, b)
        long = Reshape(c, flat)
        y = MatMul(joined, long)
    }""")
    cross_check(model, [random(1), random(3), random(2, 2)])


def test_a_placeholder_is_no_name_even_in_an_attention():
    model = parse("""g (float[None, None, 4] q, float[None, None, None] mask) => (y) {
        k = Transpose<perm = [0, 2, 1]>(q)
        scores = MatMul(q, k)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, q)
    }""")
    assert_same(interpreter(model)(inputs := [random(2, 3, 4), random(1, 1, 3)]), oracle(model, inputs))


def test_later_namesakes_may_be_tied_to_each_other_alone():
    model = parse(
        "g (float[n] a, float[n, n] b, float[n] c) => (float[n] y, float[n] z) { y = Neg(a) z = MatMul(b, c) }"
    )
    cross_check(model, [random(2), random(3, 4), random(4)])
    with pytest.raises(InputError, match="'n' must be equal, but are 4 and 5"):
        runner(model)([random(2), random(3, 4), random(5)])


def test_sizes_must_agree_only_on_the_branch_that_runs():
    model = parse("""g (bool is_cached, float[batch, length] x, float[batch, length] cache) => (float[?, ?] y) {
        y = If(is_cached) <
            then_branch = a () => (float[?, ?] p) { p = Concat<axis = 0>(x, cache) },
            else_branch = b () => (float[?, ?] q) { q = Neg(x) }>
    }""")
    cross_check(model, [np.array(False), random(2, 5), random(1, 0)], [np.array(True), random(2, 5), random(3, 5)])
    with pytest.raises(InputError, match="'length' must be equal, but are 5 and 0"):
        runner(model)([np.array(True), random(2, 5), random(2, 0)])


def attention_count(model):
    return sum(node.op is ops.attention for node in form_attention(import_model(model).graph).nodes)


def test_a_well_named_transformer_keeps_its_attentions_whole():
    assert attention_count(parse(ATTENTION)) == 2


def test_a_mask_broadcasts_whatever_its_dims_are_called():
    model = parse(ATTENTION)
    caches = [random(3, 2, 8), random(3, 2, 8, seed=1)]
    masks = [(3, 5), (1, 5), (3, 1), (1, 1)]
    cross_check(model, *([random(3, 5, 8), random(*mask), *caches] for mask in masks), atol=1e-5)
    for mask in [(2, 5), (4, 5), (3, 4), (3, 6)]:
        with pytest.raises(InputError, match=r"must be equal|cannot broadcast"):
            runner(model)([random(3, 5, 8), random(*mask), *caches])


@pytest.mark.parametrize("ports", ["float[n, n, 4] x, float[n, n, n] mask", "float[n, n, n] mask, float[n, n, 4] x"])
def test_a_mask_that_layers_share_broadcasts_along_any_axis(ports):
    model = parse(f"""g ({ports}) => (y) {{
        k = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, k)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        attended = MatMul(weights, x)
        hidden = Add(attended, x)
        more_k = Transpose<perm = [0, 2, 1]>(hidden)
        more_scores = MatMul(hidden, more_k)
        more_masked = Add(mask, more_scores)
        more_weights = Softmax(more_masked)
        y = MatMul(more_weights, hidden)
    }}""")
    assert attention_count(model) == 2
    feeds = [{"x": random(2, 3, 4), "mask": random(*mask)} for mask in [(2, 3, 3), (1, 3, 3), (2, 1, 3), (1, 3, 1)]]
    cross_check(model, *([feed[port.name] for port in model.graph.input] for feed in feeds), atol=1e-5)


@pytest.mark.parametrize("name", ["x", "y"])
def test_names_that_the_caller_gives_are_trusted(name):
    run = runner(parse("g (float[n] x, float[n] y) => (z) { z = Add(x, y) }"), shape={name: ["n"]})
    with pytest.raises(InputError, match="'n' is 2 in the input 'x', but 1 in the input 'y'"):
        run([random(2), random(1)])


def test_a_converter_may_rely_on_names():
    model = parse("""g (float[n] a, float[n] b, float[3] x) => (float[3] y) {
        m = Shape(a) k = Shape(b) is_same = Equal(m, k)
        y = If(is_same) <
            then_branch = p () => (float[] same) { same = Neg(x) },
            else_branch = q () => (float[] other) { other = ReduceSum<keepdims = 0>(x) }>
    }""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    inputs = [random(2), random(2), random(3)]
    assert_same(runner(model)(inputs), oracle(model, inputs))

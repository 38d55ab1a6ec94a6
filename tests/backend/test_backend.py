import numpy as np
import onnx
import onnx.backend.base
import pytest

import relay_onnx
from relay_onnx import api, backend
from tests.support.checking import assert_same, parse, random

SUM = "g (float[2, 3] x, int64[1] axes, float k) => (y) { s = ReduceSum<keepdims = 0>(x, axes) y = Mul(s, k) }"


@pytest.fixture
def builds(monkeypatch):
    """Has an entry for each time that a model is built."""
    seen, build = [], api.build
    monkeypatch.setattr(api, "build", lambda *given, **named: seen.append(given) or build(*given, **named))
    return seen


def test_it_is_an_onnx_backend():
    assert issubclass(relay_onnx.backend.Backend, onnx.backend.base.Backend)
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    with pytest.raises(relay_onnx.UnsupportedError, match="'TPU' is not available"):
        backend.prepare(parse(SUM), "TPU")


def test_prepare_compiles_once_for_all_inputs(builds):
    prepared = backend.prepare(parse("g (float[n] x) => (y, z) <float k = {2}> { y = Neg(x) z = Mul(x, k) }"))
    assert len(builds) == 1
    assert_same(prepared.run([random(3)]), [-random(3), 2 * random(3)])
    assert_same([prepared.run({"x": random(5)})["z"], prepared.run(random(1))[0]], [2 * random(5), -random(1)])
    assert (len(builds), prepared.specialized) == (1, {})
    for wrong in ([], {"y": random(3)}):
        with pytest.raises(relay_onnx.InputError, match=r"the inputs must be \['x'\]"):
            prepared.run(wrong)


def test_only_what_must_be_constant_is_frozen(builds):
    model = parse("""g (bool c, float[1, 2] x) => (y) {
        y = If(c) <then_branch = a () => (p) { p = Squeeze(x) }, else_branch = b () => (q) { q = Neg(x) }>
    }""")
    prepared, flag = backend.prepare(model), np.array(True)
    assert_same(prepared.run([flag, random(1, 2)]), [random(1, 2)[0]])
    assert_same(prepared.run([flag.copy(), random(1, 2, seed=1)]), [random(1, 2, seed=1)[0]])
    assert (len(builds), prepared.specialized) == (1, {"c": "value"})
    flag[...] = False
    assert_same(prepared.run([flag, random(1, 2)]), [-random(1, 2)])
    assert len(builds) == 2


def test_undeclared_ranks_come_from_the_inputs(builds):
    prepared = backend.prepare(
        parse("g (seq(float[]) s, float[] x) => (y) { c = ConcatFromSequence<axis = 0>(s) y = Add(c, x) }")
    )
    for n in (2, 3):
        assert_same(prepared.run([[random(n), random(1)], random()]), [np.append(random(n), random(1)) + random()])
    assert (len(builds), prepared.specialized) == (1, {"s": "rank", "x": "rank"})
    assert_same(prepared.run([[random(2, 2)], random(2)]), [random(2, 2) + random(2)])


def test_dims_that_decide_a_rank_come_from_the_inputs():
    prepared = backend.prepare(parse("g (int64[n] shape) => (y) { y = ConstantOfShape(shape) }"))
    for shape in ([2, 3], [4, 1], [5]):
        assert_same(prepared.run([np.array(shape)]), [np.zeros(shape, "float32")])
    assert prepared.specialized == {"shape": "shape"}


def test_what_no_input_can_settle_is_refused():
    model = parse("""g (float[2] x) => (y) <int64 n = {3}> {
        y = Loop(n, "", x) <body = b (i, c, v) => (c, w) {
            shape = Cast<to = 7>(v)
            mask = Cast<to = 9>(v)
            kept = Compress(shape, mask)
            w = Reshape(v, kept)
        }>
    }""")
    with pytest.raises(relay_onnx.UnsupportedError, match=r"Reshape.*must be known when compiling"):
        backend.run_model(model, [random(2)])


def test_run_model():
    x = random(2, 3)
    assert_same(backend.run_model(parse(SUM), [x, np.array([1]), np.float32(2)]), [2 * x.sum(1)])


def test_run_node():
    clip = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert_same(backend.run_node(clip, [np.float32([1, 5]), np.float32(2)]), [np.float32([1, 2])])
    softmax = onnx.helper.make_node("Softmax", ["x"], ["y"])
    assert_same(backend.run_node(softmax, [np.zeros((1, 2, 2))], opset_version=11), [np.full((1, 2, 2), 0.25)])
    at = onnx.helper.make_node("SequenceAt", ["s", "i"], ["y"])
    assert_same(backend.run_node(at, [[random(2), random(3)], np.array(1)]), [random(3)])

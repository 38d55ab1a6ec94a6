"""The module that from_onnx returns: TVM's own tools work on it, and `build` compiles what they leave."""

import numpy as np
import onnx
import pytest

pytest.importorskip("tvm.tirx")

import tvm
from tvm import relax

import relay_onnx
from relay_onnx.dialects.relax.lift import lift
from tests.support.checking import assert_same, oracle, parse, random

NETWORK = parse("""g(float[n,3,8,8] x) => (float[n,5] y, float[n,4,4,4] pooled) {
    c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    f = Flatten(pooled) z = Gemm<transB=1>(f, v) y = Softmax(z) }""")
WEIGHTS = {"w": random(4, 3, 3, 3), "b": random(4), "v": random(5, 64) / 8}
NETWORK.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())

LOOP = parse("""g(float[k] x, int64 count) => (float[m] grown, float[t,k] rows, int64[1,z] found) {
    grown, rows = Loop(count, "", x) <body = step(int64 i, bool go, float[j] state)
        => (bool go, float[l] more, float[k] row) {
        more = Concat<axis=0>(state, x) f = Cast<to=1>(i) row = Add(x, f) }>
    r = Relu(grown) found = NonZero(r) }""")

QUANTISED = parse("""g(uint8[1,2,3] x) => (float[1,2,3] a, float[1,2,3] b, int32[1,1,2] c)
    <float s = {0.5}, uint8 z = {200}, float[2] scales = {1,3}, uint8[2] zeros = {0,255}, uint8[1,2,2] w = {1,2,3,4}> {
    a = DequantizeLinear(x, s, z) b = DequantizeLinear(x, scales, zeros) c = ConvInteger(x, w, z) }""")

CASES = {
    "network": (NETWORK, [random(2, 3, 8, 8)]),
    "loop": (LOOP, [random(3), np.array(5)]),
    "quantised": (QUANTISED, [random(1, 2, 3, dtype="uint8")]),
}


def check_built(module, model, inputs, params=None):
    built = relay_onnx.build(module, params=params)
    outputs = built.run({port.name: x for port, x in zip(built.inputs, inputs, strict=True)})
    assert_same(outputs, oracle(model, inputs), 1e-4, 1e-5)


@pytest.mark.parametrize(("model", "inputs"), CASES.values(), ids=CASES)
def test_it_builds_with_plain_tvm_compile(model, inputs):
    module, params = relay_onnx.from_onnx(model)
    assert params == {}
    relax.analysis.well_formed(module)
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    outputs = machine["main"](*map(tvm.runtime.tensor, inputs))
    assert_same([output.numpy() for output in outputs], oracle(model, inputs), 1e-4, 1e-5)


def test_it_holds_standard_operators():
    text = str(relay_onnx.from_onnx(NETWORK)[0])
    assert all(f"R.{name}(" in text for name in ("nn.conv2d", "nn.relu", "nn.max_pool2d", "matmul", "nn.softmax"))
    assert "call_tir" not in text


def test_one_output_is_bare():
    module, _ = relay_onnx.from_onnx(parse("g(float[2] x) => (float[2] y) { y = Relu(x) }"))
    assert isinstance(module["main"].ret_ty, relax.TensorType)


PASSES = {
    "json": lambda module: tvm.ir.load_json(tvm.ir.save_json(module)),
    "tidied": tvm.transform.Sequential([relax.transform.CanonicalizeBindings(), relax.transform.DeadCodeElimination()]),
    "legalised": relax.transform.LegalizeOps(),
    "fused": relax.get_pipeline("zero"),
}


@pytest.mark.filterwarnings("ignore:a pass has left")
@pytest.mark.parametrize("transform", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize(("model", "inputs"), CASES.values(), ids=CASES)
def test_build_takes_it_after_other_passes(model, inputs, transform):
    check_built(transform(relay_onnx.from_onnx(model)[0]), model, inputs)


def test_build_takes_it_in_another_layout():
    module, _ = relay_onnx.from_onnx(NETWORK, {"n": 2})
    check_built(relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})(module), *CASES["network"])


def test_a_change_to_the_module_is_what_gets_built():
    @relax.expr_functor.mutator
    class ReluToSilu(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return relax.op.nn.silu(call.args[0]) if call.op.name == "relax.nn.relu" else call

    module, _ = relay_onnx.from_onnx(parse("g(float[n] x) => (float[n] y) { r = Relu(x) y = Neg(r) }"))
    module["main"] = ReluToSilu().visit_expr(module["main"])
    x = random(5)
    np.testing.assert_allclose(relay_onnx.build(module).run({"x": x})[0], -x / (1 + np.exp(-x)), 1e-5)


def test_unfrozen_params_are_bound_by_build():
    module, params = relay_onnx.from_onnx(NETWORK, freeze_params=False)
    assert [variable.name for variable in module["main"].params] == ["x", *WEIGHTS]
    check_built(module, *CASES["network"], params)
    with pytest.raises(relay_onnx.InputError, match="'b' is missing"):
        relay_onnx.build(module)
    with pytest.raises(relay_onnx.InputError, match=r"'b' must be float32\[4\]"):
        relay_onnx.build(module, params=params | {"b": random(5)})


def test_build_refuses_what_from_onnx_did_not_make():
    with pytest.raises(relay_onnx.InputError, match="from_onnx"):
        relay_onnx.build(tvm.IRModule())


def test_state_that_moves_between_slots_outlives_the_next_iteration():
    model = parse("""g(float[3] x, int64 count) => (float[3] a, float[3] b, float[3] c) {
        a, b, c = Loop(count, "", x, x, x) <body = step(int64 i, bool go, float[3] p, float[3] q, float[3] r)
            => (bool go, float[3] s, float[3] t, float[3] u) {
            m = Neg(r) s = Add(p, m) t = Identity(p) u = Identity(q) }> }""")
    check_built(relay_onnx.from_onnx(model)[0], model, [random(3), np.array(7)])


def test_a_size_that_would_overflow_is_an_error():
    model = relay_onnx.compile(parse("g(int64[3] s) => (float[a,b,c] y) { y = ConstantOfShape(s) }"))
    with pytest.raises(relay_onnx.InputError, match="too large"):
        model.run({"s": np.array([2**30, 2**30, 16])})


COMPOSED = parse("""g(float[n,2,h,5] x, uint8[n,7] a)
    => (float[n,2,?,3] c, int64[n,2,h,2] at, uint8[n,2,h,5] q, int32[n,1] p)
    <float[2,2,2,1] w = {1,2,3,4,5,6,7,8}, int64[1] k = {2}, float s = {0.1}, uint8 z = {9},
     uint8[7,1] b = {1,2,3,4,5,6,7}> {
    [strided] c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)
    [best_2] v, at = TopK(x, k) q = QuantizeLinear(x, s, z) p = MatMulInteger(a, b, z) }""")
COMPOSED_INPUTS = [random(2, 2, 5, 5), random(2, 7, dtype="uint8")]


@pytest.mark.parametrize("name", ["json", "tidied"])
def test_composites_and_the_names_of_nodes_come_back(name):
    module = PASSES[name](relay_onnx.from_onnx(COMPOSED)[0])
    origins = {node.op.name: node.origin for node in lift(module, {}, None, None).nodes}
    assert origins.keys() >= {"quantize", "integer_matmul"}
    assert (origins["conv"], origins["top_k"]) == ("strided", "best_2")
    check_built(module, COMPOSED, COMPOSED_INPUTS)


def test_composites_build_with_plain_tvm_compile():
    test_it_builds_with_plain_tvm_compile(COMPOSED, COMPOSED_INPUTS)


def test_a_composite_that_a_pass_has_changed_is_built_as_it_now_is():
    @relax.expr_functor.mutator
    class RoundDown(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return relax.op.floor(call.args[0]) if call.op.name == "relax.round" else call

    module, _ = relay_onnx.from_onnx(
        parse("g(float[2] x) => (uint8[2] y) <float s = {1}> { y = QuantizeLinear(x, s) }")
    )
    module["quantize"] = RoundDown().visit_expr(module["quantize"])
    assert relay_onnx.build(module).run({"x": [1.9, 7.6]})[0].tolist() == [1, 7]


def test_unscheduled_operators_are_named():
    with pytest.warns(UserWarning, match="unscheduled.*conv2d, matmul"):
        relay_onnx.build(PASSES["legalised"](relay_onnx.from_onnx(NETWORK)[0]))


def test_a_call_into_tvm_makes_tvm_build_the_module():
    @relax.expr_functor.mutator
    class ReluToSort(relax.PyExprMutator):
        def visit_call_(self, call):
            return relax.op.sort(call.args[0])

    module, _ = relay_onnx.from_onnx(parse("g(float[3] x) => (float[3] y) { y = Relu(x) }"))
    module["main"] = ReluToSort().visit_expr(module["main"])
    with pytest.warns(UserWarning, match="sort.*so TVM builds the whole module"):
        assert relay_onnx.build(module).run({"x": [3, -1, 2]})[0].tolist() == [-1, 2, 3]

"""Our kernels for a Relay module: what is built is what the module says, after any pass."""

import onnx
import pytest

pytest.importorskip("tvm.relay")

import tvm
from tvm import autotvm, relay
from tvm.relay.dataflow_pattern import DFPatternCallback, is_op, rewrite

import relay_onnx
from relay_onnx.building import compile_module
from relay_onnx.dialects.relay import lift
from relay_onnx.runtime.library import Library
from tests.relay.test_module import network, with_weights
from tests.support.checking import assert_same, oracle, parse, random

PASSES = {
    "json": lambda mod: tvm.ir.load_json(tvm.ir.save_json(mod)),
    "folding": relay.transform.FoldConstant(),
    "inference": relay.transform.SimplifyInference(),
    "canonical": relay.transform.CanonicalizeOps(),
    "layout": relay.transform.ConvertLayout({"nn.conv2d": ["NHWC", "default"]}),
    "fusion": lambda mod: relay.transform.FuseOps(2)(relay.transform.InferType()(PASSES["inference"](mod))),
    "normal-form": relay.transform.ToANormalForm(),
}

OPEN_CONVOLUTION = with_weights(
    "g (float[n, 4, h, v] x) => (float[n, 6, a, b] y) { [wide] c = Conv<pads = [1, 1, 1, 1]>(x, w) y = Relu(c) }",
    w=(6, 4, 3, 3),
)


def kernels_of(mod):
    return {name.name_hint.rpartition("_")[0] for name in compile_module(mod, "llvm", {}).functions.by_name}


def replacing(mod, operator, replacement):
    class Replace(DFPatternCallback):
        def __init__(self):
            super().__init__(rewrite_once=True)
            self.pattern = is_op(operator)(None)

        def callback(self, _pre, post, _nodes):
            return replacement(*post.args)

    for name, function in mod.functions.items():
        mod.update_func(name, rewrite(Replace(), function))
    return mod


def format_of(model, tmp_path):
    model.export(tmp_path / "model.so")
    return Library(tmp_path / "model.so").format


@pytest.mark.parametrize("name", PASSES)
def test_a_module_is_lifted_after_a_pass(name):
    model, x = network(), random(1, 2, 4, 4)
    mod = PASSES[name](relay_onnx.from_onnx(model)[0])
    assert_same(relay_onnx.build(mod, kernels="own").run({"in/0": x}), oracle(model, [x]), 1e-4, 1e-5)


@pytest.mark.filterwarnings("ignore:a pass has removed")
@pytest.mark.parametrize("name", ["json", "folding", "inference"])
def test_a_convolution_of_open_size_comes_back_whole(name):
    mod = PASSES[name](relay_onnx.from_onnx(OPEN_CONVOLUTION)[0])
    assert {"direct_conv", "planar_conv"} & kernels_of(mod)
    x = random(2, 4, 5, 7)
    assert_same(relay_onnx.build(mod, kernels="own").run({"x": x}), oracle(OPEN_CONVOLUTION, [x]), 1e-4, 1e-5)


def test_a_change_within_a_composite_is_what_gets_built():
    mod = relay_onnx.from_onnx(OPEN_CONVOLUTION)[0]
    mod = replacing(mod, "nn.batch_matmul", lambda a, b: relay.negative(relay.nn.batch_matmul(a, b)))
    x = random(2, 4, 5, 7)
    assert_same(relay_onnx.build(mod, kernels="own").run({"x": x}), oracle(OPEN_CONVOLUTION, [-x]), 1e-4, 1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), ("n", "n"), (1, "n")])
def test_attention_is_one_kernel(queries, keys):
    model = parse(f"""g (float[2, 3, {queries}, 8] q, float[2, 3, {keys}, 8] k, float[2, 3, {keys}, 8] v)
        => (float[2, 3, {queries}, 8] y) {{
        t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v) }}""")
    assert {"attention", "cached_attention"} & kernels_of(relay_onnx.from_onnx(model)[0])


def test_an_operator_that_cannot_be_lifted_is_named_and_left_to_tvm(tmp_path):
    mod = relay_onnx.from_onnx(parse("g (float[3] x) => (float[3] y) { y = Abs(x) }"))[0]
    mod = replacing(mod, "abs", lambda x: relay.sort(x))
    with pytest.warns(UserWarning, match="a pass has added sort"):
        model = relay_onnx.build(mod)
    assert (model.run({"x": [3, 1, 2]})[0].tolist(), format_of(model, tmp_path)) == ([1, 2, 3], 1)
    with pytest.raises(relay_onnx.UnsupportedError, match="a pass has added sort"):
        relay_onnx.build(mod, kernels="own")


def test_auto_takes_our_kernels_unless_autotvm_is_in_use(tmp_path):
    model = parse("g (float[3] x) => (float[3] y) { y = Abs(x) }")
    assert format_of(relay_onnx.compile(model), tmp_path) == 2
    with autotvm.apply_history_best([]):
        assert format_of(relay_onnx.compile(model), tmp_path) == 1
        assert format_of(relay_onnx.compile(model, kernels="own"), tmp_path) == 2


@pytest.mark.parametrize(("executor", "batch", "functions"), [("graph", 1, 1), ("vm", "n", 2)])
def test_stock_builds_take_a_composite_that_has_no_operator(executor, batch, functions, monkeypatch):
    monkeypatch.setenv("TOPHUB_LOCATION", "NONE")
    model = with_weights(
        f"g (float[{batch}, 2, 3, 3] x) => (float[{batch}, 2, 5, 5] y) {{ y = ConvTranspose<group = 2>(x, w) }}",
        w=(2, 1, 3, 3),
    )
    mod = relay_onnx.from_onnx(model)[0]
    assert len(mod.functions) == functions
    x = random(1, 2, 3, 3)
    y = relay.create_executor(executor, mod, tvm.cpu(), "llvm").evaluate()(x)
    assert_same([y.numpy()], oracle(model, [x]), 1e-4, 1e-5)


def test_dynamic_quantisation_comes_back_as_an_integer_product():
    model = parse("""g (float[30, 40] x) => (int32[30, 20] y) {
        q, scale, zero = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, zero) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(40, 20, dtype="int8"), "w"))
    names = [node.op.name for node in lift(relay_onnx.from_onnx(model)[0], {}, None, None).nodes]
    assert (names.count("integer_matmul"), names.count("round"), "abs" in names) == (1, 2, False)
    assert "xor" not in names  # the least and the greatest are found among floats again


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_fixed_sizes_sorts_nothing(largest):
    model = parse(f"""g (float[4, 27] x) => (float[4, 5] y, int64[4, 5] at) <int64[1] k = {{5}}> {{
        y, at = TopK<largest = {largest}>(x, k) }}""")
    kernels = kernels_of(relay_onnx.from_onnx(model)[0])
    assert "tournament" in kernels and "argsort" not in kernels
    x = random(4, 27).round()
    assert_same(relay_onnx.compile(model).run({"x": x}), oracle(model, [x]), 0, 0)

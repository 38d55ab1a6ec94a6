"""The module as a drop-in for that of relay.frontend.from_onnx."""

import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

pytest.importorskip("tvm.relay")

import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule
from tvm.relay.op.contrib import dnnl

import relay_onnx
from tests.cuda.relay_device import receiving_kernels
from tests.support.checking import assert_same, oracle, parse, random

with_either = pytest.mark.parametrize("kernels", ["own", "tvm"])


def with_weights(text, **shapes):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(random(*shape), name) for name, shape in shapes.items())
    return model


def network():
    text = """g (float[1, 2, 4, 4] "in/0") => (float[1, 3] y) {
        [first] c = Conv<pads = [1, 1, 1, 1]>("in/0", w, b)
        r = Relu(c)
        m = MaxPool<kernel_shape = [2, 2]>(r)
        scales = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>()
        u = Resize<mode = "linear">(m, "", scales)
        p = GlobalAveragePool(u)
        f = Flatten(p)
        n = LayerNormalization(f, b, b)
        d = Gemm(n, v, e)
        y = Softmax(d)
    }"""
    return with_weights(text, w=(4, 2, 3, 3), b=(4,), v=(4, 3), e=(3,))


LOOKUP = parse("""g (float[4] p0, int64[2] i, float[1] unused) => (float[2] y, float[4] z) {
    ones = Constant<value_floats = [1.0, 1.0, 1.0, 2.0]>()
    [lookup] y = Gather(p0, i)
    z = Add(p0, ones)
}""")


def lookup_feeds(*indices):
    return {"p0": np.arange(4, dtype="float32"), "i": np.array(indices), "unused": random(1)}


def calls(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda item: found.append(item) if isinstance(item, relay.Call) else None)
    return found


def operators(mod):
    return [call.op.name for call in calls(mod["main"])]


def test_layers_are_standard_operators_with_their_nodes_as_spans():
    mod, params = relay_onnx.from_onnx(network())
    assert params == {}
    assert [parameter.name_hint for parameter in mod["main"].params] == ["in/0"]
    assert isinstance(mod["main"].ret_type, relay.TensorType)
    assert [(call.op.name, call.span.source_name.name) for call in calls(mod["main"])] == [
        ("nn.conv2d", "first"),
        ("nn.bias_add", "first"),
        ("nn.relu", "r"),
        ("nn.max_pool2d", "m"),
        ("image.resize2d", "u"),
        ("nn.global_avg_pool2d", "p"),
        ("reshape", "f"),
        ("nn.layer_norm", "n"),
        ("nn.dense", "d"),
        ("nn.bias_add", "d"),
        ("nn.softmax", "y"),
    ]


def test_unfrozen_params_build_both_ways(monkeypatch):
    monkeypatch.setenv("TOPHUB_LOCATION", "NONE")
    model, x = network(), random(1, 2, 4, 4)
    mod, params = relay_onnx.from_onnx(model, freeze_params=False)
    assert [parameter.name_hint for parameter in mod["main"].params] == ["in/0", *params]
    assert set(params) == {"w", "b", "v", "e"}
    assert operators(mod).count("nn.bias_add") == 2

    for kernels in ("own", "tvm"):
        assert_same(
            relay_onnx.build(mod, params=params, kernels=kernels).run({"in/0": x}), oracle(model, [x]), 1e-4, 1e-5
        )
    with tvm.transform.PassContext(opt_level=3, config={"tir.disable_cse_tir": True}):
        executor = GraphModule(relay.build(mod, "llvm", params=params)["default"](tvm.cpu()))
    executor.run(**{"in/0": x})
    assert_same([executor.get_output(0).numpy()], oracle(model, [x]), 1e-4, 1e-5)

    with pytest.raises(relay_onnx.InputError, match="the param 'b' is missing"):
        relay_onnx.build(mod)
    with pytest.raises(relay_onnx.InputError, match=r"'e' must be float32\[3\]"):
        relay_onnx.build(mod, params=params | {"e": random(4)})


ELSEWHERE = """
import os, sys
sys.modules["relay_onnx"] = None
os.environ["TOPHUB_LOCATION"] = "NONE"
import numpy as np, tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule
executor = GraphModule(relay.build(tvm.ir.load_json(sys.stdin.read()), "llvm")["default"](tvm.cpu()))
executor.run(i=np.array([3, -2]), x=np.arange(4, dtype="float32"))
print([executor.get_output(k).numpy().tolist() for k in range(executor.get_num_outputs())])
"""


def test_the_module_builds_in_a_process_without_this_package():
    model = parse("g (float[4] x, int64[2] i) => (float[2] y, float[4] z) { y = Gather(x, i) z = Neg(x) }")
    saved = tvm.ir.save_json(relay_onnx.from_onnx(model)[0])
    run = subprocess.run([sys.executable, "-c", ELSEWHERE], input=saved, capture_output=True, text=True)
    assert run.stdout.strip() == "[[3.0, 2.0], [-0.0, -1.0, -2.0, -3.0]]", run.stderr


@with_either
def test_checks_survive_json_and_name_their_node(kernels):
    mod = tvm.ir.load_json(tvm.ir.save_json(relay_onnx.from_onnx(LOOKUP)[0]))
    model = relay_onnx.build(mod, kernels=kernels)
    with pytest.raises(relay_onnx.InputError, match="node 'lookup': an index is out of range"):
        model.run(lookup_feeds(0, 4))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: model.run(lookup_feeds(k % 4, -1)), range(40)))
    assert [(y.tolist(), z.tolist()) for y, z in results] == [([k % 4, 3], [1, 2, 3, 5]) for k in range(40)]


@with_either
def test_losing_the_checks_to_a_pass_is_not_silent(kernels):
    mod = relay.transform.FoldConstant()(relay_onnx.from_onnx(LOOKUP)[0])
    with pytest.warns(UserWarning, match="removed the module's run-time checks"):
        model = relay_onnx.build(mod, kernels=kernels)
    assert model.run(lookup_feeds(1, 2))[0].tolist() == [1, 2]


@with_either
def test_shapes_that_do_not_broadcast_are_an_error_even_without_the_checks(kernels):
    mod, _ = relay_onnx.from_onnx(parse("g (float[n] a, float[m] b) => (float[n] y) { y = Neg(a) }"))
    a, b = mod["main"].params
    mod["main"] = relay.Function([a, b], a + b)
    model = relay_onnx.build(mod, kernels=kernels)
    with pytest.raises(relay_onnx.InputError, match=r"cannot (be )?broadcast"):
        model.run({"a": [1, 2, 3], "b": [1, 2]})
    assert model.run({"a": [1, 2, 3], "b": [1]})[0].tolist() == [2, 3, 4]


LOAD_THEN_COMPILE = """
import sys, numpy as np, relay_onnx
model, library = sys.argv[1:]
for shape in ({"n": 3}, None):
    relay_onnx.compile(model, shape=shape, kernels="tvm").export(library)
    loaded = relay_onnx.load(library)
    print(loaded.run({"x": np.arange(3), "i": np.array([-1])})[0])
"""


def test_both_executors_export_and_a_loaded_library_does_not_upset_the_compiler(tmp_path):
    """In a process of its own, since TVM reads the loaded libraries at its first backtrace."""
    onnx.save(parse("g (int64[n] x, int64[1] i) => (int64[1] y) { y = Gather(x, i) }"), tmp_path / "model.onnx")
    command = [sys.executable, "-c", LOAD_THEN_COMPILE, tmp_path / "model.onnx", tmp_path / "model.so"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()) == (0, ["[2]", "[2]"]), run.stderr


def test_dnnl_finds_the_convolutions_of_a_residual_block():
    text = """g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {
        c1 = Conv(x, w1)
        n1 = BatchNormalization(c1, b, b, b, variance)
        r1 = Relu(n1)
        c2 = Conv<pads = [1, 1, 1, 1]>(r1, w3, b)
        r2 = Relu(c2)
        c3 = Conv(r2, w1, b)
        s = Add(c3, x)
        y = Relu(s)
    }"""
    model = with_weights(text, w1=(8, 8, 1, 1), w3=(8, 8, 3, 3), b=(8,))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(8, "float32"), "variance"))
    # As in TVM's own partitioning for DNNL, whose patterns spell a bias as `add`.
    passes = [relay.transform.CanonicalizeOps(), relay.transform.MergeComposite(dnnl.pattern_table())]
    with tvm.transform.PassContext(opt_level=3):
        mod = tvm.transform.Sequential(passes)(relay_onnx.from_onnx(model)[0])
    found = [call.op.attrs["Composite"] for call in calls(mod["main"]) if isinstance(call.op, relay.Function)]
    assert found == ["dnnl.conv2d_bias_relu", "dnnl.conv2d_bias_relu", "dnnl.conv2d_bias_sum_relu"]


@with_either
def test_quantised_layers_are_qnn(kernels):
    model = parse("""g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y, int32[1, 1, 2, 2] c, int32[1, 1, 2, 1] m)
        <float scale = {0.1}, uint8 zero = {3}, int8[1, 1, 1, 1] w = {-128}, int8[2, 1] v = {127, 127}> {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
        c = ConvInteger(q, w, zero)
        m = MatMulInteger(q, v, zero)
    }""")
    mod, _ = relay_onnx.from_onnx(model)
    assert {"qnn.quantize", "qnn.dequantize", "qnn.conv2d", "qnn.dense"} <= set(operators(mod))
    x = np.array([0.25, -0.05, 30, 25], "float32").reshape(1, 1, 2, 2)
    q = np.array([2, 0, 252, 250]).reshape(x.shape)  # halves go to even, and no product saturates
    expected = [q.astype("float32") / 10, (q * -128).astype("int32"), (q.sum(-1, keepdims=True) * 127).astype("int32")]
    assert_same(relay_onnx.build(mod, kernels=kernels).run({"x": x}), expected, 1e-6, 0)


@pytest.mark.parametrize("use_nt", [True, False])
def test_use_nt_batch_matmul(use_nt):
    model = parse("g (float[2, 3, 4] a, float[2, 4, 5] b) => (float[2, 3, 5] y) { y = MatMul(a, b) }")
    mod, _ = relay_onnx.from_onnx(model, convert_config={"use_nt_batch_matmul": use_nt})
    assert (mod["main"].body.op.name, bool(mod["main"].body.attrs.transpose_b)) == ("nn.batch_matmul", use_nt)
    a, b = random(2, 3, 4), random(2, 4, 5)
    assert_same(relay_onnx.build(mod).run({"a": a, "b": b}), [a @ b], 1e-5, 1e-6)


def test_bad_arguments_are_named():
    with pytest.raises(relay_onnx.InputError, match=r"no option 'use_nt'.*use_nt_batch_matmul"):
        relay_onnx.from_onnx(LOOKUP, convert_config={"use_nt": True})
    with pytest.raises(relay_onnx.InputError, match="a module that from_onnx has made"):
        relay_onnx.build(tvm.IRModule.from_expr(relay.const(1)))


def test_cuda_is_passed_through_or_refused_by_name():
    if tvm.get_global_func("target.build.cuda", allow_missing=True):
        assert relay_onnx.compile(LOOKUP, "cuda -arch=sm_80", kernels="tvm").inputs[0].name == "p0"
    else:
        with pytest.raises(relay_onnx.ToolchainError, match="without a code generator for cuda"):
            relay_onnx.compile(LOOKUP, "cuda -arch=sm_80", kernels="tvm")


@with_either
def test_building_is_quiet_and_offline(kernels, monkeypatch, capfd, caplog):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.delenv("TOPHUB_LOCATION", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(tvm.autotvm.tophub, "check_backend", refuse)
    model = with_weights(
        "g (float[n, 3] x, float[m, 2] b) => (float[n, 2] y) { p = MatMul(x, w) y = Mul(p, b) }", w=(3, 2)
    )
    with caplog.at_level(logging.WARNING):
        relay_onnx.compile(model, kernels=kernels)
        relay_onnx.compile(model, shape={"n": 1, "m": 1}, kernels=kernels)
    assert (attempts, caplog.messages, *capfd.readouterr()) == ([], [], "", "")


@pytest.mark.parametrize(("groups", "pads"), [(1, [1, 0, 2, 1]), (8, [1, 1, 1, 1]), (2, [0, 2, 1, 0])])
def test_a_convolution_takes_an_open_batch(groups, pads):
    model = with_weights(
        f"g (float[n, 8, 7, 6] x) => (y) {{ y = Conv<group = {groups}, pads = {pads}, strides = [2, 1]>(x, w) }}",
        w=(8, 8 // groups, 3, 2),
    )
    x = random(3, 8, 7, 6)
    assert_same(relay_onnx.compile(model, kernels="tvm").run({"x": x}), oracle(model, [x]), 1e-4, 1e-5)


def test_a_product_of_open_dims_takes_what_broadcasts_with_it():
    model = parse("""g (float[n, s, 4] a, float[n, 4, t] b, float[n, 1, t] c, float[s, t] d) => (y) {
        p = MatMul(a, b) q = Add(p, c) y = Add(q, d) }""")
    inputs = [random(2, 3, 4), random(2, 4, 5), random(2, 1, 5), random(3, 5)]
    outputs = relay_onnx.compile(model, kernels="tvm").run(dict(zip("abcd", inputs, strict=True)))
    assert_same(outputs, oracle(model, inputs), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("declared", "shape", "nodes"),
    [
        ("1, 1, 103382", (1, 1, 103382), "y = Conv<pads = [2, 0], strides = [1]>(x, taps)"),
        ("n, 1, 5, 6", (2, 1, 5, 6), "y = MaxPool<kernel_shape = [2, 2], dilations = [2, 1]>(x)"),
        ("n, 1, 1, 6", (2, 1, 1, 6), "c = Conv(x, window) axes = Constant<value_ints = [1, 2]>() y = Squeeze(c, axes)"),
        ("n, n", (1, 1), "scalar = Squeeze(x) e = Exp(scalar) shape = Shape(x) y = Reshape(e, shape)"),
        ("1, 62100", (1, 62100), "a = Abs(x) y = LayerNormalization(a, scale)"),
    ],
    ids=["long conv1d", "dilated pool", "squeezed channel", "scalar to open dims", "long norm"],
)
def test_tvm_builds_what_its_operators_would_fail_on(declared, shape, nodes):
    weights = {"taps": (1, 1, 3), "window": (1, 1, 1, 3), "scale": (62100,)}
    model = with_weights(f"g (float[{declared}] x) => (y) {{ {nodes} }}", **weights)
    x = random(*shape)
    assert_same(relay_onnx.compile(model, kernels="tvm").run({"x": x}), oracle(model, [x]), 2e-5, 2e-5)


def test_cuda_schedules_download_nothing(monkeypatch):
    attempts = []
    monkeypatch.delenv("TOPHUB_LOCATION", raising=False)
    monkeypatch.setattr(tvm.autotvm.tophub, "REFERENCE_LOG_CACHE", {})
    monkeypatch.setattr(tvm.autotvm.tophub, "download_package", lambda *arguments: attempts.append(arguments))
    model = with_weights("g (float[1, 2, 5, 5] x) => (float[1, 3, 5, 5] y) { y = Conv(x, w) }", w=(3, 2, 1, 1))
    with receiving_kernels() as kernels:
        relay_onnx.compile(model, "cuda", kernels="tvm")
    assert kernels and not attempts


@with_either
def test_a_long_chain_does_not_depend_on_the_callers_stack(kernels):
    nodes = " ".join(f"v{k + 1} = Softmax(v{k})" for k in range(600))
    model = parse(f"g (float[2] v0) => (float[2] v600) {{ {nodes} }}")
    usual = threading.stack_size(1 << 18)
    try:
        with ThreadPoolExecutor(1) as pool:
            compiled = pool.submit(relay_onnx.compile, model, kernels=kernels).result()
    finally:
        threading.stack_size(usual)
    assert compiled.run({"v0": random(2)})[0].tolist() == pytest.approx([0.5, 0.5])

"""Each CPU kernel on awkward sizes, with the tiles of each kind of CPU.

A machine without intrinsics is plain LLVM vectors, which run anywhere. So every CPU checks every register layout.
"""

import platform
from unittest import mock

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu import expansion, winograd
from relay_onnx.backends.cpu.isa import InstructionSet
from relay_onnx.building import compile_module
from relay_onnx.core import dims, ops
from relay_onnx.runtime import Model, cpu
from tests.support.checking import assert_same, oracle, parse, random

LAYOUTS = {"avx512-tiles": InstructionSet(16, 32), "neon-tiles": InstructionSet(4, 32)}
X86_TARGETS = {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "baseline": "x86-64"}
NEEDS = {"avx512": "avx512vl", "avx2": "avx2", "baseline": "sse2"}


def any_other(rng, knob, default, others):
    """What tuning might choose, but for the direct kernel in place of Winograd's."""
    others = [other for other in others if other != default and (knob, other) != ("winograd", 0)] or [default]
    return others[rng.integers(len(others))]


@pytest.fixture(params=[*X86_TARGETS, *LAYOUTS, "tuned"])
def check(request, monkeypatch):
    """Compiles a model with seeded weights, compares it with onnxruntime, and says which kernels it must have used."""
    name, target = request.param, "llvm"
    if name == "tuned":
        monkeypatch.setattr(Knobs, "choose", lambda _, knob, default, others: any_other(run.rng, knob, default, others))
    if name in X86_TARGETS:
        if platform.machine() != "x86_64" or NEEDS[name] not in (cpu.host_features() or ()):
            pytest.skip(f"this CPU is not {name}")
        target = f"llvm -mcpu={X86_TARGETS[name]}"

    def run(text, weights, datasets, kernels, tolerance=2e-5):
        model = parse(text)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in weights.items())
        with mock.patch.object(
            InstructionSet, "of", (lambda _: LAYOUTS[name]) if name in LAYOUTS else InstructionSet.of
        ):
            compilation = compile_module(relay_onnx.from_onnx(model)[0], target, {})
        written = {function.name_hint.rpartition("_")[0] for function in compilation.functions.by_name}
        assert kernels <= {kernel.removeprefix("to_").removeprefix("crossed_") for kernel in written}  # or its variants
        compiled = Model(compilation.artifact)
        for inputs in datasets:
            expected = oracle(model, inputs)
            actual = compiled.run({port.name: x for port, x in zip(compiled.inputs, inputs, strict=True)})
            for got, want in zip(actual, expected, strict=True):
                assert_same([got], [want], tolerance, tolerance * float(np.nanmax(np.abs(want), initial=1)))

    run.rng = np.random.default_rng(list(name.encode()))
    return run


def sizes(rng, *ranges):
    return [int(rng.integers(low, high + 1)) for low, high in ranges]


def test_products_of_random_sizes(check):
    for _ in range(3):
        m, k, n = sizes(check.rng, (1, 40), (9, 70), (60, 140))
        text = f"""g(float[{m},{k}] x, float[{m},{n}] r) => (float[{m},{n}] y) {{
            p = Gemm(x, w, b) s = Add(p, r) y = Relu(s) }}"""
        check(text, {"w": random(k, n), "b": random(n)}, [[random(m, k), random(m, n)]], {"gemm"})


def test_a_product_that_is_blocked_for_the_cache(check):
    text = "g(float[131,1100] x) => (float[131,75] y) { y = MatMul(x, w) }"
    check(text, {"w": random(1100, 75)}, [[random(131, 1100)]], {"gemm"})


def test_a_product_with_every_dim_open(check):
    shapes = [
        (1, 1, 1, 1),
        (2, 0, 3, 4),
        (2, 3, 0, 4),
        *(sizes(check.rng, (1, 3), (1, 33), (1, 20), (1, 99)) for _ in range(12)),
    ]
    datasets = [[random(b, m, k), random(k, n, seed=1)] for b, m, k, n in shapes]
    check("g(float[b,m,k] x, float[k,n] w) => (float[b,m,n] y) { y = MatMul(x, w) }", {}, datasets, {"gemm"})


def test_convolutions_of_random_geometry(check):
    for groups, least_channels in ((1, 2), (1, 17), (3, 2)):
        c, o, h, w = sizes(check.rng, (least_channels, least_channels + 5), (2, 37), (9, 14), (9, 14))
        kernel, strides, dilations, pads = (
            sizes(check.rng, *[r] * n) for r, n in (((2, 4), 2), ((1, 2), 2), ((1, 2), 2), ((0, 2), 4))
        )
        text = f"""g(float[2,{c * groups},{h},{w}] x) => (float[?,?,?,?] y) {{
            y = Conv<group={groups}, strides={strides}, dilations={dilations}, pads={pads}>(x, w, b) }}"""
        weights = {"w": random(o * groups, c, *kernel), "b": random(o * groups)}
        check(text, weights, [[random(2, c * groups, h, w)]], {"direct_conv"} if o != c and o >= 16 else set())


@pytest.mark.parametrize("edges", [(7, 8), (13, 18)], ids=["2x2", "4x4"])
def test_winograd(check, edges):
    c, o, h, w = sizes(check.rng, (32, 50), (32, 50), edges, edges)
    text = f"g(float[1,{c},{h},{w}] x) => (float[?,?,?,?] y) {{ p = Conv<pads=[1,2,1,0]>(x, w, b) y = Relu(p) }}"
    check(text, {"w": random(o, c, 3, 3), "b": random(o)}, [[random(1, c, h, w)]], {"winograd"})


@pytest.mark.parametrize(("edge", "dilation", "size"), [(144, 36, 4), (None, 2, 4), (None, 36, 0)])
def test_an_open_image_is_not_cut_into_tiles_that_may_be_far_larger(edge, dilation, size):
    shape = (1, *(edge or dims.Symbol(name).dim for name in "hw"), 32)
    w = ops.constant(random(32, 32, 3, 3))
    assert winograd.tile_size(w, shape, Knobs(), strides=(1, 1), dilations=(dilation, dilation)) == size


def test_a_block_of_convolutions_with_open_dims(check):
    text = """g(float[n,33,h,w] x) => (float[?,?,?,?] y) {
        a = Conv<pads=[1,1,1,1]>(x, full)
        b = Conv<group=35, pads=[1,1,1,1], strides=[2,2]>(a, depthwise)
        y = ConvTranspose<strides=[2,3], pads=[1,0,0,1]>(b, up) }"""
    weights = {"full": random(35, 33, 3, 3), "depthwise": random(35, 1, 3, 3), "up": random(35, 5, 3, 4)}
    datasets = [[random(n, 33, h, w)] for n, h, w in ((1, 1, 1), (2, 5, 23), (1, 16, 10))]
    check(text, weights, datasets, {"winograd", "stencil", "direct_conv"})


def test_depthwise_convolution_and_pooling(check):
    c, h, w = sizes(check.rng, (17, 40), (6, 9), (12, 30))
    text = f"""g(float[1,{c},{h},{w}] x) => (float[?,?,?,?] a, float[?,?,?,?] b, float[?,?,?,?] y) {{
        a = Conv<group={c}, pads=[1,2,0,3], dilations=[1,2]>(x, w)
        b = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)
        y = AveragePool<kernel_shape=[2,9], pads=[1,4,0,2]>(x) }}"""
    check(text, {"w": random(c, 1, 2, 3)}, [[random(1, c, h, w)]], {"stencil"})


@pytest.mark.parametrize(
    ("kernel", "geometry", "activation"),
    [
        ((3, 3), "strides=[2,2], pads=[0,0,1,1]", "s = Sigmoid(e) a = Mul(e, s)"),
        ((2, 5), "dilations=[2,1], pads=[3,1,2,2]", "a = PRelu(e, slopes)"),
    ],
)
def test_a_widening_convolution_fused_with_a_depthwise_one(check, monkeypatch, kernel, geometry, activation):
    monkeypatch.setattr(expansion, "LEAST_BYTES", 0)
    c, h, w = sizes(check.rng, (3, 20), (9, 70), (20, 40))
    text = f"""g(float[n,{c},{h},{w}] x) => (float[?,?,?,?] y) {{
        e = Conv(x, widen, b) {activation} d = Conv<group=80, {geometry}>(a, taps, b) y = Relu(d) }}"""
    weights = {
        "widen": random(80, c, 1, 1),
        "b": random(80),
        "slopes": random(80, 1, 1),
        "taps": random(80, 1, *kernel),
    }
    check(text, weights, [[random(2, c, h, w)]], {"expansion"})


def test_attention_with_a_scale_and_a_row_that_is_masked_entirely(check, attention_kernel):
    m, s, d, e = sizes(check.rng, (61, 90), (17, 70), (5, 20), (5, 40))
    text = f"""g(float[2,3,{m},{d}] q, float[2,1,{d},{s}] k, float[2,1,{s},{e}] v, float[{m},{s}] mask)
        => (float[?,?,?,?] y) <float scale = {{3}}, float zero = {{0}}> {{
        a = MatMul(q, k) b = Div(a, scale) c = Add(mask, b) p = Softmax(c)
        n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v) }}"""
    mask = np.where(random(m, s) > 1, -np.inf, 0).astype(np.float32)
    mask[3] = -np.inf
    check(text, {}, [[random(2, 3, m, d), random(2, 1, d, s), random(2, 1, s, e), mask]], {attention_kernel})


def test_attention_over_several_spans_of_keys_with_open_lengths(check, attention_kernel):
    text = """g(float[2,m,16] q, float[2,16,s] k, float[2,s,21] v, float[m,s] mask) => (float[?,?,?] y) {
        a = MatMul(q, k) b = Add(a, mask) p = Softmax(b) y = MatMul(p, v) }"""
    datasets = []
    for m, s in ((1, 1), (1, 700), (0, 5), (3, 0), (101, 257), (200, 512)):
        mask = np.zeros((m, s), np.float32)
        mask[::2, : s - 1 - s // 4] = -np.inf  # whole spans, before any score that counts
        mask[1::5] = np.linspace(-60, 60, s)  # each span raises the peak
        mask[3:4], mask[5:6, -1:] = -np.inf, np.nan
        datasets.append([random(2, m, 16), random(2, 16, s), random(2, s, 21), mask])
    check(text, {}, datasets, {attention_kernel})


def test_rows_of_any_length(check):
    text = """g(float[m,n] x, float[n] g) => (float[m,n] a, float[m,n] b, float[m,1] c, float[1,n] d)
        <int64[1] rows = {0}, int64[1] columns = {1}> {
        a = Softmax(x) b = LayerNormalization(x, g, g) c = ReduceSum(x, columns) d = ReduceMax(x, rows) }"""
    datasets = [[3 * random(m, n), random(n)] for m, n in ((1, 2), (3, 7), (2, 31), (5, 32), (2, 33), (700, 100))]
    check(text, {}, datasets, {"softmax", "layer_norm", "reduce"})

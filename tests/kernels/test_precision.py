"""`precision="bfloat16"`, on each kind of microkernel. Small integers are bfloat16s, so their products are exact."""

import itertools
import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.backends.cpu import bfloat16, microkernels
from relay_onnx.backends.cpu.isa import InstructionSet
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.building import compile_module
from relay_onnx.core.dtypes import FLOAT32, UINT32
from relay_onnx.runtime import cpu
from relay_onnx.targets import parse_target
from relay_onnx.testing.comparison import relative_error
from tests.kernels import references
from tests.kernels.sweeping import Numbers, Sweep
from tests.kernels.test_product_sizes import spelled, window
from tests.support.checking import assert_same, random
from tests.support.graphs import graph


def spelled_out(code, left, right, total):
    for part in (lambda word: word.view(UINT32) << 16, lambda word: word.view(UINT32) & 0xFFFF0000):
        total = code.function("fma", part(left).view(FLOAT32), part(right).view(FLOAT32), total)
    return total


@pytest.fixture(params=["amx_bf16", "avx512_bf16", "spelled-out"])
def unit(request, monkeypatch):
    """The prefix of its kernels' names. The last runs anywhere."""
    isa = InstructionSet.of(parse_target("llvm"))
    if request.param == "spelled-out":
        isa = InstructionSet(4, 32, features=frozenset({"bf16"}))
        monkeypatch.setitem(microkernels.MICROKERNELS, Factors.BFLOAT16, {"bf16": spelled_out})
    elif request.param not in (cpu.host_features() or ()):
        pytest.skip(f"this CPU lacks {request.param}")
    elif request.param == "avx512_bf16":
        isa = replace(isa, features=isa.features | {"avx512bf16"}, has_amx=False)
    monkeypatch.setattr(InstructionSet, "of", lambda _: isa)
    monkeypatch.setattr(bfloat16, "_LEAST_PRODUCT", 0)
    return "amx_" if isa.has_amx else ""


@pytest.fixture
def sweep(request):
    return Sweep("llvm", Numbers(list(request.node.name.encode())), "bfloat16")


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.parametrize("depth", [9, 64, 75])
def test_a_product_with_packed_weights_and_an_epilogue(unit, sweep, depth):
    model = graph(f"float[m, {depth}] x, float[m, 53] r", "_p = Gemm(x, w, b) _s = Add(_p, r) y = Relu(_s)")
    weights = {"w": sweep.numbers.whole(depth, 53), "b": sweep.numbers.whole(53)}
    ranges = {"m": (0, 140)}
    sweep.check({f"{unit}gemm"}, model, lambda x, r, w, b: np.maximum(x @ w + b + r, 0), ranges, weights=weights)


def test_a_batch_of_products_that_reads_through_a_transpose(unit, sweep):
    model = graph("float[b, 37, m] x, float[b, 37, n] w", "_t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(_t, w)")
    ranges = {"b": (1, 3), "m": (0, 50), "n": (0, 70)}
    sweep.check({f"{unit}gemm"}, model, lambda x, w: x.swapaxes(1, 2) @ w, ranges)


@pytest.mark.parametrize(("rank", "channels"), [(1, 40), (2, 3), (2, 18), (2, 35), (3, 5)])
def test_convolutions(unit, sweep, rank, channels):
    geometry, dims, ranges = window(sweep.numbers, rank)
    model = graph(f"float[n, {channels}, {dims}] x", f"y = Conv<{spelled(geometry)}>(x, w)")
    weights = {"w": sweep.numbers.whole(21, channels, *geometry["kernel_shape"])}
    kernels = {"amx_conv" if unit else "direct_conv"}
    sweep.check(kernels, model, lambda x, w: references.conv(x, w, **geometry), ranges, weights=weights)


@pytest.mark.parametrize(("channels", "width", "stride"), [(3, 7, 2), (1, 3, 2), (3, 4, 4)])
def test_an_odd_number_of_channels_with_an_even_stride(unit, sweep, channels, width, stride):
    geometry = {"strides": [2, stride], "pads": [1, 3, 2, 1]}
    model = graph(f"float[n, {channels}, h, v] x", f"y = Conv<{spelled(geometry)}>(x, w)")
    weights = {"w": sweep.numbers.whole(21, channels, 3, width)}
    ranges = {"n": (1, 2), "h": (1, 9), "v": (3, 40)}
    kernels = {"amx_conv" if unit else "direct_conv"}
    sweep.check(kernels, model, lambda x, w: references.conv(x, w, **geometry), ranges, weights=weights)


@pytest.mark.parametrize("size", ["9, 11", "23, 29"])
def test_a_small_image_is_rounded_within_winograds_tiles(unit, sweep, size):
    model = graph(f"float[n, 35, {size}] x", "y = Conv<pads=[1, 1, 1, 1]>(x, w)")
    weights = {"w": sweep.numbers.whole(37, 35, 3, 3)}  # their transforms still fit bfloat16
    kernels = {"amx_conv" if unit else "to_winograd"}
    sweep.check(kernels, model, lambda x, w: references.conv(x, w, pads=[1] * 4), {"n": (1, 2)}, weights=weights)


@pytest.mark.parametrize(("channels", "edge", "is_rounded"), [(64, 56, True), (32, 56, False), (64, 80, False)])
def test_a_larger_image_is_rounded_only_while_that_gains(channels, edge, is_rounded):
    model = graph(f"float[1, {channels}, {edge}, {edge}] x", "y = Conv<pads=[1, 1, 1, 1]>(x, w)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(channels, channels, 3, 3), "w"))
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4"
    compilation = compile_module(relay_onnx.from_onnx(model)[0], target, {}, precision="bfloat16")
    assert ("vdpbf16ps" in compilation.listing("asm")) == is_rounded


def test_a_pointwise_convolution_with_a_stride(unit, sweep):
    model = graph("float[n, 12, h, v] x", "y = Conv<strides=[2, 3]>(x, w)")
    ranges = {"n": (1, 2), "h": (1, 9), "v": (1, 30)}
    weights = {"w": sweep.numbers.whole(40, 12, 1, 1)}
    sweep.check({f"{unit}gemm"}, model, lambda x, w: references.conv(x, w, strides=[2, 3]), ranges, weights=weights)


@pytest.mark.parametrize(("depth", "width"), [(64, 64), (7, 37)])
def test_attention(unit, sweep, depth, width):
    model = graph(
        f"float[2, m, {depth}] q, float[2, {depth}, n] k, float[2, n, {width}] v, float[n] mask",
        "_p = MatMul(q, k) _s = Add(_p, mask) _w = Softmax(_s) y = MatMul(_w, v)",
    )

    def reference(q, k, v, mask):
        return references.softmax(rounded(q) @ rounded(k) + mask) @ rounded(v)

    sweep.check({"attention"}, model, reference, {"m": (1, 70), "n": (1, 600)}, tolerance=3e-3)


def attend(mask):
    """The result for a mask of [queries, keys], and the truth. The scores are whole, so adding it rounds as here."""
    numbers = Numbers([0])
    queries, keys = mask.shape
    feeds = {"q": numbers.whole(queries, 8) // 3, "k": numbers.whole(8, keys) // 3, "v": numbers.whole(keys, 16)}
    model = graph(
        f"float[{queries}, 8] q, float[8, n] k, float[n, 16] v, float[{queries}, n] mask",
        "_p = MatMul(q, k) _s = Add(_p, mask) _w = Softmax(_s) y = MatMul(_w, v)",
    )
    (y,) = relay_onnx.compile(model, precision="bfloat16").run(feeds | {"mask": mask})
    with np.errstate(invalid="ignore"):
        return y, references.softmax((feeds["q"] @ feeds["k"] + mask).astype(np.float64)) @ feeds["v"]


def test_attention_whose_scores_rise_and_fall_by_any_amount(unit):
    lowest = np.finfo(np.float32).min
    levels = [-np.inf, lowest, -1e9, -1030, -1020, -90, -30, -18, 0, 15, 30, 90, 1020, 1030, 1e9]
    thirds = np.float32(list(itertools.product(levels, repeat=3)))
    y, truth = attend(thirds.repeat(512, 1)[:, :-9])
    assert np.isnan(truth[0]).all()
    assert np.isfinite(truth[1:]).all()
    np.testing.assert_allclose(y, truth, rtol=0, atol=4 * 2**-8)  # the largest value by the rounding of its weight


def test_values_keep_the_range_that_is_promised(unit):
    model = graph(
        "float[40, 8] q, float[8, 32] k, float[32, 4] v, float[40, 1] level",
        "_p = MatMul(q, k) _s = Add(_p, level) _w = Softmax(_s) y = MatMul(_w, v)",
    )
    ends = np.float32([2.0**97, -(2.0**97), 2.0**-88, -(2.0**-88)])
    level = np.linspace(-30, 30, 40, dtype=np.float32)[:, None]
    feeds = {"q": np.zeros((40, 8), np.float32), "k": random(8, 32), "v": np.tile(ends, (32, 1)), "level": level}
    (y,) = relay_onnx.compile(model, precision="bfloat16").run(feeds)
    np.testing.assert_allclose(y, np.tile(ends, (40, 1)), rtol=1e-5)


def test_a_score_that_is_not_finite_spoils_only_its_own_query(unit):
    mask = np.zeros((9, 1100), np.float32)
    clean, _ = attend(mask)
    mask[range(6), [0, 600, 1099] * 2] = [np.nan] * 3 + [np.inf] * 3
    y, _ = attend(mask)
    assert np.isnan(y[:6]).all()
    np.testing.assert_array_equal(y[6:], clean[6:])


@pytest.mark.parametrize("depth", [64, 11])
def test_a_gelu_before_a_product_is_little_worse_than_its_rounding(unit, depth):
    x = np.linspace(-16, 16, 300 * depth, dtype=np.float32).reshape(300, depth)
    x[0, :5] = [-1e38, 1e38, 0, 1e-20, -1e-20]
    x[1, 0] = np.nan
    x[2, 0] = np.inf
    x[3, 0] = -np.inf
    model = graph(f"float[300, {depth}] x", "_g = Gelu(x) y = MatMul(_g, w)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(depth, dtype=np.float32), "w"))
    (y,) = relay_onnx.compile(model, precision="bfloat16").run({"x": x})
    with np.errstate(invalid="ignore"):
        truth = (x * np.vectorize(math.erfc)(x / -math.sqrt(2)) / 2) @ np.eye(depth)
    np.testing.assert_allclose(y, truth, rtol=2**-8 * 9 / 8, atol=2e-6)


def test_a_gelu_that_is_also_an_output_stays_exact(unit):
    model = graph("float[40, 33] x, float[33, 20] w", "g = Gelu(x) y = MatMul(g, w)")
    feeds = {"x": random(40, 33), "w": random(33, 20)}
    results = (relay_onnx.compile(model, precision=p).run(feeds)[0] for p in ("float32", "bfloat16"))
    np.testing.assert_array_equal(*results)


def test_factors_round_to_even_and_nothing_else_is_rounded(unit):
    x = random(40, 33)
    x[0, :4] = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 1e38]
    x[1, 20] = np.uint32(0x7F800001).view(np.float32)  # a NaN whose upper half is an infinity
    x[2, 32] = np.inf
    w = random(33, 20, seed=1) / 8
    bias = random(20, seed=2)
    model = graph("float[40, 33] x", "y = Gemm(x, w, b)")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*pair) for pair in [(w, "w"), (bias, "b")])
    (y,) = relay_onnx.compile(model, precision="bfloat16").run({"x": x})
    with np.errstate(invalid="ignore"):
        assert_same([y], [(rounded(x) @ rounded(w) + bias).astype(np.float32)], 1e-5, 1e-5)
        assert relative_error(y[3:], (x @ w + bias)[3:]) > 1e-3


@pytest.mark.parametrize(
    ("mcpu", "precision"), [("x86-64-v3", "bfloat16"), ("cooperlake", "bfloat16"), ("sapphirerapids", "float16")]
)
def test_nothing_changes_where_nothing_is_gained(mcpu, precision):
    module, _ = relay_onnx.from_onnx(graph("float[64, 64] x, float[64, 64] w", "y = MatMul(x, w)"))
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={mcpu}"
    listings = {compile_module(module, target, {}, precision=p).listing("asm") for p in ("float32", precision)}
    assert len(listings) == 1


@pytest.mark.parametrize(("mcpu", "instruction"), [("znver4", "vdpbf16ps"), ("sapphirerapids", "tdpbf16ps")])
def test_each_cpu_gets_its_instruction(mcpu, instruction):
    module, _ = relay_onnx.from_onnx(graph("float[64, 64] x, float[64, 64] w", "y = MatMul(x, w)"))
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={mcpu}"
    assert instruction in compile_module(module, target, {}, precision="bfloat16").listing("asm")


@pytest.mark.parametrize("option", [{"precision": "bf16"}, {"precision": None}, {"kernels": "ours"}])
def test_an_unknown_setting_is_refused_with_those_that_exist(option):
    with pytest.raises(relay_onnx.InputError, match=r"is one of (float32|auto), "):
        relay_onnx.compile(graph("float[2] x", "y = Neg(x)"), **option)

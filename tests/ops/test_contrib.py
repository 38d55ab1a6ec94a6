"""The operators of com.microsoft, beside onnxruntime, which defines them."""

import numpy as np
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse, random
from tests.support.operands import contrib, whole_range


def test_activations_and_products():
    nodes = """
        a = ms.Gelu(x)  b = ms.BiasGelu(x, v)  c = ms.FastGelu(x)  d = ms.FastGelu(x, v)  e = ms.QuickGelu(x)
        f = ms.QuickGelu<alpha=1.0>(x)  g = ms.FusedMatMul<transB=1, alpha=0.5>(x, x)
        h = ms.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)
        i = ms.TransposeMatMul<transA=1, alpha=2.0>(x, x)  there = MemcpyFromHost(x)  j = MemcpyToHost(there)"""
    cross_check(*contrib(nodes, "a, b, c, d, e, f, g, h, i, j", {"x": random(2, 3, 4), "v": random(4)}), atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3)])
def test_layer_normalisations(dtype, tolerance):
    nodes = """
        a, "", "", total = ms.SkipLayerNormalization(x, x, gamma, beta, gamma)
        b = ms.SkipLayerNormalization<epsilon=0.1>(x, skip, gamma)
        c = SimplifiedLayerNormalization<epsilon=0.1>(x, gamma)
        d, "", "", sum = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, gamma, beta)"""
    inputs = {"x": random(2, 3, 8, dtype=dtype), "skip": random(1, 3, 8, dtype=dtype)}
    weights = {"gamma": random(8, dtype=dtype), "beta": random(8, dtype=dtype, seed=1)}
    cross_check(*contrib(nodes, "a, total, b, c, d, sum", inputs, weights), rtol=tolerance, atol=tolerance)


def test_embed_layer_normalisation():
    nodes = """
        a, lengths, total = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, gamma, beta, mask)
        b, none = ms.EmbedLayerNormalization<epsilon=0.1>(ids, "", words, places, "", gamma, beta, "", order)"""
    inputs = {"ids": [[1, 4, 0], [2, 2, 3]], "kinds": [[0, 1, 1], [0, 0, 1]], "mask": [[1, 1, 0], [1, 0, 0]]}
    inputs = {name: np.array(array, "int32") for name, array in (inputs | {"order": [[3, 0, 1]]}).items()}
    weights = {"words": random(5, 8), "places": random(4, 8), "segments": random(2, 8)}
    weights |= {"gamma": random(8), "beta": random(8, seed=1)}
    cross_check(*contrib(nodes, "a, lengths, total, b, none", inputs, weights), atol=1e-5)


def test_quantised_embed_layer_normalisation():
    nodes = """
        a, lengths = ms.QEmbedLayerNormalization<epsilon=0.1>
            (ids, kinds, words, places, segments, gamma, beta, mask, s0, s1, s2, s3, s4, z0, z1, z2, z3, z4)
        b, none = ms.QEmbedLayerNormalization<epsilon=0.001>
            (ids, "", words, places, "", gamma, beta, "", s0, s1, "", s3, s4, z0, z1, "", z3, z4)"""
    inputs = {"ids": [[1, 4, 0], [2, 2, 3]], "kinds": [[0, 1, 1], [0, 0, 1]], "mask": [[1, 1, 0], [1, 0, 0]]}
    inputs = {name: np.array(array, "int32") for name, array in inputs.items()}
    weights = {"words": whole_range(5, 8), "places": whole_range(4, 8), "segments": whole_range(2, 8)}
    weights |= {"gamma": whole_range(8), "beta": whole_range(8, seed=1)}
    weights |= {f"s{k}": np.float32(0.01 + k / 300) for k in range(5)}
    weights |= {f"z{k}": np.uint8(100 + 9 * k) for k in range(5)}
    cross_check(*contrib(nodes, "a, lengths, b, none", inputs, weights), atol=1e-5)


MASKS = {
    "ends": np.array([3, 2], "int32"),
    "ends and starts": np.array([3, 2, 1, 0], "int32"),
    "ends and offsets": np.array([3, 2, 0, 3, 6, 0, 3, 6], "int32"),
    "keys": np.array([[1, 0, 1], [1, 1, 0]], "int32"),
    "queries and keys": np.array([[[1, 0, 1]] * 3, [[1, 0, 0], [1, 1, 0], [1, 1, 1]]], "int32"),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("attributes", ["", ", scale=0.3, mask_filter_value=-1.0", ", qkv_hidden_sizes=[6, 6, 12]"])
def test_attention_masks(mask, attributes):
    node = f'y = ms.Attention<num_heads=2{attributes}>(x, w, b, mask, "", extra)'
    inputs = {"x": random(2, 3, 5), "mask": MASKS[mask], "extra": random(1, 2, 3, 3)}
    model, arrays = contrib(node, "y", inputs, {"w": random(5, 24), "b": random(24)})
    assert_same(interpreter(model)(arrays), oracle(model, arrays), atol=1e-5)


def test_causal_attention_with_a_growing_past():
    model = parse(
        """g (float[n, s, 5] x, float[5, 24] w, float[24] b, int32[n, t] mask, float[2, n, 2, p, 4] past) => (y, now) {
            y, now = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)
        }""",
        com_microsoft=1,
    )

    def step(length, past):
        mask = np.ones((2, length + past), "int32")
        mask[1, 1] = 0
        return [random(2, length, 5), random(5, 24), random(24), mask, random(2, 2, 2, past, 4)]

    cross_check(model, step(3, 0), step(1, 3), step(2, 4), atol=1e-5)


def test_causal_attention_with_left_padding():
    """A padded query sees only padding. If that is filtered as hard as the future is, it looks ahead too."""
    model = parse(
        """g (float[n, s, 5] x, float[5, 24] w, float[24] b, int32[n, s] mask, int32[m] spans) => (mild, hard, total) {
            mild = com.microsoft.Attention<num_heads=2, unidirectional=1, mask_filter_value=-20.0>(x, w, b, mask)
            hard = com.microsoft.Attention<num_heads=2, unidirectional=1, mask_filter_value=-3.4028235e38>
                (x, w, b, mask)
            total = com.microsoft.Attention<num_heads=2, unidirectional=1, mask_filter_value=-inf>(x, w, b, spans)
        }""",
        com_microsoft=1,
    )

    def padded(length, starts):
        mask = (np.arange(length) >= np.array(starts)[:, None]).astype("int32")
        return [random(2, length, 5), random(5, 24) / 2, random(24), mask, np.int32([length, length, *starts])]

    cross_check(model, padded(4, [0, 2]), padded(19, [18, 5]), atol=1e-5)


def test_attention_with_a_shared_buffer_and_a_mask_over_all_positions():
    """onnxruntime has these only for GPUs, so it is asked about the same past and mask, cut to size."""
    weights = {"w": random(5, 24), "b": random(24)}
    inputs = {"x": random(2, 2, 5), "mask": random(2, 1, 6, 6, dtype="bool").astype("int32")}
    inputs |= {"past": random(2, 2, 2, 6, 4), "filled": np.int32([0])}
    inputs["mask"][..., 0] = 1
    node = 'y, now = ms.Attention<num_heads=2, past_present_share_buffer=1>(x, w, b, mask, past, "", filled)'
    model, (x, mask, past, _) = contrib(node, "y, now", inputs, weights)

    def expected(filled):
        end = filled + 2
        cut = {"x": x, "mask": mask[:, 0, filled:end, :end], "past": past[:, :, :, :filled]}
        y, now = oracle(*contrib("y, now = ms.Attention<num_heads=2>(x, w, b, mask, past)", "y, now", cut, weights))
        return [y, np.concatenate([now, past[:, :, :, end:]], 3)]

    lengths = [0, 3, 4]
    cross_check(
        model, *([x, mask, past, np.int32([n])] for n in lengths), expected=[*map(expected, lengths)], atol=1e-5
    )
    with pytest.raises(InputError, match="the room that is left"):
        interpreter(model)([x, mask, past, np.int32([5])])


@pytest.mark.parametrize("rotated", [4, 6])
def test_rotary_attention(rotated):
    x, past = random(1, 3, 18), random(2, 1, 1, 2, 6)
    node = f'y, now = ms.Attention<num_heads=1, do_rotary=1, rotary_embedding_dim={rotated % 6}>(x, w, "", "", past)'
    model, arrays = contrib(node, "y, now", {"x": x, "past": past}, {"w": np.eye(18, dtype="float32")})

    def turned(v):
        real, imaginary, rest = np.split(v, [rotated // 2, rotated], 1)
        z = (real + 1j * imaginary) * np.exp(1j * np.outer([2, 3, 4], 1e4 ** (-np.arange(0, rotated, 2) / rotated)))
        return np.float32(np.hstack([z.real, z.imag, rest]))

    query, key, value = np.split(x[0], 3, 1)
    now = np.concatenate([past[:, 0, 0], [turned(key), value]], 1)
    weights = np.exp(turned(query) @ now[0].T / 6**0.5)
    y = weights / weights.sum(1, keepdims=True) @ now[1]
    assert_same(interpreter(model)(arrays), [y[None], now[:, None, None]], atol=1e-5)


def test_quantised_attention():
    inputs = {"x": whole_range(2, 3, 8), "mask": MASKS["ends"]}
    weights = {"w": whole_range(8, 24), "b": random(24), "xs": np.float32(0.01), "ws": np.abs(random(24)) / 200}
    weights |= {"xz": np.uint8(120), "wz": whole_range(24)}
    cross_check(
        *contrib("y = ms.QAttention<num_heads=2>(x, w, b, xs, ws, mask, xz, wz)", "y", inputs, weights), atol=1e-5
    )


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ("num_heads=2, past_present_share_buffer=1", ModelError, "needs the inputs past"),
        ("num_heads=3", ModelError, "cannot be split"),
        ("num_heads=2, colour=1", ModelError, "colour"),
    ],
)
def test_attention_that_cannot_be_converted(attributes, error, message):
    model, _ = contrib(f"y = ms.Attention<{attributes}>(x, w)", "y", {"x": random(1, 3, 5), "w": random(5, 24)})
    with pytest.raises(error, match=message):
        interpreter(model)


def quantisation(dtype):
    middle = 128 if dtype == "uint8" else 0
    zeros = {name: np.array(middle + offset, dtype) for name, offset in [("az", -9), ("bz", 4), ("yz", 11)]}
    return zeros | {"as": np.float32(0.0313), "bs": np.float32(0.0171), "ys": np.float32(0.0437)}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantised_elementwise_operators(dtype):
    nodes = """
        c = ms.QLinearAdd(a, as, az, b, bs, bz, ys, yz)  d = ms.QLinearMul(a, as, az, b, bs, bz, ys, yz)
        e = ms.QLinearSigmoid(a, as, az, fine, least)  f = ms.QLinearLeakyRelu<alpha=0.2>(a, as, az, ys, yz)
        g = ms.QLinearConcat<axis=-1>(ys, yz, a, as, az, a, ys, yz)
        h = ms.QLinearSoftmax<opset=13, axis=1>(a, as, az, fine, least)
        real = ms.DequantizeLinear(a, as, az)  i = ms.QuantizeLinear(real, ys, yz)
        j = ms.QLinearWhere(which, a, as, az, b, bs, bz, ys, yz)
        l = ms.QLinearSoftmax<opset=11, axis=2>(a, as, az, ys, yz)
        k = ms.QLinearWhere(which, b, ys, yz, a, as, az, ys, yz)"""
    constants = quantisation(dtype) | {"fine": np.float32(1 / 256), "least": np.array(np.iinfo(dtype).min, dtype)}
    inputs = {"a": whole_range(2, 3, 4, dtype=dtype), "b": whole_range(3, 1, dtype=dtype)}
    inputs["which"] = random(3, 4, dtype="bool")
    cross_check(*contrib(nodes, "c, d, e, f, g, h, i, j, k, l", inputs, constants))


def test_quantised_pools():
    nodes = """
        a = ms.QLinearAveragePool<kernel_shape=[2, 3], pads=[1, 0, 0, 1], strides=[2, 1]>(x, as, az, ys, yz)
        b = ms.QLinearAveragePool<kernel_shape=[2, 2], channels_last=1, auto_pad="SAME_UPPER">(x, as, az, ys, yz)
        c = ms.QLinearGlobalAveragePool(x, as, az, bs, bz)
        d = ms.QLinearGlobalAveragePool<channels_last=1>(x, as, az, bs, bz)
        e = ms.QLinearAveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>
            (x, as, az, ys, yz)"""
    cross_check(*contrib(nodes, "a, b, c, d, e", {"x": whole_range(2, 3, 5, 4)}, quantisation("uint8")))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantised_windows_with_channels_last(dtype):
    nodes = """
        a = ms.QLinearConv<channels_last=1, pads=[1, 0, 1, 2], strides=[2, 1]>(x, as, az, w, ws, wz, ys, yz, bias)
        b = ms.QLinearConv<channels_last=1, group=4, auto_pad="SAME_UPPER">(x, as, az, deep, ws, wz, ys, yz)
        c = ms.QLinearConv(x, as, az, w, ws, wz, ys, yz)
        d = ms.NhwcMaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 0], ceil_mode=1>(x)
        e = ms.NhwcMaxPool<kernel_shape=[2], dilations=[2]>(line)"""
    inputs = {"x": whole_range(2, 4, 5, 4, dtype=dtype), "line": whole_range(2, 6, 3, dtype=dtype)}
    # Without VNNI, onnxruntime's products saturate unless the weights have 7 bits.
    weights = {"w": whole_range(4, 4, 3, 3, dtype="int8") // 2, "deep": whole_range(4, 1, 3, 3, dtype="int8") // 2}
    weights |= {"ws": np.abs(random(4)) / 200, "wz": np.zeros(4, "int8"), "bias": random(4, dtype="int32") * 100}
    cross_check(*contrib(nodes, "a, b, c, d, e", inputs, weights | quantisation(dtype)))


def test_quantised_products():
    nodes = """
        d = ms.QGemm<transB=1, alpha=0.05>(a, as, az, a, bs, bz, "", ys, yz)  e = ms.QGemm(a, as, az, w, ws, wz, c)
        f = ms.MatMulIntegerToFloat(a, w, as, ws, az, wz, bias)  g = ms.DynamicQuantizeMatMul(x, w, ws, wz, bias)
        h = ms.MatMulInteger16(long, wide)"""
    inputs = {"a": whole_range(3, 6), "x": random(2, 3, 6), "long": whole_range(2, 3, dtype="int16")}
    constants = {"w": whole_range(6, 4), "ws": np.abs(random(4)) / 50, "wz": whole_range(4), "bias": random(4)}
    constants |= {"c": random(4, dtype="int32") * 100, "wide": whole_range(3, 2, dtype="int16") // 4}
    cross_check(*contrib(nodes, "d, e, f, g, h", inputs, constants | quantisation("uint8")), atol=1e-5)


@pytest.mark.parametrize("operator", ["com.example.Gelu", "com.microsoft.Relu", "BiasGelu"])
def test_operators_are_found_by_domain_as_well_as_name(operator):
    with pytest.raises(UnsupportedError, match=f" {operator} "):
        interpreter(parse(f"g (float[2] x) => (y) {{ y = {operator}(x) }}", com_example=1, com_microsoft=1))


def test_omitted_zero_points_are_zero():
    a, constants = np.array([-3, 5, 100], "int8"), {"s": np.float32(0.5), "ys": np.float32(0.25)}
    model, arrays = contrib('y = ms.QLinearMul(a, s, "", a, s, "", ys)', "y", {"a": a}, constants)
    assert_same(interpreter(model)(arrays), [np.array([9, 25, 127], "int8")])

"""The kernels of products and windows, at sizes that leave every kind of remainder."""

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.backends.cpu import expansion, planar, planar_conv, winograd
from tests.kernels import references
from tests.kernels.sweeping import on_relax
from tests.support.graphs import graph


def spelled(attributes):
    return ", ".join(f"{name}={value}" for name, value in attributes.items())


def window(numbers, rank):
    """The attributes of one, the names of the image's dims, and the ranges of those: from where it just fits."""
    kernel = np.array(numbers.several(rank, 2, 5 - rank // 2))
    dilations = np.array([numbers.pick([1, 1, 2]) for _ in kernel])
    before, after = (np.array([numbers.between(0, taps - 1) for taps in kernel]) for _ in range(2))
    least = np.maximum((kernel - 1) * dilations + 1 - before - after, dilations).tolist()
    geometry = {
        "kernel_shape": kernel.tolist(),
        "strides": numbers.several(rank, 1, 3),
        "dilations": dilations.tolist(),
        "pads": [*before.tolist(), *after.tolist()],
    }
    names = "dhw"[-rank:]
    ranges = {name: (low, low + (40 if name == "w" else 9)) for name, low in zip(names, least, strict=True)}
    return geometry, ", ".join(names), ranges | {"n": (1, 3)}


def test_a_product_with_packed_weights_and_an_epilogue(sweep):
    depth, columns = sweep.numbers.several(2, 17, 75)
    model = graph(f"float[m, {depth}] x, float[m, {columns}] r", "_p = Gemm(x, w, b) _s = Add(_p, r) y = Relu(_s)")
    weights = {"w": sweep.numbers.whole(depth, columns), "b": sweep.numbers.whole(columns)}
    sweep.check({"gemm"}, model, lambda x, r, w, b: np.maximum(x @ w + b + r, 0), {"m": (0, 140)}, weights=weights)


@pytest.mark.parametrize("depth", [36, 40])
def test_a_product_that_takes_several_steps_at_once_and_prefetches(sweep, depth):
    model = graph(f"float[m, {depth}] x", "y = MatMul(x, w)")
    weights = {"w": sweep.numbers.whole(depth, 1024)}
    sweep.check({"gemm"}, model, lambda x, w: x @ w, {"m": (0, 80)}, weights=weights)


def test_an_epilogue_in_wide_vectors(sweep):
    model = graph("float[m, 19] x", "_p = MatMul(x, w) y = Tanh(_p)")
    weights = {"w": sweep.numbers.real(19, 157) / 8}
    sweep.check({"gemm"}, model, lambda x, w: np.tanh(x @ w), {"m": (1, 40)}, weights=weights, tolerance=2e-6)


def test_a_batch_of_products_that_reads_through_a_transpose(sweep):
    model = graph("float[b, k, m] x, float[b, k, n] w", "_t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(_t, w)")
    ranges = {"b": (1, 3), "m": (0, 35), "k": (0, 300), "n": (0, 70)}
    sweep.check({"gemm"}, model, lambda x, w: x.swapaxes(1, 2) @ w, ranges)


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_integer_products(sweep, left, right):
    model = graph(f"{left}[m, k] x, {right}[k, n] w, {left} a, {right} b", "y = MatMulInteger(x, w, a, b)")
    sweep.check({"gemm"}, model, lambda x, w, a, b: (x - a) @ (w - b), {"m": (1, 30), "k": (1, 70), "n": (1, 50)})


def test_integer_convolutions(sweep):
    geometry, dims, ranges = window(sweep.numbers, 2)
    channels, outputs = sweep.numbers.several(2, 2, 21)
    model = graph(f"uint8[n, {channels}, {dims}] x, uint8 z", f"y = ConvInteger<{spelled(geometry)}>(x, w, z)")
    weights = {"w": sweep.numbers.whole(outputs, channels, *geometry["kernel_shape"], dtype=np.int8)}
    sweep.check({"direct_conv"}, model, lambda x, z, w: references.conv(x - z, w, **geometry), ranges, weights=weights)


@pytest.mark.parametrize(("rank", "group", "channels"), [(1, 1, 19), (2, 1, 3), (2, 3, 5), (3, 1, 17)])
def test_convolutions(sweep, monkeypatch, rank, group, channels):
    monkeypatch.setattr(planar_conv, "suits", lambda *_: False)
    geometry, dims, ranges = window(sweep.numbers, rank)
    geometry["group"] = group
    model = graph(f"float[n, {group * channels}, {dims}] x", f"y = Conv<{spelled(geometry)}>(x, w)")
    weights = {"w": sweep.numbers.whole(group * sweep.numbers.between(2, 35), channels, *geometry["kernel_shape"])}
    sweep.check({"direct_conv"}, model, lambda x, w: references.conv(x, w, **geometry), ranges, weights=weights)


@pytest.mark.parametrize(
    ("rank", "group", "channels", "outputs"), [(1, 1, 1, 1), (2, 1, 5, 3), (2, 2, 3, 1), (3, 1, 2, 2)]
)
def test_convolutions_with_few_outputs(sweep, monkeypatch, rank, group, channels, outputs):
    monkeypatch.setattr(planar_conv, "suits", lambda *_: True)
    geometry, dims, ranges = window(sweep.numbers, rank)
    geometry["group"] = group
    ranges["w"] = (ranges["w"][0], 300)
    model = graph(f"float[n, {group * channels}, {dims}] x", f"y = Conv<{spelled(geometry)}>(x, w)")
    weights = {"w": sweep.numbers.whole(group * outputs, channels, *geometry["kernel_shape"])}
    sweep.check({"planar_conv"}, model, lambda x, w: references.conv(x, w, **geometry), ranges, weights=weights)


@pytest.mark.parametrize(("fill", "group"), [(0, 1), (0, 19), (3, 19)])
def test_a_convolution_after_a_pad(sweep, fill, group):
    nodes = f"_p = Pad(x, widths, fill) y = Conv<group={group}, strides=[2, 2], pads=[1, 0, 0, 1]>(_p, w)"
    weights = {
        "widths": np.array([0, 0, 0, 4, 0, 0, 2, 1]),
        "fill": np.array(fill, np.float32),
        "w": sweep.numbers.whole(19, 19 // group, 3, 3),
    }

    def reference(x, widths, fill, w):
        padded = np.pad(x, widths.reshape(2, -1).T, constant_values=fill)
        return references.conv(padded, w, group, strides=[2, 2], pads=[1, 0, 0, 1])

    kernels = {"direct_conv" if group == 1 else "stencil"}
    sweep.check(kernels, graph("float[1, 19, h, v] x", nodes), reference, {"h": (0, 9), "v": (0, 20)}, weights=weights)


def test_transposed_convolutions(sweep):
    geometry = {"strides": sweep.numbers.several(2, 2, 3), "pads": sweep.numbers.several(4, 0, 1)}
    model = graph("float[n, 7, h, w] x", f"y = ConvTranspose<{spelled(geometry)}>(x, w)")
    weights = {"w": sweep.numbers.whole(7, 5, *sweep.numbers.several(2, 4, 5))}
    ranges = {"n": (1, 3), "h": (1, 9), "w": (1, 20)}
    sweep.check(
        {"direct_conv"}, model, lambda x, w: references.conv_transpose(x, w, **geometry), ranges, weights=weights
    )


@pytest.mark.parametrize(
    ("dims", "ranges", "dilations", "kernel"),
    [
        ("1, {}, 7, 9", {}, [1, 1], "to_winograd"),
        ("n, {}, 15, 18", {"n": (1, 3)}, [2, 1], "to_winograd"),
        ("n, {}, h, w", {"n": (1, 2), "h": (1, 24), "w": (1, 37)}, [1, 3], "winograd"),
    ],
    ids=["2x2", "4x4", "in blocks"],
)
def test_winograd(sweep, monkeypatch, dims, ranges, dilations, kernel):
    if kernel == "winograd":
        monkeypatch.setattr(winograd, "_MANY_TILES", 0)
    channels = sweep.numbers.between(32, 49)
    outputs = sweep.numbers.between(32, 85)
    pads = [1, sweep.numbers.between(1, 2), 1, sweep.numbers.between(1, 2)]
    pads = [pad * dilation for pad, dilation in zip(pads, dilations * 2, strict=True)]
    model = graph(f"float[{dims.format(channels)}] x", f"y = Conv<pads={pads}, dilations={dilations}>(x, w)")
    weights = {"w": sweep.numbers.real(outputs, channels, 3, 3)}

    def reference(x, w):
        return references.conv(x, w, pads=pads, dilations=dilations)

    sweep.check({kernel}, model, reference, ranges, weights=weights, tolerance=2e-5)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_depthwise_convolutions(sweep, rank):
    geometry, dims, ranges = window(sweep.numbers, rank)
    geometry["group"] = channels = sweep.numbers.between(16, 37)
    model = graph(f"float[n, {channels}, {dims}] x", f"y = Conv<{spelled(geometry)}>(x, w)")
    weights = {"w": sweep.numbers.whole(channels, 1, *geometry["kernel_shape"])}
    kernels = on_relax({"stencil"}) if rank == 3 else {"stencil"}
    sweep.check(kernels, model, lambda x, w: references.conv(x, w, **geometry), ranges, weights=weights)


def test_a_depthwise_convolution_with_many_taps_and_a_sigmoid(sweep):
    model = graph("float[n, 45, t] x", "_c = Conv<group=45, pads=[15, 15]>(x, w) y = Sigmoid(_c)")

    def reference(x, w):
        return 1 / (1 + np.exp(-references.conv(x, w, group=45, pads=[15, 15])))

    weights = {"w": sweep.numbers.real(45, 1, 31) / 8}
    sweep.check({"stencil"}, model, reference, {"n": (1, 2), "t": (1, 70)}, weights=weights, tolerance=2e-6)


@pytest.mark.parametrize("size", [2, 4, 8, 32])
def test_small_groups(sweep, size):
    geometry, dims, ranges = window(sweep.numbers, 2)
    geometry["group"] = groups = 3 if size == 32 else 9
    model = graph(f"float[n, {groups * size}, {dims}] x", f"y = Conv<{spelled(geometry)}>(x, w)")
    weights = {"w": sweep.numbers.whole(groups * size, size, *geometry["kernel_shape"])}
    sweep.check({"stencil"}, model, lambda x, w: references.conv(x, w, **geometry), ranges, weights=weights)


def test_a_nan_stays_in_its_group():
    model = graph("float[1, 32, 5, 9] x", "y = Conv<group=8, pads=[1, 1, 1, 1]>(x, w)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 4, 3, 3), np.float32), "w"))
    x = np.zeros((1, 32, 5, 9), np.float32)
    x[0, 5, 2, 0] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[0, 4:8, 1:4, :2] = True
    assert np.array_equal(np.isnan(relay_onnx.compile(model).run({"x": x})[0]), expected)


@pytest.mark.parametrize(
    ("operator", "reduction", "fill"), [("MaxPool", np.max, -np.inf), ("AveragePool", np.nanmean, np.nan)]
)
@pytest.mark.parametrize("kernel", ["stencil", "planar_pool"])
def test_pools(sweep, monkeypatch, kernel, operator, reduction, fill):
    monkeypatch.setattr(planar, "suits_pool", lambda *_: kernel == "planar_pool")
    geometry, dims, ranges = window(sweep.numbers, 2)
    model = graph(f"float[n, c, {dims}] x", f"y = {operator}<{spelled(geometry)}>(x)")
    ranges["c"] = (1, 35)
    kernels = on_relax({kernel}) if operator == "AveragePool" else {kernel}
    sweep.check(kernels, model, lambda x: references.pool(x, reduction, fill, **geometry), ranges, tolerance=3e-7)


@pytest.mark.parametrize("wide", [16, 48, 80])
def test_widening_then_depthwise(sweep, monkeypatch, wide):
    """The kernel needs an image of fixed size."""
    monkeypatch.setattr(expansion, "LEAST_BYTES", 0)
    geometry, _, _ = window(sweep.numbers, 2)
    geometry["group"] = wide
    channels, height, width = sweep.numbers.several(3, 9, 37)
    nodes = f"_e = Conv(x, u) _a = Relu(_e) y = Conv<{spelled(geometry)}>(_a, w)"
    weights = {
        "u": sweep.numbers.whole(wide, channels, 1, 1),
        "w": sweep.numbers.whole(wide, 1, *geometry["kernel_shape"]),
    }

    def reference(x, u, w):
        return references.conv(np.maximum(references.conv(x, u), 0), w, **geometry)

    model = graph(f"float[2, {channels}, {height}, {width}] x", nodes)
    sweep.check({"expansion"}, model, reference, {}, weights=weights)


def test_attention(sweep, attention_kernel):
    depth, width = sweep.numbers.several(2, 3, 37)
    model = graph(
        f"float[h, m, {depth}] q, float[1, {depth}, s] k, float[h, s, {width}] v, float[m, s] bias",
        "_a = MatMul(q, k) _b = Mul(_a, scale) _c = Add(_b, bias) _p = Softmax(_c) y = MatMul(_p, v)",
        "float scale = {0.125}",
    )

    def reference(q, k, v, bias):
        return references.softmax(q @ k / 8 + bias) @ v

    sweep.check({attention_kernel}, model, reference, {"h": (1, 3), "m": (1, 110), "s": (1, 600)}, tolerance=5e-6)

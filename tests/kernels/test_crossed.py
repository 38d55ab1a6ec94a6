"""Crossed products, on any CPU that can run them. They must be as good as plain ones where factors are badly scaled."""

from dataclasses import replace

import numpy as np
import pytest

import relay_onnx
from relay_onnx.backends.choices import Choices
from relay_onnx.backends.cpu import crossed
from relay_onnx.backends.cpu.crossed.balance import balance
from relay_onnx.backends.cpu.isa import InstructionSet
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.building import compile_module
from relay_onnx.runtime import Model
from relay_onnx.targets import parse_target
from relay_onnx.testing.comparison import relative_error
from tests.kernels import references
from tests.kernels.sweeping import Numbers, Sweep
from tests.kernels.test_weights import IDS, TIED, stored_bytes, with_weights
from tests.support.graphs import graph

KERNELS = {"scaled_rows", "crossed_gemm"}


@pytest.fixture(autouse=True)
def idle_adders(monkeypatch):
    isa = InstructionSet.of(parse_target("llvm"))
    if not isa.microkernel(Factors.CROSSED):
        pytest.skip("this CPU has no crossed products")
    monkeypatch.setattr(InstructionSet, "of", lambda _: replace(isa, has_idle_adders=True))
    for threshold in ("_LEAST_DEPTH", "_LEAST_COLUMNS", "_LEAST_OPEN_WEIGHTS"):
        monkeypatch.setattr(crossed, threshold, 16)


@pytest.fixture
def numbers(request):
    return Numbers(list(request.node.name.encode()))


def compiled(w, choices=None):
    module, _ = relay_onnx.from_onnx(with_weights(f"g (float[m, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w))
    return compile_module(module, "llvm", {}, choices)


def is_crossed(compilation):
    return any(function.name_hint.startswith("crossed_gemm") for function in compilation.functions.by_name)


def crossed_product(x, w):
    compilation = compiled(w)
    assert is_crossed(compilation)
    return Model(compilation.artifact).run({"x": x})[0]


def worst_row(actual, x, w, column_sizes=1):
    return max(map(relative_error, actual / column_sizes, x.astype(np.float64) @ w / column_sizes))


@pytest.mark.parametrize(("depth", "columns"), [(17, 53), (384, 200), (4201, 35)])
def test_a_product_with_an_epilogue(numbers, depth, columns):
    model = graph(f"float[m, {depth}] x, float[m, {columns}] r", "_p = Gemm(x, w, b) _s = Add(_p, r) y = Relu(_s)")
    weights = {"w": numbers.real(depth, columns), "b": numbers.real(columns)}

    def reference(x, r, w, b):
        return np.maximum(x @ w + b + r, 0)

    Sweep("llvm", numbers).check(KERNELS, model, reference, {"m": (1, 70)}, weights=weights, tolerance=4e-6)


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(1, 1, 0), (1, 2, 0), (3, 2, 1)])
def test_a_convolution(numbers, kernel, stride, pad):
    geometry = {"strides": [stride] * 2, "pads": [pad] * 4}
    model = graph("float[n, 21, h, v] x", "y = Conv<strides = {strides}, pads = {pads}>(x, w)".format(**geometry))
    w = numbers.real(40, 21, kernel, kernel)
    w[:, 3] *= 1e-3

    def reference(x, w):
        return references.conv(x, w, group=1, dilations=[1, 1], **geometry)

    ranges = {"n": (1, 3), "h": (1, 25), "v": (1, 25)}
    Sweep("llvm", numbers).check(KERNELS, model, reference, ranges, weights={"w": w}, tolerance=4e-6)


def test_rows_features_and_outputs_of_any_magnitude(numbers):
    features, outputs = (10 ** numbers.rng.uniform(-6, 6, size) for size in (200, 48))
    x = (numbers.real(41, 200) * features * np.logspace(-20, 20, 41)[:, None]).astype(np.float32)
    w = (numbers.real(200, 48) / features[:, None] * outputs).astype(np.float32)
    assert worst_row(crossed_product(x, w), x, w, outputs) < 3e-6


def test_the_ends_of_the_range(numbers):
    x = numbers.real(2, 96) * np.float32([[1e37], [1e-37]])
    w = numbers.real(96, 32) / 16
    assert worst_row(crossed_product(x, w), x, w) < 3e-6


@pytest.mark.parametrize(("rows", "bound"), [("positive", 2e-6), ("one outlier", 5e-6), ("two outliers", 5e-5)])
def test_the_error_of_a_deep_product(numbers, rows, bound):
    x = np.abs(numbers.real(16, 3072))
    w = np.abs(numbers.real(3072, 64)) if rows == "positive" else numbers.real(3072, 64)
    x[:, : ["positive", "one outlier", "two outliers"].index(rows)] = 1e5
    assert worst_row(crossed_product(x, w), x, w) < bound


def test_a_row_that_is_not_finite_or_all_zeros_is_exact_and_changes_no_other(numbers):
    clean = numbers.real(29, 100)
    w = numbers.real(100, 40)
    w[:, 7] = 0
    x = clean.copy()
    x[0, 0] = x[5, 99] = x[28, 1] = np.inf
    x[9, 50] = x[28, 3] = -np.inf
    x[13, 4] = np.nan
    x[20] = 0
    special = (x != clean).any(1)
    model = Model(compiled(w).artifact)
    (actual,) = model.run({"x": x})
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual[special], (x[special, :, None] * w).sum(1))
    np.testing.assert_array_equal(actual[~special], crossed_product(clean, w)[~special])
    np.testing.assert_array_equal(actual[:1], model.run({"x": x[:1]})[0])
    np.testing.assert_array_equal(actual[3:4], model.run({"x": x[3:4]})[0])


def test_a_feature_whose_weights_are_all_zero_is_ignored(numbers):
    x = numbers.real(13, 64)
    w = numbers.real(64, 32)
    x[:, 6] = 1e30
    w[6] = 0
    assert worst_row(crossed_product(x, w), x, w) < 2e-6


@pytest.mark.parametrize("flaw", ["triangle", "diagonal", "selection", "infinite", "zeros", "subnormal"])
def test_weights_that_stay_plain(numbers, flaw):
    w = 8 * numbers.real(128, 128)
    assert balance(w)
    match flaw:
        case "triangle":
            w = np.triu(w)
        case "diagonal":
            np.fill_diagonal(w, 0)
        case "selection":
            w[1:, 5] = 0
        case "zeros":
            w[...] = 0
        case _:
            w[3, 4] = np.inf if flaw == "infinite" else 1e-45
    assert balance(w) is None


def test_a_record_for_a_plain_tile_keeps_the_plain_product(numbers):
    w = numbers.real(64, 48)
    choices = Choices({"matmul float32[?,64] const:float32[64,48]": {"tile": "4x3"}})
    assert not is_crossed(compiled(w, choices))
    assert not any(knobs.is_misfit for knobs in choices.made.values())


def test_an_embedding_is_read_exactly_from_the_balanced_weights(numbers):
    table = numbers.real(1003, 67) * (10 ** numbers.rng.uniform(-3, 3, (1003, 1))).astype(np.float32)
    table[:, 5] *= 1e-4
    table[17] = 0
    model = with_weights(TIED.format("float"), table=table, columns=table.T.copy())
    rows, _ = relay_onnx.compile(model).run({"ids": IDS[0]})
    np.testing.assert_array_equal(rows, table[IDS[0]])
    assert stored_bytes(model) < 1.1 * table.nbytes


def test_levels_that_cross_and_levels_that_do_not_share_the_weights(numbers, monkeypatch, tmp_path):
    isa = InstructionSet.of(parse_target("llvm"))
    oldest = InstructionSet(4, 16, False)
    monkeypatch.setattr(InstructionSet, "of", lambda target: oldest if target.attrs["mcpu"] == "x86-64" else isa)
    x = numbers.real(20, 256)
    w = numbers.real(256, 512)
    w[9] *= 1e-3
    library = tmp_path / "model.so"
    filters = numbers.real(256, 64, 3, 3)
    model = with_weights(
        """g (float[20, 256] x, float[1, 64, 9, 9] image, float[1, 256] row) => (y, z, u) {
        y = MatMul(x, w) u = MatMul(row, narrow) z = Conv<strides = [2, 2]>(image, filters) }""",
        w=w,
        narrow=w[:, :192].copy(),
        filters=filters,
    )
    feeds = {"x": x, "row": x[:1], "image": numbers.real(1, 64, 9, 9)}
    host = parse_target("llvm").attrs["mcpu"]
    relay_onnx.compile(model, f"llvm -mcpu=x86-64,{host}").export(library)
    assert library.stat().st_size < 1.3 * (1.4 * w.nbytes + filters.nbytes)
    highest, highest_image, highest_row = relay_onnx.load(library).run(feeds)
    monkeypatch.setenv("RELAY_ONNX_CPU_LEVEL", "x86-64")
    lowest, lowest_image, lowest_row = relay_onnx.load(library).run(feeds)
    assert relative_error(highest_image, lowest_image) < 2e-6
    assert max(worst_row(highest, x, w), worst_row(lowest, x, w)) < 2e-6
    assert max(worst_row(row, x[:1], w[:, :192]) for row in (highest_row, lowest_row)) < 2e-6
    assert not np.array_equal(highest, lowest)

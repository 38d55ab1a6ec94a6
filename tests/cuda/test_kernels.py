"""Each CUDA kernel on awkward sizes, in the emulator. `make cuda` does that for every operator, and with nvcc."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

from relay_onnx.backends.cuda import attention, grid, nvcc, tiling
from relay_onnx.backends.cuda.tiling import BlockTile, Tiling
from tests.cuda.checking import agrees
from tests.support.checking import assert_same, oracle, parse, random, runner
from tests.support.releases import expected_if_old


def kernels_in(source):
    return re.findall(r"__launch_bounds__\(\d+\) (\w+)_", source)


def force(monkeypatch, tile, parts=1):
    for module in ("gemm", "windows"):
        monkeypatch.setattr(f"relay_onnx.backends.cuda.{module}.choose_tiling", lambda *a: Tiling(tile, parts, a[-1]))


@pytest.mark.parametrize(("tile", "parts"), [(tiling._SCALAR_TILES[0], 1), (tiling._SCALAR_TILES[-1], 3)])
def test_products_and_convolutions(emulated, monkeypatch, tile, parts):
    force(monkeypatch, tile, parts)
    monkeypatch.setattr(grid, "MAX_BLOCKS", 3)
    model = parse("""
        g (float[2, m, k] a, float[2, 70, k] b, float[70] c, float[n, 6, 13, 12] x, float[10, 3, 3, 2] w)
            => (float[2, m, 70] y, float[n, 10, 7, 11] z) {
            flipped = Transpose<perm = [0, 2, 1]>(b)
            product = MatMul(a, flipped)
            y = Add(product, c)
            features = Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 1, 1]>(x, w)
            z = Relu(features)
        }""")
    agrees(
        model,
        *(
            [random(2, m, k), random(2, 70, k, seed=1), random(70), random(n, 6, 13, 12), random(10, 3, 3, 2)]
            for m, k, n in [(131, 75, 2), (1, 1, 1)]
        ),
    )


@pytest.mark.parametrize(
    ("dtype", "tiles"),
    [("float", tiling._SCALAR_TILES), ("double", tiling._WIDE_TILES), ("float16", tiling._TENSOR_TILES)],
)
def test_every_tile_with_vector_loads_in_either_order(emulated, monkeypatch, dtype, tiles):
    """Each tile has two products of its own, whose operands lie one way and then the other."""
    turns = iter([tile for tile in tiles for _ in range(2)])
    monkeypatch.setattr("relay_onnx.backends.cuda.gemm.choose_tiling", lambda *a: Tiling(next(turns), 1, a[-1]))
    names = [f"y{number}" for number in range(2 * len(tiles))]
    inputs = [
        f"T[40, 136] a{n}, T[136, 24] b{n}" if n % 2 else f"T[136, 40] a{n}, T[24, 136] b{n}" for n in range(len(names))
    ]
    nodes = [f"y{n} = Gemm<transA = {1 - n % 2}, transB = {1 - n % 2}>(a{n}, b{n})" for n in range(len(names))]
    outputs = [f"T[40, 24] {name}" for name in names]
    model = parse(
        f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}".replace("T[", f"{dtype}[")
    )
    a, b = (random(*shape).round().astype(dtype + "32" * (dtype == "float")) for shape in [(40, 136), (136, 24)])
    agrees(model, [a.T.copy(), b.T.copy(), a, b] * len(tiles), expected=[[a @ b] * len(names)], tolerance=0)
    assert next(turns, None) is None


def test_convolution_with_vector_loads_and_padding(emulated, sources):
    model = parse("""
        g (float[n, 9, 7, 8] x, float[12, 8, 3, 3] w, float[n, 9, 7, 2] thin, float[6, 2, 2, 4] v)
            => (float[n, 12, 5, 4] y, float[n, 6, 9, 7] z) {
            image = Transpose<perm = [0, 3, 1, 2]>(x)
            y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, w)
            pairs = Transpose<perm = [0, 3, 1, 2]>(thin)
            z = Conv<pads = [1, 1, 0, 2]>(pairs, v)
        }""")
    agrees(model, [random(2, 9, 7, 8), random(12, 8, 3, 3), random(2, 9, 7, 2), random(6, 2, 2, 4)])
    assert "start_copy<16>" in sources[0] and "start_copy<8>" in sources[0]


@pytest.mark.parametrize(
    ("dtype", "tile"), [("float16", BlockTile(128, 64, 32, 8, 4)), ("bfloat16", BlockTile(32, 32, 64, 2, 2))]
)
def test_halves_are_multiplied_on_tensor_cores(emulated, sources, monkeypatch, dtype, tile):
    """The sums are small integers, so every way to add them up gives the same."""
    force(monkeypatch, tile)
    text = """
        g (T[m, 21] a, T[70, 21] b, T[1, 3, 6, 7] x) => (T[m, 70] y, T[1, 5, 6, 7] z) <T[5, 3, 3, 3] w = {W}> {
            y = Gemm<transB = 1>(a, b)
            z = Conv<pads = [1, 1, 1, 1]>(x, w)
        }""".replace("W", ", ".join("0" * 135))
    a, b, x, w = (random(*shape).round() for shape in [(131, 21), (70, 21), (1, 3, 6, 7), (5, 3, 3, 3)])
    exact, narrow = (parse(text.replace("T[", f"{name}["), 22) for name in ("float", dtype))
    for model, weights in ((exact, w), (narrow, w.astype(dtype))):
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    expected = [y.astype(dtype) for y in oracle(exact, [a, b, x])]
    agrees(narrow, [operand.astype(dtype) for operand in (a, b, x)], expected=[expected], tolerance=0)
    assert len(re.findall(r"^ +mma_", sources[0], re.MULTILINE)) == 2


@pytest.mark.parametrize(("tile", "clears_nan"), [((64, 32, 4), True), ((16, 128, 1), False), ((64, 128, 4), False)])
def test_attention_of_open_sizes(emulated, sources, monkeypatch, tile, clears_nan):
    monkeypatch.setattr(attention, "choose_tile", lambda *_: tile)
    monkeypatch.setattr(grid, "MAX_BLOCKS", 3)
    model = parse(f"""
        g (float[b, 2, m, d] q, float[b, 1, s, d] k, float[b, 1, s, e] v, float[m, s] mask) => (float[b, m, 2, e] y)
            <float scale = {{3}}, float zero = {{0}}> {{
            keys = Transpose<perm = [0, 1, 3, 2]>(k)
            products = MatMul(q, keys)
            scaled = Div(products, scale)
            scores = Add(mask, scaled)
            weights = Softmax(scores)
            is_blind = IsNaN(weights)
            cleared = Where(is_blind, zero, weights)
            heads = MatMul({"cleared" if clears_nan else "weights"}, v)
            y = Transpose<perm = [0, 2, 1, 3]>(heads)
        }}""")

    def dataset(b, m, s, d, e):
        mask = np.where(random(m, s) > 1, -np.inf, random(m, s, seed=1)).astype(np.float32)
        if s > 128:
            mask[0], mask[1, :128], mask[2, 1:], mask[3] = -np.inf, -np.inf, -np.inf, np.finfo(np.float32).min
            mask[4, 70], mask[5, 70], mask[6] = np.nan, np.inf, 3 * np.arange(s)
        return [random(b, 2, m, d), random(b, 1, s, d, seed=2), random(b, 1, s, e, seed=3), mask]

    def specified(q, k, v, mask):
        """onnxruntime does not reliably give NaN for a row that holds one, or only -inf."""
        scores = mask + q @ k.swapaxes(2, 3) / np.float32(3)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
            weights /= weights.sum(3, keepdims=True)
        return [((np.nan_to_num(weights) if clears_nan else weights) @ v).swapaxes(1, 2)]

    sizes = [
        (1, 67, 131, 19, 37),
        (2, 64, 5, 8, 128),
        (2, 1, 1, 1, 130),
        (1, 3, 64, 0, 2),
        (1, 2, 0, 3, 2),
        (1, 0, 5, 3, 2),
    ]
    datasets = [dataset(*size) for size in sizes]
    agrees(model, *datasets, expected=[specified(*inputs) for inputs in datasets])
    *on_the_mask, last = kernels_in(sources[0])
    assert last == "attention" and not {"gemm", "softmax"} & set(on_the_mask)


def test_attention_of_fixed_sizes(emulated, sources):
    model = parse(
        """
        g (float[2, 21, 32] q, float[2, 70, 16] k, float[2, 70, 10] v, bool[2, 1, 21, 70] mask)
            => (float[2, 21, 20] y) {
            y = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1, softcap = 2.0>(q, k, v, mask)
        }""",
        23,
    )
    mask = random(2, 1, 21, 70) < 1
    mask[1, 0, 4] = False
    inputs = [random(2, 21, 32), random(2, 70, 16, seed=1), random(2, 70, 10, seed=2), mask]
    agrees(model, inputs, expected=expected_if_old(model, [inputs]))  # it caps the scores after masking them
    assert "attention" in kernels_in(sources[0]) and not {"gemm", "softmax"} & set(kernels_in(sources[0]))


@pytest.mark.parametrize("width", ["n", 700])
def test_rows(emulated, monkeypatch, width):
    """A warp takes each row of an open length, and a block each that is known to be long."""
    monkeypatch.setattr(grid, "MAX_BLOCKS", 1)
    model = parse(f"""
        g (float[m, {width}] x, float[{width}] w, int64[1] k, int64[m, {width}] at)
            => (float[m, ?] soft, float[m, ?] normal, float[m] peak, float[m, ?] running, float[m, ?] top,
                int64[m, ?] order, float[m, ?] scattered) <int64 one = {{1}}, int64[1] last = {{1}}> {{
            soft = Softmax(x)
            normal = LayerNormalization(x, w, w)
            peak = ReduceMax<keepdims = 0>(x, last)
            running = CumSum(x, one)
            rounded = Round(x)
            top, order = TopK(rounded, k)
            scattered = ScatterElements<axis = 1>(x, at, soft)
        }}""")
    shapes = [(9, 700), (0, 700)] if width == 700 else [(9, 300), (2, 33), (3, 1)]
    datasets = [[random(m, n), random(n), np.array([n]), random(m, n, dtype="int64") % n] for m, n in shapes]
    agrees(model, *datasets, expected=expected_if_old(model, datasets))  # it crashes on no rows, and refuses one column


@pytest.mark.parametrize("width", [1, 5, 16, 17])
def test_sorting_short_rows(emulated, width):
    """A thread sorts each row of up to 16."""
    model = parse(f"""
        g (float[m, {width}] x, int64[1] k) => (float[m, ?] top, int64[m, ?] order) {{
            rounded = Round(x)
            top, order = TopK(rounded, k)
        }}""")
    agrees(model, *([random(m, width), np.array([k])] for m, k in [(300, width), (2, 1)]))


def test_rows_too_long_for_registers(emulated):
    model = parse("""
        g (float[2, 17001] x, float[17001] w) => (float[2, 17001] soft, float[2, 17001] normal) {
            soft = Softmax(x)
            normal = LayerNormalization(x, w, w)
        }""")
    agrees(model, [5 * random(2, 17001), random(17001)])


def test_a_launch_takes_only_the_tensors_that_it_uses(emulated, sources):
    """Its parameters have a few kilobytes, and a concat may have any number of parts."""
    model = parse("g (float[2] a, float[3] b, float[1] c) => (float[6] y) { y = Concat<axis = 0>(a, b, c) }")
    agrees(model, [random(2), random(3), random(1)])
    assert [parameters.count("char *") for parameters in re.findall(r" concat_\w+(.*)", sources[0])] == [2, 2, 2]


def test_the_emulator_notices_a_missing_barrier(emulated, monkeypatch):
    fatbin = nvcc.fatbin
    monkeypatch.setattr(
        nvcc, "fatbin", lambda source, targets: fatbin(source.replace("__syncthreads();", "", 1), targets)
    )
    model = parse("g (float[16, 40] a, float[40, 16] b) => (float[16, 16] y) { y = MatMul(a, b) }")
    with pytest.raises(AssertionError, match="Not equal"):
        agrees(model, [random(16, 40), random(40, 16)])


def test_other_dtypes_and_axes(emulated):
    model = parse("""
        g (int8[3, 40, 2] small, int64[3, 40, 2] large, double[6, 300] wide, int32[9, 9] square, float[2, 70] odd)
            => (int8[3, 1, 2] least, int64[1, 40, 1] total, int64[3, 40, 2] running, double[6, 300] soft,
                double[6, 6] gram, int32[9, 9] power, int64[2, n] found, float[2, 1] peak)
            <int64[1] middle = {1}, int64[2] outer = {0, 2}, int64 one = {1}> {
            least = ReduceMin(small, middle)
            total = ReduceSum(large, outer)
            running = CumSum<reverse = 1>(large, one)
            soft = Softmax(wide)
            gram = Gemm<transB = 1>(wide, wide)
            power = MatMul(square, square)
            positive = Relu(wide)
            found = NonZero(positive)
            peak = ReduceMax(odd, middle)
        }""")
    odd = random(2, 70)
    odd[0], odd[1, 45] = -np.inf, np.inf
    integers = [random(3, 40, 2, dtype=dtype) for dtype in ("int8", "int64")]
    agrees(model, [*integers, random(6, 300, dtype="float64"), random(9, 9, dtype="int32"), odd], tolerance=1e-12)


@pytest.mark.parametrize(("precision", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_half_precision_rounds_the_factors_for_tensor_cores(emulated, sources, precision, dtype):
    model = parse("""
        g (float[m, 40] a, float[40, 24] b, float[1, 8, 6, 6] x, float[16, 8, 3, 3] w)
            => (float[m, 24] y, float[1, 16, 4, 4] z) { y = MatMul(a, b) z = Conv(x, w) }""")
    inputs = [random(19, 40), random(40, 24), random(1, 8, 6, 6), random(16, 8, 3, 3)]
    expected = oracle(model, [x.astype(dtype).astype(np.float32) for x in inputs])
    assert_same(runner(model, "cuda", precision=precision)(inputs), expected, 1e-5, 1e-5)
    assert "fmaf" not in sources[0].partition("__global__")[2]

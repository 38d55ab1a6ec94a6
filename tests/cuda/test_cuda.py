"""A few models through nvcc and the emulator. `make cuda` does that for every operator."""

import ctypes.util
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

pytest.importorskip("tvm.tirx")

import tvm_ffi

import relay_onnx
from relay_onnx.kernels.cuda import grid, nvcc, tiles
from relay_onnx.runtime import gpu
from relay_onnx.runtime.gpu import GpuTensor
from relay_onnx.testing import ctx_list
from relay_onnx.testing.oracle import Answer
from tests.cuda import emulator
from tests.support.checking import assert_same, oracle, parse, random, runner
from tests.support.recording import record

LOOKUP = parse("""
    g (float[n, 3] x, int64[2] at) => (float[2, 3] y, float[n, 3] same) <float[3] w = {1, 2, 3}> {
        rows = Gather(x, at)
        y = Mul(rows, w)
        same = Identity(x)
    }""")
X, AT = random(5, 3), np.array([4, -5])


@pytest.fixture(scope="module")
def compiler():
    try:
        return nvcc.find()
    except relay_onnx.ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def driver(compiler, tmp_path_factory):
    if ctypes.util.find_library("cuda"):
        pytest.skip("the emulator cannot take the place of a real driver")
    return emulator.load_driver(emulator.build_driver(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def emulated(driver, monkeypatch):
    """There is a GPU, and what is compiled for it skips nvcc."""
    monkeypatch.setenv("EMULATED_GPU", "sm_90")
    monkeypatch.setattr(nvcc, "fatbin", lambda source, _: emulator.with_source(emulator.NO_MACHINE_CODE, source))
    return driver


@pytest.fixture(scope="module")
def library(compiler, tmp_path_factory):
    """With a real fatbin."""
    path, fatbin = tmp_path_factory.mktemp("library") / "lookup.so", nvcc.fatbin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvcc, "fatbin", lambda source, targets: emulator.with_source(fatbin(source, targets), source))
        relay_onnx.compile(LOOKUP, "cuda -arch=sm_90,sm_80").export(path)
    return path


def agrees(model, *datasets, expected=None, tolerance=1e-4):
    """The tiers replay these too, since the operators' own tests are too small for some kernels."""
    run, expected = runner(model, "cuda"), expected or [oracle(model, inputs) for inputs in datasets]
    for inputs, outputs in zip(datasets, expected, strict=True):
        assert_same(run(inputs), outputs, tolerance, tolerance)
    record(model, {}, datasets, [Answer(outputs, "onnxruntime") for outputs in expected], tolerance, tolerance)


def test_a_library_runs_with_the_driver_alone(library, driver):
    script = f"""
import ctypes, sys, relay_onnx
ctypes.CDLL({driver._name!r})
y, _ = relay_onnx.load({str(library)!r}).run({{"x": [[1, 1, 1], [2, 2, 2]], "at": [1, 0]}})
print(y.tolist(), "tvm" in sys.modules, "libcudart" in open("/proc/self/maps").read())"""
    environment = {"EMULATED_GPU": "sm_120", "PATH": "/usr/bin:/bin"}  # so it is the PTX that serves
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "[[2.0, 4.0, 6.0], [1.0, 2.0, 3.0]] False False\n", done.stderr


def test_what_is_missing_is_named(library, driver, monkeypatch):
    with pytest.raises(relay_onnx.ToolchainError, match=r"no usable GPU \(CUDA_ERROR_NO_DEVICE\)"):
        relay_onnx.load(library)
    monkeypatch.setenv("EMULATED_GPU", "sm_75")
    with pytest.raises(relay_onnx.LibraryError, match=r"compiled for sm_90,sm_80.*'cuda -arch=sm_75'"):
        relay_onnx.load(library)
    monkeypatch.setattr(gpu, "DRIVER", "libcuda.so.absent")
    with pytest.raises(relay_onnx.ToolchainError, match="needs NVIDIA's driver"):
        relay_onnx.load(library)
    with pytest.raises(relay_onnx.ToolchainError, match="cannot compile for sm_11"):
        relay_onnx.compile(LOOKUP, "cuda -arch=sm_11")
    with pytest.raises(relay_onnx.InputError, match="not 'ampere'"):
        relay_onnx.compile(LOOKUP, "cuda -arch=sm_90,ampere")
    monkeypatch.setenv("NVCC", "no-such-nvcc")
    with pytest.raises(relay_onnx.ToolchainError, match="'no-such-nvcc', which was not found"):
        relay_onnx.compile(LOOKUP, "cuda")


def test_a_gpu_joins_the_test_targets(emulated, monkeypatch):
    monkeypatch.delenv("RELAY_TEST_TARGETS", raising=False)
    assert "cuda" in dict(ctx_list())
    monkeypatch.delenv("EMULATED_GPU")
    assert "cuda" not in dict(ctx_list())


def test_tensors_stay_on_the_gpu_and_memory_comes_back(library, emulated):
    gc.collect()
    before, model, expected = emulated.emulated_bytes_in_use(), relay_onnx.load(library), oracle(LOOKUP, [X, AT])
    engine = model._engine
    x, uploaded = GpuTensor(engine._upload(X)), emulated.emulated_bytes_uploaded()
    y, same = model.run({"x": x, "at": AT})
    assert emulated.emulated_bytes_uploaded() - uploaded == AT.nbytes  # neither x nor the weights
    assert y.__dlpack_device__() == (2, 0)
    assert tvm_ffi.from_dlpack(y).data_ptr() == y.tensor.data_ptr()
    assert same.tensor.data_ptr() != x.tensor.data_ptr()
    assert_same([engine._download(y.tensor), engine._download(same.tensor)], expected)

    with pytest.raises(relay_onnx.InputError, match="must be int64, but is float32"):
        model.run({"x": X, "at": x})
    with pytest.raises(relay_onnx.InputError, match="out of range"):
        model.run({"x": X, "at": AT + 1})
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(model.run, [{"x": X, "at": AT}] * 16):
            assert_same(outputs, expected)

    del model, engine, x, same
    gc.collect()
    assert emulated.emulated_bytes_in_use() > before
    del y
    assert emulated.emulated_bytes_in_use() == before


def test_failures_on_the_gpu_are_reported(emulated, monkeypatch):
    run = runner(parse("g (int64[2] shape) => (float[a, b] y) { y = ConstantOfShape(shape) }"), "cuda")
    with pytest.raises(relay_onnx.InputError, match="GPU has not enough memory"):
        run([np.array([2**20, 2**20])])
    assert run([np.array([2**31 - 1, 0])])[0].shape == (2**31 - 1, 0)

    fatbin = nvcc.fatbin
    for edit, message in [
        (("__launch_bounds__(256)", "__launch_bounds__(32)"), "launching a kernel gave CUDA_ERROR_INVALID_VALUE"),
        ((") {\n  float", ") {\n  if (threadIdx.x) __syncthreads();\n  float"), "gave CUDA_ERROR_LAUNCH_FAILED"),
    ]:
        monkeypatch.setattr(nvcc, "fatbin", lambda source, targets, edit=edit: fatbin(source.replace(*edit), targets))
        with pytest.raises(relay_onnx.LibraryError, match=message):
            runner(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "cuda")([random(2)])


@pytest.mark.parametrize("tiling", [(128, 128, 1), (64, 32, 2), (16, 64, 4)])
def test_products_and_convolutions(emulated, monkeypatch, tiling):
    for module in ("gemm", "windows"):
        monkeypatch.setattr(f"relay_onnx.kernels.cuda.{module}.choose_tiling", lambda *_: tiles.Tiling(*tiling, False))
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


@pytest.mark.parametrize(("dtype", "tile"), [("float16", (128, 64)), ("bfloat16", (32, 32))])
def test_halves_are_multiplied_on_tensor_cores(emulated, monkeypatch, dtype, tile):
    """The sums are small integers, so every way to add them up gives the same."""
    monkeypatch.setattr(tiles, "_TILES", (tile,))
    sources, fatbin = [], nvcc.fatbin
    monkeypatch.setattr(nvcc, "fatbin", lambda source, targets: sources.append(source) or fatbin(source, targets))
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
    assert sources[0].count("  mma_") == 2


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
    agrees(model, *([random(m, n), random(n), np.array([n]), random(m, n, dtype="int64") % n] for m, n in shapes))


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

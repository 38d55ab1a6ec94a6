"""Libraries for CUDA, their tensors and their errors, with the emulator for a driver."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("tvm.tirx")

import tvm_ffi

import relay_onnx
from relay_onnx.kernels.cuda import nvcc
from relay_onnx.runtime import gpu
from relay_onnx.runtime.gpu import GpuTensor
from relay_onnx.testing import ctx_list
from tests.cuda import emulator
from tests.support.checking import assert_same, oracle, parse, random, runner

LOOKUP = parse("""
    g (float[n, 3] x, int64[2] at) => (float[2, 3] y, float[n, 3] same) <float[3] w = {1, 2, 3}> {
        rows = Gather(x, at)
        y = Mul(rows, w)
        same = Identity(x)
    }""")
X, AT = random(5, 3), np.array([4, -5])


@pytest.fixture(scope="module")
def library(compiler, tmp_path_factory):
    """With a real fatbin."""
    path, fatbin = tmp_path_factory.mktemp("library") / "lookup.so", nvcc.fatbin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvcc, "fatbin", lambda source, targets: emulator.with_source(fatbin(source, targets), source))
        relay_onnx.compile(LOOKUP, "cuda -arch=sm_90,sm_80").export(path)
    return path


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

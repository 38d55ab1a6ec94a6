"""Libraries for CUDA, their tensors and their errors, with the emulator for a driver."""

import ctypes
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tvm import relax

import relay_onnx
from relay_onnx.backends.cuda import nvcc
from relay_onnx.cli import main
from relay_onnx.runtime import gpu
from relay_onnx.runtime.gpu import GpuTensor
from relay_onnx.testing import ctx_list
from tests.cuda import emulator
from tests.cuda.checking import downloaded, uploaded
from tests.support.checking import assert_same, oracle, parse, random, runner

tvm_ffi = pytest.importorskip("tvm_ffi")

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


def test_a_missing_driver_or_gpu_is_named(library, driver, monkeypatch):
    with pytest.raises(relay_onnx.ToolchainError, match=r"no usable GPU \(CUDA_ERROR_NO_DEVICE\)"):
        relay_onnx.load(library)
    monkeypatch.setattr(gpu, "DRIVER", "libcuda.so.absent")
    with pytest.raises(relay_onnx.ToolchainError, match="needs NVIDIA's driver"):
        relay_onnx.load(library)


def test_a_wrong_architecture_is_named(library, driver, monkeypatch):
    monkeypatch.setenv("EMULATED_GPU", "sm_75")
    with pytest.raises(relay_onnx.LibraryError, match=r"compiled for sm_90,sm_80.*'cuda -arch=sm_75'"):
        relay_onnx.load(library)
    with pytest.raises(relay_onnx.ToolchainError, match="cannot compile for sm_11"):
        relay_onnx.compile(LOOKUP, "cuda -arch=sm_11")
    with pytest.raises(relay_onnx.InputError, match="not 'ampere'"):
        relay_onnx.compile(LOOKUP, "cuda -arch=sm_90,ampere")


def test_a_missing_or_broken_nvcc_is_named(monkeypatch, tmp_path):
    def refused(message):
        with pytest.raises(relay_onnx.ToolchainError, match=message):
            relay_onnx.compile(LOOKUP, "cuda -arch=sm_90")

    monkeypatch.setenv("NVCC", str(script := tmp_path / "nvcc"))
    refused("NVCC names .*, which was not found")
    script.write_text("#!/bin/sh\necho no room >&2; exit 3")
    script.chmod(0o755)
    refused("nvcc failed with status 3\n  no room")
    script.write_text("not a program")
    refused("cannot compile with .*: Exec format error")
    monkeypatch.delenv("NVCC")
    monkeypatch.setattr(nvcc.shutil, "which", lambda *_, **__: None)
    refused("needs nvcc, which was not found; install the CUDA toolkit")


def test_what_is_for_cpus_only_is_refused(emulated, tmp_path, capsys):
    module, _ = relay_onnx.from_onnx(LOOKUP)
    with pytest.raises(relay_onnx.UnsupportedError, match=r"a pass has added .* only on the CPU"):
        relay_onnx.build(relax.transform.LegalizeOps()(module), "cuda")
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), path := tmp_path / "model.onnx")
    assert main(["bench", str(path), "--target", "cuda", "--profile"]) == 2
    assert "profiling is supported only on the CPU" in capsys.readouterr().err


def test_a_bundle_for_cuda(emulated, tmp_path):
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), path := tmp_path / "model.onnx")
    assert main(["compile", str(path), "--target", "cuda", "--bundle", str(tmp_path / "made")]) == 0
    subprocess.run(["make", "-C", tmp_path / "made"], check=True, capture_output=True)
    command = [tmp_path / "made/example", "n=3"]
    refusal = subprocess.run(command, env={}, capture_output=True, text=True)
    assert refusal.returncode != 0 and "needs NVIDIA's driver" in refusal.stderr
    with_gpu = {"EMULATED_GPU": "sm_90", "PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": os.path.dirname(emulated._name)}
    assert subprocess.check_output(command, env=with_gpu, text=True) == "y: float32[3] = 1 0.125 -0.75\n"


def test_a_model_that_cannot_start_says_why(library, emulated, monkeypatch):
    monkeypatch.setenv("EMULATED_MEMORY", "0")
    with pytest.raises(relay_onnx.LibraryError, match="too little free memory for the model's weights"):
        relay_onnx.load(library)
    monkeypatch.setattr(nvcc, "fatbin", lambda *_: b"a format that this driver does not know")
    with pytest.raises(relay_onnx.LibraryError, match="INVALID_IMAGE; the driver may be older than the nvcc"):
        runner(LOOKUP, "cuda")([X, AT])


class Foreign:
    """Another library's tensor, which says that it is on a GPU."""

    def __init__(self, array, device=0, dtype=None):
        self.array, self.device, self.dtype, self.stream = array, device, dtype, None

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream):
        self.stream, capsule = stream, self.array.__dlpack__()
        unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        if self.dtype:
            (ctypes.c_uint8 * 2).from_address(tensor + 20)[:] = self.dtype
        return capsule


def test_a_tensor_that_kernels_cannot_read_is_refused(library, emulated):
    model, signed_four_bits = relay_onnx.load(library), (0, 4)
    for x, message in [
        (Foreign(X, device=1), "nor in that of the first GPU"),
        (Foreign(X[::2]), "must be contiguous"),
        (Foreign(np.ndarray(X.shape, X.dtype, bytearray(100), offset=1)), "must be a multiple of its item size"),
        (
            Foreign(np.zeros((5, 3), np.int8), dtype=signed_four_bits),
            "4 bits, and such a tensor must come as a NumPy array",
        ),
    ]:
        with pytest.raises(relay_onnx.InputError, match=message):
            model.run({"x": x, "at": AT})
    assert x.stream == 1  # its library is asked to make the default stream wait


@pytest.mark.parametrize(("current", "asked"), [(0, -1), (0x7000, 1)])
def test_a_library_is_asked_to_wait_unless_it_is_on_the_default_stream(current, asked):
    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int32, ctypes.c_void_p)
    def current_stream(_kind, _device, out):
        ctypes.c_uint64.from_address(out).value = current
        return 0

    table, name = (
        (ctypes.c_uint64 * 7)(1, 0, 0, 0, 0, 0, ctypes.cast(current_stream, ctypes.c_void_p).value),
        b"dlpack_exchange_api",
    )
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = wrap(("PyCapsule_New", ctypes.pythonapi))(table, name, None)
    x = type("Exchanging", (Foreign,), {"__dlpack_c_exchange_api__": capsule})(X)
    GpuTensor.borrowed(x, (2, 0), "x")
    assert x.stream == asked


def test_pinned_memory_counts_as_the_cpus(library, emulated):
    pinned = type("Pinned", (), {"__dlpack_device__": lambda _: (3, 0), "__dlpack__": X.__dlpack__})()
    assert_same(relay_onnx.load(library).run({"x": pinned, "at": AT}), oracle(LOOKUP, [X, AT]))


def test_a_tensor_within_another_is_copied_for_vector_loads(emulated):
    source = parse("g (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }")
    model, whole = relay_onnx.compile(source, "cuda"), random(65)
    placed = uploaded(emulated, whole)
    (y,) = model.run({"x": GpuTensor(placed.address + 4, (8, 8), whole.dtype, placed)})
    assert_same([downloaded(emulated, y)], oracle(source, [whole[1:].reshape(8, 8)]))


def test_a_gpu_joins_the_test_targets(emulated, monkeypatch):
    monkeypatch.delenv("RELAY_TEST_TARGETS", raising=False)
    assert "cuda" in dict(ctx_list())
    monkeypatch.delenv("EMULATED_GPU")
    assert "cuda" not in dict(ctx_list())


def test_tensors_stay_on_the_gpu_and_memory_comes_back(library, emulated):
    gc.collect()
    before, model, expected = emulated.emulated_bytes_in_use(), relay_onnx.load(library), oracle(LOOKUP, [X, AT])
    x = uploaded(emulated, X)
    so_far = emulated.emulated_bytes_uploaded()
    y, same = model.run({"x": x, "at": AT})
    assert emulated.emulated_bytes_uploaded() - so_far == AT.nbytes  # neither x nor the weights
    assert y.__dlpack_device__() == (2, 0)
    assert tvm_ffi.from_dlpack(y).data_ptr() == y.address
    assert tvm_ffi.from_dlpack(y.__dlpack__(stream=7, max_version=(1, 0), dl_device=(2, 0), copy=False)).shape == (2, 3)
    assert same.address != x.address
    assert_same([downloaded(emulated, y), downloaded(emulated, same)], expected)

    with pytest.raises(relay_onnx.InputError, match="must be int64, but is float32"):
        model.run({"x": X, "at": x})
    with pytest.raises(relay_onnx.InputError, match="out of range"):
        model.run({"x": X, "at": AT + 1})
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(model.run, [{"x": X, "at": AT}] * 16):
            assert_same(outputs, expected)

    del model, x, same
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
        (("await_earlier_kernels();", "if (threadIdx.x) __syncthreads();"), "gave CUDA_ERROR_LAUNCH_FAILED"),
    ]:
        monkeypatch.setattr(nvcc, "fatbin", lambda source, targets, edit=edit: fatbin(source.replace(*edit), targets))
        with pytest.raises(relay_onnx.LibraryError, match=message):
            runner(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "cuda")([random(2)])

"""Comparing a model on the emulated GPU with an oracle."""

import contextlib
import ctypes
import weakref

import numpy as np

from relay_onnx.runtime.gpu import GpuTensor
from relay_onnx.testing.oracle import Answer
from tests.support.checking import assert_same, oracle, runner
from tests.support.recording import record


def agrees(model, *datasets, expected=None, tolerance=1e-4):
    """Gives the `runner`. The tiers replay these too, since the operators' own tests are too small for some kernels."""
    run, source = runner(model, "cuda"), "specification" if expected else "onnxruntime"
    expected = expected or [oracle(model, inputs) for inputs in datasets]
    for inputs, outputs in zip(datasets, expected, strict=True):
        assert_same(run(inputs), outputs, tolerance, tolerance)
    record(model, {}, datasets, [Answer(outputs, source) for outputs in expected], tolerance, tolerance)
    return run


def uploaded(driver, array):
    """A tensor on the emulated GPU, which frees its memory when it goes."""
    address = ctypes.c_uint64()
    with _current(driver):
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(array.nbytes)) == 0
        assert driver.cuMemcpyHtoD_v2(address, array.ctypes, ctypes.c_size_t(array.nbytes)) == 0
    tensor = GpuTensor(address.value, array.shape, array.dtype, None)
    weakref.finalize(tensor, _free, driver, address)
    return tensor


def downloaded(driver, tensor):
    array = np.empty(tensor.shape, tensor.dtype)
    with _current(driver):
        assert driver.cuMemcpyDtoH_v2(array.ctypes, ctypes.c_uint64(tensor.address), ctypes.c_size_t(array.nbytes)) == 0
    return array


def _free(driver, address):
    with _current(driver):
        driver.cuMemFree_v2(address)


@contextlib.contextmanager
def _current(driver):
    context = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    yield
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))

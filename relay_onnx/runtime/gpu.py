"""The GPU of this machine, and tensors that are in its memory."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import DType
from relay_onnx.errors import InputError, ToolchainError
from relay_onnx.runtime.dlpack import capsule_pointer

DRIVER = "libcuda.so.1"
DLPACK_DEVICE = (2, 0)
"""CUDA, and the first of its devices."""

_MAJOR, _MINOR = 75, 76  # attributes of a device
_DEFAULT_STREAM, _NO_WAITING = 1, -1  # as DLPack numbers them


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str


def require() -> Gpu:
    """The GPU that models run on: the first that CUDA_VISIBLE_DEVICES leaves."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise ToolchainError(
            f"running on CUDA needs NVIDIA's driver, and {DRIVER} was not found; install the driver, or compile the "
            "model for the target 'llvm'"
        ) from None

    def call(function: Any, *arguments: Any) -> None:
        if status := function(*arguments):
            error = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(error))
            raise ToolchainError(
                f"NVIDIA's driver finds no usable GPU ({error.value.decode() if error.value else status}); check "
                "nvidia-smi and CUDA_VISIBLE_DEVICES, and that this process was not forked from one that used CUDA"
            )

    device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    call(driver.cuInit, 0)
    call(driver.cuDeviceGet, ctypes.byref(device), 0)
    call(driver.cuDeviceGetName, name, len(name), device)
    call(driver.cuDeviceGetAttribute, ctypes.byref(major), _MAJOR, device)
    call(driver.cuDeviceGetAttribute, ctypes.byref(minor), _MINOR, device)
    return Gpu(name.value.decode(), f"sm_{major.value}{minor.value}")


def find() -> Gpu | None:
    try:
        return require()
    except ToolchainError:
        return None


@functools.cache
def is_shareable(dtype: DType) -> bool:
    """DLPack packs the types of fewer than 8 bits, which kernels hold one to a byte."""
    return not dtypes.is_emulated(dtype) or dtype.name.startswith(("bfloat16", "float8"))


@functools.cache
def _numpy_dtype(dtype: Any) -> DType:
    return np.dtype(str(dtype))


class _ExchangeApi(ctypes.Structure):
    """The start of DLPack's table of C functions."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 5),
        ("current_stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int32, ctypes.c_void_p)),
    )


@functools.cache
def _exchange_api(tensor_class: type) -> _ExchangeApi | None:
    capsule = getattr(tensor_class, "__dlpack_c_exchange_api__", None)
    try:
        api = _ExchangeApi.from_address(capsule_pointer(capsule, b"dlpack_exchange_api"))
    except ValueError:
        return None
    return api if api.major == 1 else None


def _stream_to_ask_for(tensor_class: type) -> int:
    """PyTorch takes as long as several kernels to find that its stream is ours, so this asks it the quick way."""
    api, stream = _exchange_api(tensor_class), ctypes.c_void_p()
    is_ours = api and api.current_stream(*DLPACK_DEVICE, ctypes.byref(stream)) == 0 and not stream
    return _NO_WAITING if is_ours else _DEFAULT_STREAM


class GpuTensor:
    """A contiguous tensor on the GPU. `torch.from_dlpack` and its like take it over without a copy."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.shape, self.ndim, self.dtype = tuple(tensor.shape), tensor.ndim, _numpy_dtype(tensor.dtype)

    @staticmethod
    def borrowed(value: Any, device: Any, name: str) -> GpuTensor:
        """The memory of another library's tensor. That library makes our stream wait for its own."""
        import tvm_ffi

        if tuple(device) != DLPACK_DEVICE:
            raise InputError(f"the input {name!r} is neither in the CPU's memory nor in that of the first GPU")
        tensor = tvm_ffi.from_dlpack(value.__dlpack__(stream=_stream_to_ask_for(type(value))))
        borrowed = GpuTensor(tensor)
        if not is_shareable(borrowed.dtype):
            raise InputError(f"the input {name!r} is {borrowed.dtype.name}, which must come as a NumPy array")
        if not tensor.is_contiguous() and tensor.numel():
            raise InputError(f"the input {name!r} is on the GPU, so it must be contiguous")
        if tensor.data_ptr() % borrowed.dtype.itemsize:
            raise InputError(f"the input {name!r} is on the GPU, so its address must be a multiple of its item size")
        return borrowed

    def view(self, dtype: DType) -> GpuTensor:
        return self if dtype == self.dtype else self._viewed(self.shape, dtype)

    def reshape(self, shape: Sequence[int]) -> GpuTensor:
        return self._viewed(shape, self.dtype)

    def _viewed(self, shape: Sequence[int], dtype: DType) -> GpuTensor:
        import tvm_ffi

        make_view = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")
        return GpuTensor(make_view(self.tensor, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype.name), 0))

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        """A run has finished when it returns, so there is nothing for the stream to wait for."""
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_DEVICE

    def __repr__(self) -> str:
        return f"<{self.dtype.name}{list(self.shape)} on the GPU>"

"""The GPU of this machine, and tensors that are in its memory."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relay_onnx.elements import DType, dtype_named, is_emulated, storage
from relay_onnx.errors import InputError, ToolchainError
from relay_onnx.runtime import dlpack
from relay_onnx.runtime.memory import array_at
from relay_onnx.signature import Signature

DRIVER = "libcuda.so.1"
DLPACK_DEVICE = (2, 0)
"""CUDA, and the first of its devices."""

# Attributes of a device.
_MAJOR = 75
_MINOR = 76

# Streams, as DLPack numbers them.
_DEFAULT_STREAM = 1
_NO_WAITING = -1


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

    device = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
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


def why_not(card: Gpu, architectures: str, error: str) -> str:
    """Why a model does not start, given what its library has said."""
    if "NO_BINARY_FOR_GPU" in error:
        return (
            f"the model was compiled for {architectures}, and this GPU ({card.name}) is {card.architecture}; "
            f"compile it with the target 'cuda -arch={card.architecture}'"
        )
    advice = "; the driver may be older than the nvcc that compiled it" if "kernels" in error else ""
    return f"cannot start the model on the {card.name}: {error}{advice}"


def may_stay(signature: Signature) -> list[bool]:
    """For each output tensor, whether it can be left on the GPU. DLPack would pack the types of fewer than 8 bits."""
    return [
        port.is_plain and (port.dtype.startswith(("bfloat16", "float8")) or not is_emulated(dtype_named(port.dtype)))
        for port in signature.outputs
        for _ in port.tensors
    ]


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
        api = _ExchangeApi.from_address(dlpack.capsule_pointer(capsule, b"dlpack_exchange_api"))
    except ValueError:
        return None
    return api if api.major == 1 else None


def _stream_to_ask_for(tensor_class: type) -> int:
    """PyTorch takes as long as several kernels to find that its stream is ours, so this asks it the quick way."""
    api = _exchange_api(tensor_class)
    stream = ctypes.c_void_p()
    is_ours = api and api.current_stream(*DLPACK_DEVICE, ctypes.byref(stream)) == 0 and not stream
    return _NO_WAITING if is_ours else _DEFAULT_STREAM


class GpuTensor:
    """A contiguous tensor on the GPU. `torch.from_dlpack` and its like take it over without a copy."""

    def __init__(self, address: int, shape: Sequence[int], dtype: DType, owner: object) -> None:
        self.address = address
        self.shape = tuple(shape)
        self.ndim = len(shape)
        self.dtype = dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._owner = owner

    @staticmethod
    def borrowed(value: Any, device: Any, name: str) -> GpuTensor:
        """The memory of another library's tensor. That library makes our stream wait for its own."""
        if tuple(device) != DLPACK_DEVICE:
            raise InputError(f"the input {name!r} is neither in the CPU's memory nor in that of the first GPU")
        array = dlpack.read(value, stream=_stream_to_ask_for(type(value)))
        if not array.flags.c_contiguous:
            raise InputError(f"the input {name!r} is on the GPU, so it must be contiguous")
        if not array.flags.aligned:
            raise InputError(f"the input {name!r} is on the GPU, so its address must be a multiple of its item size")
        return GpuTensor(array.ctypes.data, array.shape, array.dtype, _Unread(array))

    def view(self, dtype: DType) -> GpuTensor:
        return GpuTensor(self.address, self.shape, dtype, self._owner)

    def reshape(self, shape: Sequence[int]) -> GpuTensor:
        return GpuTensor(self.address, shape, self.dtype, self._owner)

    def __dlpack__(self, **_: Any) -> Any:
        """A run has finished when it returns, so there is nothing for a stream to wait for."""
        bits = array_at(self.address, self.shape, storage(self.dtype), self._owner)
        return dlpack.capsule_of(bits, self.dtype, DLPACK_DEVICE)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_DEVICE

    def __repr__(self) -> str:
        return f"<{self.dtype.name}{list(self.shape)} on the GPU>"


class _Unread:
    """Keeps an array over the GPU's memory alive, and out of any `repr`, which would read it."""

    def __init__(self, array: object) -> None:
        self._array = array

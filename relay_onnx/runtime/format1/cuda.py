"""Running a Relax executable whose tensors are on a GPU. Its library talks to the driver."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from relay_onnx.elements import Array
from relay_onnx.errors import InputError, LibraryError
from relay_onnx.runtime import gpu
from relay_onnx.runtime.description import Description
from relay_onnx.runtime.format1 import relax
from relay_onnx.runtime.gpu import GpuTensor

_VECTOR_BYTES = 16
"""Kernels assume that every tensor starts at a multiple of this."""


class CudaEngine:
    """See `model.Engine`. Inputs may be on the GPU too, and if any is, the outputs stay there."""

    def __init__(self, module: Any, description: Description, weights: Sequence[Array]) -> None:
        card = gpu.require()
        self._module = module
        library = next(part for part in self._module.imports if part.kind == "library")
        self._allocate = library["device_allocate"]
        self._copy = library["device_copy"]
        self._finish = library["device_finish"]
        weakref.finalize(self, library["device_stop"]).atexit = False
        try:
            library["device_start"](*description.details["kernels"])
            self._weights = tvm_ffi.Array([self._upload(weight) for weight in weights])
        except MemoryError:
            raise LibraryError(f"the {card.name} has too little free memory for the model's weights") from None
        except RuntimeError as error:
            raise LibraryError(gpu.why_not(card, description.target["arch"], str(error))) from None
        self._may_stay = gpu.may_stay(description.signature)
        self._idle: list[tuple[Any, Any]] = []

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        stays = any(isinstance(x, GpuTensor) for x in inputs)
        with self._running() as main:
            tensors = [
                self._aligned(tvm_ffi.from_dlpack(x)) if isinstance(x, GpuTensor) else self._upload(x) for x in inputs
            ]
            seen = {tensor.data_ptr() for tensor in tensors}
            outputs = list[Any]()
            for result, may_stay in zip(main(*tensors, self._weights), self._may_stay, strict=True):
                if stays and may_stay:  # it may be an input or another output under a new name
                    own = self._placed(result) if result.data_ptr() in seen else result
                    outputs.append(GpuTensor(own.data_ptr(), own.shape, np.dtype(str(own.dtype)), own))
                    seen.add(result.data_ptr())
                else:
                    outputs.append(self._download(result))
        return outputs

    @contextlib.contextmanager
    def _running(self) -> Iterator[Any]:
        """The main function of a VM that no other thread is using. The GPU has finished when this ends."""
        try:
            vm, main = self._idle.pop()
        except IndexError:
            vm = relax.new_vm(self._module)
            main = vm["main"]
        try:
            try:
                yield main
            finally:
                self._finish()
        except ValueError as error:
            raise InputError(str(error)) from None
        except MemoryError:
            raise InputError("the GPU has not enough memory to run the model on these inputs") from None
        except RuntimeError as error:
            raise LibraryError(f"the model failed on the GPU: {error}") from None
        finally:
            self._idle.append((vm, main))

    def _placed(self, tensor: Any) -> Any:
        copy = self._allocate(tvm_ffi.Shape(tensor.shape), tensor.dtype)
        self._copy(copy, tensor)
        return copy

    def _aligned(self, tensor: Any) -> Any:
        return self._placed(tensor) if tensor.data_ptr() % _VECTOR_BYTES else tensor

    def _upload(self, array: Array) -> Any:
        return self._placed(relax.wrap(np.asarray(array, order="C")))

    def _download(self, tensor: Any) -> Array:
        array = np.empty(tuple(tensor.shape), str(tensor.dtype))
        self._copy(relax.wrap(array), tensor)
        return array

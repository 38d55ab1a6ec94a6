"""Running a Relax executable whose tensors are on a GPU. native/cuda.c, within the library, talks to the driver."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from relay_onnx.core.dtypes import Array
from relay_onnx.errors import InputError, LibraryError
from relay_onnx.runtime import gpu, linking, relax_engine
from relay_onnx.runtime.artifact import Artifact
from relay_onnx.runtime.gpu import GpuTensor
from relay_onnx.runtime.library import load_code

_VECTOR_BYTES = 16
"""Kernels assume that every tensor starts at a multiple of this."""


def _linked(artifact: Artifact) -> Any:
    """A module that is fresh from the compiler has yet to be joined with its kernels."""
    if not artifact.fatbin:
        return artifact.module
    code = linking.linked(artifact, linking.find_compiler(artifact.target))
    return load_code([(0, code)], "relax", "the compiled model")


class Engine:
    """See `engine.Engine`. Inputs may be on the GPU too, and if any is, the outputs stay there."""

    def __init__(self, artifact: Artifact) -> None:
        card = gpu.require()
        self._module = _linked(artifact)
        library = next(part for part in self._module.imports if part.kind == "library")
        self._allocate, self._copy, self._finish = (
            library[f"device_{name}"] for name in ("allocate", "copy", "finish")
        )
        weakref.finalize(self, library["device_stop"]).atexit = False
        try:
            library["device_start"](*artifact.details["kernels"])
            self._weights = tvm_ffi.Array([self._upload(weight) for weight in artifact.weights])
        except MemoryError:
            raise LibraryError(f"the {card.name} has too little free memory for the model's weights") from None
        except RuntimeError as error:
            raise LibraryError(_why_not(card, artifact.target["arch"], str(error))) from None
        self._may_stay = [
            port.kind == "tensor" and gpu.is_shareable(np.dtype(port.dtype))
            for port in artifact.signature.outputs
            for _ in port.tensors
        ]
        self._idle: list[tuple[Any, Any]] = []

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        stays = any(isinstance(x, GpuTensor) for x in inputs)
        with self._running() as main:
            tensors = [self._aligned(x.tensor) if isinstance(x, GpuTensor) else self._upload(x) for x in inputs]
            seen, outputs = {tensor.data_ptr() for tensor in tensors}, list[Any]()
            for result, may_stay in zip(main(*tensors, self._weights), self._may_stay, strict=True):
                if stays and may_stay:  # it may be an input or another output under a new name
                    outputs.append(GpuTensor(self._placed(result) if result.data_ptr() in seen else result))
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
            vm = relax_engine.new_vm(self._module)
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
        return self._placed(relax_engine.wrap(np.asarray(array, order="C")))

    def _download(self, tensor: Any) -> Array:
        array = np.empty(tuple(tensor.shape), str(tensor.dtype))
        self._copy(relax_engine.wrap(array), tensor)
        return array


def _why_not(card: gpu.Gpu, architectures: str, error: str) -> str:
    if "NO_BINARY_FOR_GPU" in error:
        return (
            f"the model was compiled for {architectures}, and this GPU ({card.name}) is {card.architecture}; "
            f"compile it with the target 'cuda -arch={card.architecture}'"
        )
    advice = "; the driver may be older than the nvcc that compiled it" if "kernels" in error else ""
    return f"cannot start the model on the {card.name}: {error}{advice}"

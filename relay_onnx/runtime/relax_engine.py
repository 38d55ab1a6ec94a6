"""Running a Relax executable, with TVM's runtime library alone."""

import bisect
import ctypes
import importlib.metadata
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi

from relay_onnx.core.dtypes import Array, DType
from relay_onnx.errors import InputError, LibraryError, ToolchainError, UnsupportedError
from relay_onnx.runtime import linking
from relay_onnx.runtime.artifact import ALIGNMENT, Artifact
from relay_onnx.runtime.engine import tvm_folder
from relay_onnx.runtime.library import load_code
from relay_onnx.runtime.threads import use_tvm_pool

_RUNTIME = ctypes.CDLL(str(next(tvm_folder().glob("lib/libtvm_runtime.*"))), ctypes.RTLD_GLOBAL)

_CPU = 1
_POOLED_ALLOCATOR = 2

_HIDDEN = "the library's functions are hidden; link it again, without the options that hide symbols"

_ALWAYS_COPY_BYTES = 1 << 15
"""Up to this size, copying a tensor costs less than finding out whether it has to be copied."""

_element = tvm_ffi.get_global_func("ffi.ArrayGetItem")
_element.release_gil = False
_empty_pool = tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")


def load_module(path: str) -> Any:
    module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
    if not module.implements_function("vm_load_executable"):
        raise LibraryError(_HIDDEN)
    return module


def tvm_version() -> str:
    return importlib.metadata.version("apache-tvm")


def new_vm(module: Any) -> Any:
    vm = module["vm_load_executable"]()
    vm["vm_initialization"](_CPU, 0, _POOLED_ALLOCATOR)
    return vm


def _with_thread_pool(artifact: Artifact, threads: int) -> tuple[Any, bool]:
    """The module to run, and whether it has to make do with TVM's thread pool rather than that of native/pool.c.

    A library has ours. A module that is fresh from the compiler is linked with it, unless it has no parallel loops
    or there is no C compiler; TVM then compiles it just in time.
    """
    module = artifact.module
    if fresh := [part for part in module.imports if part.kind == "llvm"]:
        if not any("TVMBackendParallelLaunch" in part.inspect_source("ll") for part in fresh):
            return module, False
        try:
            code = linking.linked(artifact, linking.find_compiler(artifact.target))
        except (OSError, ToolchainError, UnsupportedError):
            return module, True
        module = load_code([(0, code)], "relax", "the compiled model")
    for part in module.imports:
        if part.kind == "library":
            if not part.implements_function("use_threads"):
                raise LibraryError(_HIDDEN)
            part["use_threads"](threads)
    return module, False


class Engine:
    """See `engine.Engine`. A VM runs one call at a time, so there are as many as there have been callers at once."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self._module, self._needs_tvm_pool = _with_thread_pool(artifact, threads)
        self._threads = threads
        self._weights = tvm_ffi.Array([wrap(weight) for weight in artifact.weights])
        self._weight_spans = sorted((x.ctypes.data, x.ctypes.data + x.nbytes) for x in artifact.weights if x.size)
        self._input_count = len(artifact.signature.input_tensors)
        self._output_positions = range(len(artifact.signature.output_tensors))
        self._idle = [self._new_machine()]
        # TVM's allocator is global, and would keep this model's working memory for ever.
        weakref.finalize(self, _empty_pool).atexit = False

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = self._new_machine()
        try:
            arguments = machine.arguments
            for position, array in enumerate(inputs):
                buffer = machine.buffers[position]
                if buffer is not None and buffer.shape == array.shape:
                    buffer[...] = array
                else:
                    arguments = [*map(machine.place, range(len(inputs)), inputs), self._weights]
                    break
            if self._needs_tvm_pool:
                use_tvm_pool(self._threads, tvm_ffi.get_global_func)
            results = machine.main(*arguments)
            outputs: list[Array] = []
            for position in self._output_positions:
                output = np.from_dlpack(_element(results, position))
                is_own = output.nbytes > _ALWAYS_COPY_BYTES and self._is_own(output, [*inputs, *outputs], machine)
                outputs.append(output if is_own else output.copy())
            return outputs
        except ValueError as error:
            raise InputError(str(error)) from None
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                raise InputError("there is not enough memory to run the model on these inputs") from None
            raise InputError(f"the model failed on these inputs: {error}") from error
        finally:
            self._idle.append(machine)

    def _new_machine(self) -> "_Machine":
        return _Machine(new_vm(self._module), self._input_count, self._weights)

    def _is_own(self, output: Array, others: list[Array], machine: "_Machine") -> bool:
        """An output may be an input, a weight or another output under a new name."""
        start = output.ctypes.data
        position = bisect.bisect_right(self._weight_spans, start, key=lambda span: span[0])
        others += [buffer for buffer in machine.buffers if buffer is not None]
        return (
            output.flags.writeable
            and not (position and start < self._weight_spans[position - 1][1])
            and not any(np.may_share_memory(output, other) for other in others)
        )


class _Machine:
    """One VM, with the aligned buffers into which it copies its inputs."""

    def __init__(self, vm: Any, input_count: int, weights: Any) -> None:
        self._vm, self.main = vm, vm["main"]
        self.buffers: list[Array | None] = [None] * input_count
        self.arguments: list[Any] = [*self.buffers, weights]

    def place(self, position: int, array: Array) -> Any:
        """A TVM tensor with the array's elements: the array itself if it is large and kernels can read it."""
        if array.nbytes > _ALWAYS_COPY_BYTES and array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
            return wrap(array)
        buffer = self.buffers[position]
        if buffer is None or buffer.shape != array.shape:
            buffer = _aligned_empty(array.shape, array.dtype)
            self.buffers[position] = None  # keeps the two lists in step if an interrupt comes between these lines
            self.arguments[position] = wrap(buffer)
            self.buffers[position] = buffer
        buffer[...] = array
        return self.arguments[position]


def _aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


class _Writable:
    """DLPack refuses read-only arrays. Kernels never write to their inputs, so this presents one as writable."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False), "strides": None}


def wrap(array: Array) -> Any:
    """A TVM tensor over the memory of a contiguous array."""
    return tvm_ffi.from_dlpack(array if array.flags.writeable else np.asarray(_Writable(array)))

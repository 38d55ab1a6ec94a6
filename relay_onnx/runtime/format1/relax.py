"""Running a Relax executable on a CPU, with TVM's runtime library alone."""

import bisect
import ctypes
import importlib.metadata
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi

from relay_onnx.elements import Array
from relay_onnx.errors import InputError, LibraryError
from relay_onnx.runtime.description import Description
from relay_onnx.runtime.header import ALIGNMENT
from relay_onnx.runtime.installed import tvm_folder
from relay_onnx.runtime.memory import ALWAYS_COPY_BYTES, aligned_empty, array_at
from relay_onnx.runtime.private_copy import HIDDEN
from relay_onnx.runtime.tvm_pool import use_tvm_pool

_RUNTIME = ctypes.CDLL(str(next(tvm_folder().glob("lib/*tvm_runtime.[sd]*"))), ctypes.RTLD_GLOBAL)

_CPU = 1
_POOLED_ALLOCATOR = 2

_element = tvm_ffi.get_global_func("ffi.ArrayGetItem")
_element.release_gil = False
_empty_pool = tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")


def load_module(path: str) -> Any:
    module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
    if not module.implements_function("vm_load_executable"):
        raise LibraryError(HIDDEN)
    return module


def tvm_version() -> str:
    return importlib.metadata.version("apache-tvm")


def new_vm(module: Any) -> Any:
    vm = module["vm_load_executable"]()
    vm["vm_initialization"](_CPU, 0, _POOLED_ALLOCATOR)
    return vm


def wrap(array: Array) -> Any:
    """A TVM tensor over a contiguous array. Kernels never write to their inputs, but DLPack wants them writable."""
    view = array_at(array.ctypes.data, array.shape, array.dtype, array)
    # TVM's kernels check the strides even of an empty array, to which NumPy gives others.
    strides = [math.prod(array.shape[axis + 1 :]) * array.itemsize for axis in range(array.ndim)]
    return tvm_ffi.from_dlpack(view if array.size else np.lib.stride_tricks.as_strided(view, strides=strides))


class RelaxEngine:
    """See `model.Engine`. A VM runs one call at a time, so there are as many as there have been callers at once.

    A module with our kernels takes its weights as a last argument, and has its own threads. One that TVM has built
    has neither.
    """

    def __init__(self, module: Any, description: Description, threads: int, weights: Sequence[Array]) -> None:
        self._module = module
        self._threads = threads
        self._weights = [tvm_ffi.Array([wrap(weight) for weight in weights])] if weights else []
        self._weight_spans = sorted((x.ctypes.data, x.ctypes.data + x.nbytes) for x in weights if x.size)
        self._input_count = len(description.signature.input_tensors)
        self._output_positions = range(len(description.signature.output_tensors))
        if weights:
            module.get_function("use_threads", query_imports=True)(threads)
        self._idle = [self._new_caller()]
        # TVM's allocator is global, and would keep this model's working memory for ever.
        weakref.finalize(self, _empty_pool).atexit = False

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = self._new_caller()
        try:
            if not self._weights:
                use_tvm_pool(self._threads, tvm_ffi.get_global_func)
            results = caller.main(*map(caller.place, range(len(inputs)), inputs), *self._weights)
            outputs: list[Array] = []
            for position in self._output_positions:
                output = np.from_dlpack(results if isinstance(results, tvm_ffi.Tensor) else _element(results, position))
                is_own = output.nbytes > ALWAYS_COPY_BYTES and self._is_own(output, [*inputs, *outputs], caller)
                outputs.append(output if is_own else output.copy())
            return outputs
        except ValueError as error:
            raise InputError(str(error)) from None
        except (AssertionError, MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                raise InputError("there is not enough memory to run the model on these inputs") from None
            raise InputError(f"the model failed on these inputs: {error}") from error
        finally:
            self._idle.append(caller)

    def _new_caller(self) -> "_Caller":
        return _Caller(new_vm(self._module), self._input_count)

    def _is_own(self, output: Array, others: list[Array], caller: "_Caller") -> bool:
        """An output may be an input, a weight or another output under a new name."""
        start = output.ctypes.data
        position = bisect.bisect_right(self._weight_spans, start, key=lambda span: span[0])
        others += [buffer for buffer, _ in filter(None, caller.buffers)]
        return (
            output.flags.writeable
            and bool(self._weights)  # or else where they are is not known
            and not (position and start < self._weight_spans[position - 1][1])
            and not any(np.may_share_memory(output, other) for other in others)
        )


start = RelaxEngine


class _Caller:
    """One VM, with the aligned buffers into which it copies its inputs."""

    def __init__(self, vm: Any, input_count: int) -> None:
        self._vm = vm
        self.main = vm["main"]
        self.buffers: list[tuple[Array, Any] | None] = [None] * input_count

    def place(self, position: int, array: Array) -> Any:
        """A TVM tensor with the array's elements: the array itself if it is large and kernels can read it."""
        if array.nbytes > ALWAYS_COPY_BYTES and array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
            return wrap(array)
        kept = self.buffers[position]
        if kept is None or kept[0].shape != array.shape:
            buffer = aligned_empty(array.shape, array.dtype)
            kept = self.buffers[position] = buffer, wrap(buffer)
        kept[0][...] = array
        return kept[1]

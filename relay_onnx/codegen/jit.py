"""Running a program where no library can be linked. TVM compiles it in memory, and Python stands in for the runtime."""

import ctypes
import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from relay_onnx.codegen import calls, tir
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.functions import compile_functions, prim_func
from relay_onnx.codegen.terms import Term, int32
from relay_onnx.core.dtypes import INT32, INT64, UINT8, UINT64
from relay_onnx.elements import Array, dtype_named, storage
from relay_onnx.errors import InputError
from relay_onnx.runtime import containers
from relay_onnx.runtime.header import ALIGNMENT
from relay_onnx.runtime.memory import aligned_empty
from relay_onnx.runtime.tvm_pool import use_tvm_pool
from relay_onnx.signature import Signature

_SERVICES = {
    "allocate": ["int64", "int32", "handle"],
    "retain": ["handle"],
    "release": ["handle"],
    "save_rows": ["handle", "handle", "int64", "int64"],
    "extend": ["handle", "handle", "int64", "handle", "int64", "int32", "handle"],
    "entropy": ["handle", "int64"],
    "read_clock": ["handle"],
    "refuse": ["handle", "handle"],
}
"""What the program calls, with the types of the arguments after the context."""

# From TVM's FFI.
_INTEGER = 1
_PACKED_CALL = 1


class JitEngine:
    """See `model.Engine`. The context is a function of TVM's FFI, which leads to a `_Services`."""

    def __init__(
        self, functions: dict[Any, Any], program: str, host: Any, signature: Signature, weights: Array, threads: int
    ) -> None:
        main = next(variable for variable in functions if variable.name_hint == program)
        added = {f"relay_onnx_{name}": _forwarder(name) for name in _SERVICES} | {"run": _packed_entry(main)}
        self._module = compile_functions(functions | {tvm.ir.GlobalVar(name): f for name, f in added.items()}, host)
        self._main = self._module["run"]
        self._signature = signature
        self._weights = weights
        self._threads = threads

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        run = _Services()
        ports = self._signature.output_tensors
        handles = np.array([*map(run.place, inputs), *[0] * len(ports)], np.uint64)
        given_sizes = [size for x in inputs for size in x.shape]
        sizes = np.array(given_sizes + [0] * sum(len(port.shape) for port in ports), np.int64)
        use_tvm_pool(self._threads, tvm_ffi.get_global_func)
        self._main(tvm_ffi.convert(run.serve), handles.ctypes.data, sizes.ctypes.data, self._weights.ctypes.data)
        if run.failure:
            raise InputError(run.failure)
        remaining = iter(sizes[len(given_sizes) :].tolist())
        outputs = []
        for port, handle in zip(ports, handles[len(inputs) :].tolist(), strict=True):
            shape = tuple(itertools.islice(remaining, len(port.shape)))
            outputs.append(np.ndarray(shape, storage(dtype_named(port.dtype)), run.blocks[handle].data).copy())
        return list(containers.squeeze(outputs, self._signature.squeezed))


class _PythonBlock:
    def __init__(self, size: int) -> None:
        self.data = aligned_empty((size + ALIGNMENT,), UINT8)
        self.head = ctypes.c_void_p(self.data.ctypes.data)
        self.references = 1


class _Services:
    """The services, for one run."""

    def __init__(self) -> None:
        self.blocks: dict[int, _PythonBlock] = {}
        self.failure = ""

    def serve(self, service: int, *arguments: int) -> int:
        return int(getattr(self, list(_SERVICES)[service])(*arguments) or 0)

    def place(self, x: Array) -> int:
        handle = self._new_block(x.nbytes)
        if not handle:
            raise InputError(self.failure)
        np.ndarray(x.shape, x.dtype, self.blocks[handle].data)[...] = x
        return handle

    def allocate(self, size: int, _is_fixed: int, result: int) -> bool:
        handle = ctypes.c_uint64.from_address(result).value = self._new_block(size)
        return not handle

    def _new_block(self, size: int) -> int:
        try:
            block = _PythonBlock(size)
        except MemoryError:
            self.failure = "there is not enough memory to run the model on these inputs"
            return 0
        self.blocks[ctypes.addressof(block.head)] = block
        return ctypes.addressof(block.head)

    def retain(self, handle: int) -> None:
        self.blocks[handle].references += 1

    def release(self, handle: int) -> None:
        self.blocks[handle].references -= 1
        if not self.blocks[handle].references:
            del self.blocks[handle]

    def save_rows(self, *_: int) -> None:
        """Every block here is a copy, so a run that fails has nothing to restore."""

    def extend(
        self, _old: int, head: int, head_size: int, tail: int, tail_size: int, is_fixed: int, result: int
    ) -> bool:
        if self.allocate(head_size + tail_size, is_fixed, result):
            return True
        start = self.blocks[ctypes.c_uint64.from_address(result).value].data.ctypes.data
        ctypes.memmove(start, head, head_size)
        ctypes.memmove(start + head_size, tail, tail_size)
        return False

    def entropy(self, memory: int, size: int) -> None:
        ctypes.memmove(memory, os.urandom(size), size)

    def read_clock(self, result: int) -> None:
        ctypes.c_int64.from_address(result).value = time.monotonic_ns()

    def refuse(self, text: int, sizes: int) -> None:
        template = ctypes.string_at(text).decode(errors="replace")
        count = template.replace("%%", "").count("%d")
        self.failure = template % tuple((ctypes.c_int64 * count).from_address(sizes))


def _forwarder(name: str) -> Any:
    code = Code()
    params = [tir.variable("argument", kind) for kind in _SERVICES[name]]
    words = [int32(list(_SERVICES).index(name))]
    words += [tir.as_number(x) if tir.type_name_of(x) == "handle" else x for x in params]
    packed = code.local(2 * len(words) + 2, INT64)
    for position, word in enumerate([*words, int32(0)]):  # the last is the result
        packed[2 * position] = _INTEGER
        packed[2 * position + 1] = Term(code, tir.Cast("int64", word), INT64)
    arguments = packed.address(), int32(len(words)), packed.address(2 * len(words))
    code.let(tir.call_extern("int32", "TVMFFIFunctionCall", code.context, *arguments), INT32)
    calls.give_up_if(code, ~packed[2 * len(words) + 1].equals(0))
    return prim_func(params, code, global_symbol=f"relay_onnx_{name}")


def _packed_entry(main: Any) -> Any:
    """It takes the context and the program's other arguments as addresses. A failure is known to the `_Services`."""
    code = Code()
    params = [tir.variable("parameter", kind) for kind in ("handle", "int32", "handle")]
    words = code.memory(params[0], UINT64)
    arguments = [tir.as_address(words[2 * position + 1].expr) for position in range(4)]
    code.let(tir.call(main, arguments), INT32)
    return prim_func(params, code, calling_conv=_PACKED_CALL, global_symbol="__tvm_ffi_run")

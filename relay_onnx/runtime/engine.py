"""Running a model through the runtime that is inside its library."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_onnx.elements import Array, DType, dtype_named, storage
from relay_onnx.errors import Error, InputError, LibraryError
from relay_onnx.runtime import gpu
from relay_onnx.runtime.entry import Call, Cause, Entry, Failure, StateEntry, Tensor
from relay_onnx.runtime.gpu import GpuTensor
from relay_onnx.runtime.memory import ALWAYS_COPY_BYTES, aligned_empty, array_at
from relay_onnx.runtime.private_copy import HIDDEN, Pieces, private_copy, unload
from relay_onnx.signature import Signature

_MOST_READERS = 64


class LoadedCode:
    """It stays loaded for as long as this lives."""

    def __init__(self, pieces: Pieces, what: str) -> None:
        with private_copy(pieces, what) as path:
            library = ctypes.CDLL(path)
            weakref.finalize(self, unload, library).atexit = False
            try:
                self.entry = Entry.in_dll(library, "relay_onnx_entry")
            except ValueError:
                raise LibraryError(HIDDEN) from None
        self._library = library

    @property
    def states(self) -> StateEntry:
        return StateEntry.in_dll(self._library, "relay_onnx_state_entry")


class NativeEngine:
    """See `model.Engine`. There are as many contexts as there have been callers at once."""

    def __init__(
        self, code: LoadedCode, weights: memoryview, signature: Signature, target: Mapping[str, Any], threads: int
    ) -> None:
        card = gpu.require() if target["kind"] == "cuda" else None
        block = np.frombuffer(weights, np.uint8)
        failure = Failure()
        handle = code.entry.create(block.ctypes.data, threads, failure)
        if not handle:
            raise LibraryError(gpu.why_not(card, target["arch"], str(failure)) if card else str(failure))
        self._first = _Context(code, handle, block, signature, has_gpu=card is not None)
        self._idle = [self._first]
        self.code = code

    @contextlib.contextmanager
    def context(self) -> Iterator[_Context]:
        """One for this caller alone. `__call__` does the same in less time."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._first.share()
        try:
            yield context
        finally:
            self._idle.append(context)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._first.share()
        try:
            return context.run(inputs)
        finally:
            self._idle.append(context)


class NativeStore:
    """See `state.Store`. The tensors stay in the library's runtime, on its device."""

    def __init__(self, engine: NativeEngine, signature: Signature) -> None:
        self._engine = engine
        self._entry = engine.code.states
        self._dtypes = [storage(dtype_named(port.dtype)) for port in signature.state_ports]

    def new(self, given: Mapping[int, Array]) -> _NativeState:
        with self._engine.context() as context:
            state = _NativeState(context)
            for place, x in given.items():
                tensor = Tensor()
                _alive = (slot := _Input(tensor, x.ndim)), slot.place(x, may_keep=False)
                _succeed(self._entry.set(context.handle, state.handle, place, tensor))
        return state

    def copy(self, held: _NativeState) -> _NativeState:
        with self._engine.context() as context:
            state = _NativeState(context)
            _succeed(self._entry.copy(context.handle, state.handle, held.handle))
        return state

    def read(self, held: _NativeState) -> dict[int, Array]:
        arrays = {}
        tensor = Tensor()
        with self._engine.context() as context:
            for place, dtype in enumerate(self._dtypes):
                _succeed(self._entry.get(context.handle, held.handle, place, tensor))
                if tensor.data:
                    arrays[place] = array_at(tensor.data, tensor.shape[: tensor.rank], dtype).copy()
        return arrays

    def run(self, inputs: Sequence[Any], held: _NativeState) -> list[Any]:
        with self._engine.context() as context:
            return context.run(inputs, held.handle)


class _NativeState:
    def __init__(self, context: _Context) -> None:
        self.handle: int = context.code.states.create(context.handle)
        if not self.handle:
            raise InputError("there is not enough memory for another state")
        weakref.finalize(self, _destroy_state, context.code, self.handle).atexit = False


class _Input:
    """One of a call's tensors. A small array is copied to a buffer, so that the next of its shape changes nothing."""

    def __init__(self, tensor: Tensor, rank: int) -> None:
        self._tensor = tensor
        self._sizes = (ctypes.c_int64 * rank)()
        self.buffer: Array | None = None
        self._room = aligned_empty((0,), np.dtype(np.uint8))
        self._room_address: int = self._room.ctypes.data
        tensor.rank = rank
        tensor.shape = self._sizes

    def place(self, x: Array | GpuTensor, may_keep: bool) -> object:
        """Gives what has to stay alive during the call."""
        self.buffer = None
        if isinstance(x, GpuTensor):
            self._describe(x, x.address)
            return x
        if may_keep and x.nbytes <= ALWAYS_COPY_BYTES:
            if x.nbytes > self._room.nbytes:
                self._room = aligned_empty((2 * x.nbytes,), self._room.dtype)
                self._room_address = self._room.ctypes.data
            buffer = np.ndarray(x.shape, x.dtype, self._room)
            buffer[...] = x
            self._describe(x, self._room_address)
            self.buffer = buffer
            return buffer
        contiguous = np.ascontiguousarray(x)
        self._describe(x, contiguous.ctypes.data)
        return contiguous

    def _describe(self, x: Array | GpuTensor, address: int) -> None:
        self._tensor.data = address
        self._tensor.size = x.nbytes
        self._sizes[:] = list(x.shape)


class _Output(NamedTuple):
    position: int
    address: int
    shape: Sequence[int]
    dtype: DType


class _Context:
    def __init__(self, code: LoadedCode, handle: int, weights: Array, signature: Signature, has_gpu: bool) -> None:
        self.code = code
        self.returned: list[int] = []
        """Blocks that were lent. Any thread may add one, and the next run takes them back."""
        weakref.finalize(self, _destroy, code, handle, self.returned, weights).atexit = False
        self.handle = ctypes.c_void_p(handle)
        self._weights = weights
        self._signature = signature
        self._has_gpu = has_gpu
        self._run = code.states.run if signature.state else code.entry.run

        self._visible = signature.visible()
        inputs = self._visible.input_tensors
        outputs = self._visible.output_tensors
        given = (Tensor * len(inputs))()
        self._inputs = [_Input(tensor, len(port.shape)) for tensor, port in zip(given, inputs, strict=True)]
        self._numbered_inputs = list(enumerate(self._inputs))
        self._results = (Tensor * len(outputs))()
        self._dtypes = [storage(dtype_named(port.dtype)) for port in outputs]
        self._first_output = len(signature.input_tensors)
        self._is_on_gpu = (ctypes.c_bool * (self._first_output + len(outputs)))()
        self._call = Call(given, self._results, self._is_on_gpu)
        self._call_address = ctypes.c_void_p(ctypes.addressof(self._call))

        self._axis_count = sum(len(port.shape) for port in outputs)
        self._results_view = memoryview(self._results).cast("B")
        self._shapes = memoryview(b"")
        self._last_results = b""
        self._readers: list[Array | _Output] = []
        """For the last results: an array to copy, or what to borrow."""
        self._earlier_readers: dict[bytes, list[Array | _Output]] = {}
        """The sizes of results may change with each run, as those of strings do, and still come from a few."""

    def share(self) -> _Context:
        handle = self.code.entry.share(self.handle)
        if not handle:
            raise InputError("there is not enough memory for another caller of the model")
        return _Context(self.code, handle, self._weights, self._signature, self._has_gpu)

    def run(self, inputs: Sequence[Any], *state: int) -> list[Any]:
        while self.returned:
            self.code.entry.take_back(self.handle, self.returned.pop())
        placed = []
        for position, slot in self._numbered_inputs:  # `zip` would cost a twentieth of the smallest run
            x = inputs[position]
            buffer = slot.buffer
            if buffer is not None and buffer.shape == x.shape:
                buffer[...] = x
            else:
                placed.append(slot.place(x, may_keep=not self._has_gpu))
        if self._has_gpu:
            self._choose_sides(inputs)
        if failure := self._run(self.handle, self._call_address, *state):
            raise _error(Failure.from_address(failure))
        if self._has_gpu or self._results_view.tobytes() + self._shapes.tobytes() != self._last_results:
            self._read_results()
        outputs = []
        for reader in self._readers:  # a comprehension costs a call before Python 3.12
            outputs.append(self._borrow(reader) if type(reader) is _Output else reader.copy())  # type: ignore[union-attr]
        return outputs

    def _choose_sides(self, inputs: Sequence[Any]) -> None:
        are_there = [isinstance(x, GpuTensor) for x in inputs]
        stays = any(are_there)
        self._is_on_gpu[: len(inputs)] = [*are_there]
        self._is_on_gpu[self._first_output :] = [stays and may_stay for may_stay in gpu.may_stay(self._visible)]

    def _read_results(self) -> None:
        results = self._results_view.tobytes() + self._shapes.tobytes()
        if results in self._earlier_readers and not self._has_gpu:
            self._readers = self._earlier_readers[results]
            self._last_results = results
            return
        self._last_results = b""
        self._readers = []
        for position, (tensor, dtype) in enumerate(zip(self._results, self._dtypes, strict=True)):
            shape = tensor.shape[: tensor.rank]
            is_copied = tensor.size <= ALWAYS_COPY_BYTES and not self._is_on_gpu[self._first_output + position]
            output = array_at(tensor.data, shape, dtype) if is_copied else _Output(position, tensor.data, shape, dtype)
            self._readers.append(output)
        if self._axis_count:
            first_size = ctypes.addressof(self._results[0].shape.contents)
            self._shapes = memoryview((ctypes.c_int64 * self._axis_count).from_address(first_size))
        self._last_results = self._results_view.tobytes() + self._shapes.tobytes()
        if len(self._earlier_readers) >= _MOST_READERS:
            self._earlier_readers.clear()
        self._earlier_readers[self._last_results] = self._readers

    def _borrow(self, output: _Output) -> Array | GpuTensor:
        loan = _Loan(self, self.code.entry.lend(self.handle, output.position))
        wrap = GpuTensor if self._is_on_gpu[self._first_output + output.position] else array_at
        return wrap(output.address, output.shape, output.dtype, loan)


class _Loan:
    """The memory of an output, which may outlive its model."""

    def __init__(self, context: _Context, block: int) -> None:
        self._context = weakref.ref(context)
        self._code = context.code
        self._block = block

    def __del__(self) -> None:
        if context := self._context():
            context.returned.append(self._block)
        else:
            self._code.entry.take_back(None, self._block)


def _destroy(code: LoadedCode, handle: int, returned: list[int], _weights: Array) -> None:
    for block in returned:
        code.entry.take_back(handle, block)
    code.entry.destroy(handle)


def _destroy_state(code: LoadedCode, handle: int) -> None:
    code.states.destroy(handle)


def _succeed(failure: int | None) -> None:
    if failure:
        raise _error(Failure.from_address(failure))


def _error(failure: Failure) -> Error:
    if failure.cause == Cause.GPU_FAULT:
        return LibraryError(f"the model failed on the GPU: {failure}")
    return InputError(str(failure))

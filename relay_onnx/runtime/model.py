"""A compiled model."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeAlias

from relay_onnx.elements import dtype_named, is_emulated
from relay_onnx.errors import InputError
from relay_onnx.runtime import containers
from relay_onnx.runtime.engine import NativeEngine, NativeStore
from relay_onnx.runtime.inputs import InputChecker, checked_array
from relay_onnx.runtime.paths import as_path
from relay_onnx.runtime.state import FedBack, State, Store, run_with_state
from relay_onnx.runtime.threads import thread_count
from relay_onnx.signature import Port, Signature

Engine: TypeAlias = Callable[[Sequence[Any]], list[Any]]
"""Runs on the flat tensors of a signature, in their storage dtypes. Several threads may call it at once.

The inputs have been checked, but may be strided, unaligned, read-only or empty. The outputs are squeezed and writable,
and share memory with nothing. A failed run-time check raises InputError.
"""


class Executable(Protocol):
    """What a build has just made, or a library."""

    @property
    def signature(self) -> Signature: ...

    @property
    def takes_gpu_tensors(self) -> bool: ...

    def start(self, threads: int) -> Engine: ...

    def export(self, path: Path, cc: str | os.PathLike[str] | None) -> None: ...


class Model:
    """What `compile`, `build` and `load` return. It may be shared between threads, and used after a fork."""

    def __init__(self, executable: Executable, threads: int | None = None) -> None:
        signature = executable.signature.visible()
        self.inputs: tuple[Port, ...] = signature.inputs
        self.outputs: tuple[Port, ...] = signature.outputs
        self.metadata: dict[str, str] = dict(signature.metadata)
        self._executable = executable
        self._threads = thread_count(threads)
        # Python calls a bound method faster than it calls an object, which shows on the smallest models.
        self._check = InputChecker(signature, on_gpu=executable.takes_gpu_tensors).__call__
        self._engine: Engine | None = _without_state if executable.signature.state else None
        self._stores: list[Store] = []
        """Threads may start the model together, and then all use the first."""
        self._dtypes = [dtype_named(tensor.dtype) for tensor in signature.output_tensors]
        self._has_emulated_outputs = any(map(is_emulated, self._dtypes))
        self._outputs_are_plain = all(port.is_plain for port in self.outputs) and not self._has_emulated_outputs

    def run(self, inputs: Mapping[str, Any], state: State | None = None) -> list[Any]:
        """The outputs in the graph's order, as NumPy arrays that belong to the caller.

        Strings are an array of objects, a sequence is a list, a map is a dict, and an absent optional is None. A model
        for CUDA also takes tensors that are on the GPU, through DLPack, and then leaves its outputs there. A model
        that was built with `state` needs one from `new_state`, which the run advances unless it fails.
        """
        arrays = self._check(inputs)
        results = (
            (self._engine or start(self))(arrays) if state is None else run_with_state(_store(self), arrays, state)
        )
        if self._outputs_are_plain:
            return results
        if self._has_emulated_outputs:
            results = [x.view(dtype) for x, dtype in zip(results, self._dtypes, strict=True)]
        return containers.unpack(self.outputs, results)

    def new_state(self, given: Mapping[str, Any] | None = None) -> State:
        """Zeros, with the dim that grows empty, or copies of the arrays that are given by their inputs' names."""
        store = _store(self)
        signature = self._executable.signature
        places = {port.name: place for place, port in enumerate(signature.state_ports)}
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise InputError(f"pass a state's arrays as a dict keyed by name, not as {type(given).__name__}")
        for name in given.keys() - places.keys():
            raise InputError(f"the state has no tensor {name!r}; it has {', '.join(map(repr, places))}")
        ports = signature.state_ports
        arrays = {places[name]: checked_array(x, ports[places[name]]) for name, x in given.items()}
        return State(store, signature, store.new(arrays))

    def export(self, path: str | os.PathLike[str], *, cc: str | os.PathLike[str] | None = None) -> None:
        """Write a shared library for `load` or the C interface. `cc` names the C compiler that links it."""
        self._executable.export(as_path(path), cc)

    def __repr__(self) -> str:
        inputs = ", ".join(repr(port.name) for port in self.inputs)
        outputs = ", ".join(repr(port.name) for port in self.outputs)
        return f"<relay_onnx.Model ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> NoReturn:
        raise InputError("a Model cannot be pickled or copied; export it, and load the library where it is needed")


def start(model: Model) -> Engine:
    """A compiled model starts at its first run: it may be meant only for export, or for another machine."""
    engine = model._executable.start(model._threads)
    signature = model._executable.signature
    if signature.state:
        store = NativeStore(engine, signature) if isinstance(engine, NativeEngine) else FedBack(engine, signature)
        model._stores.append(store)
    else:
        model._engine = engine.__call__  # type: ignore[operator]
    return engine


def _store(model: Model) -> Store:
    if not model._executable.signature.state:
        raise InputError('the model has no state; compile it with state="auto", or with the pairs of its ports')
    if not model._stores:
        start(model)
    return model._stores[0]


def _without_state(_inputs: Sequence[Any]) -> NoReturn:
    raise InputError("the model carries a state; make one with new_state(), and run it with state=")


def executable_of(model: Model) -> Executable:
    return model._executable


def signature_of(model: Model) -> Signature:
    return model._executable.signature.visible()


def with_threads(model: Model, threads: int | None) -> Model:
    return Model(model._executable, threads)

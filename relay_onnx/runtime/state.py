"""State: the outputs that a model feeds back to its inputs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from relay_onnx.elements import Array, dtype_named, storage
from relay_onnx.errors import InputError
from relay_onnx.runtime.inputs import check_shapes
from relay_onnx.signature import FIXED, Signature


class Store(Protocol):
    """An engine's side of states. Arrays have their storage dtypes, and go by their place in `Signature.state`."""

    def new(self, given: Mapping[int, Array]) -> Any: ...

    def copy(self, held: Any) -> Any: ...

    def read(self, held: Any) -> dict[int, Array]:
        """Without those that have been neither given nor computed."""

    def run(self, inputs: Sequence[Any], held: Any) -> list[Any]:
        """As an engine does, on the ports that are not state."""


class State:
    """What a model carries from one run to the next. `Model.new_state` makes one. Its runs take turns."""

    def __init__(self, store: Store, signature: Signature, held: Any) -> None:
        self._store = store
        self._signature = signature
        self._held = held
        self._lock = threading.Lock()

    def copy(self) -> State:
        """One that goes its own way from here."""
        with self._lock:
            return State(self._store, self._signature, self._store.copy(self._held))

    def to_dict(self) -> dict[str, Array]:
        """Copies of its tensors, as `Model.new_state` takes them. A new state has only those that it was given."""
        with self._lock:
            arrays = self._store.read(self._held)
        ports = self._signature.state_ports
        return {ports[place].name: arrays[place].view(dtype_named(ports[place].dtype)) for place in sorted(arrays)}

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, _memo: object) -> State:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise InputError("a State cannot be pickled; pickle its to_dict(), and give that to new_state")

    def __repr__(self) -> str:
        return f"<relay_onnx.State of {len(self._signature.state)} tensors>"


def run_with_state(store: Store, inputs: Sequence[Any], state: object) -> list[Any]:
    if not isinstance(state, State):
        raise InputError(f"`state` must come from the model's new_state(), and not be a {type(state).__name__}")
    if state._store is not store:
        raise InputError("the state belongs to another model; to move it, pass its to_dict() to new_state")
    with state._lock:
        return store.run(inputs, state._held)


def initial_tensor(signature: Signature, place: int, shapes: Mapping[int, Sequence[int]]) -> Array:
    """What a new state holds, given the shapes of the other input tensors by position. Its axes are as stored."""
    feedback = signature.state[place]
    shape = [size if source == FIXED else shapes[source][size] for source, size in feedback.initial]
    return np.zeros(shape, storage(dtype_named(signature.input_tensors[feedback.input].dtype)))


class FedBack:
    """A `Store` for an engine that is not a library's own runtime. It hands the arrays back in, as a caller could."""

    def __init__(self, engine: Callable[[Sequence[Any]], list[Any]], signature: Signature) -> None:
        self._engine = engine
        self._signature = signature

    def new(self, given: Mapping[int, Array]) -> dict[int, Array]:
        return {place: self._moved(x, self._signature.state[place].axis, 0) for place, x in given.items()}

    def copy(self, held: dict[int, Array]) -> dict[int, Array]:
        return dict(held)

    def read(self, held: dict[int, Array]) -> dict[int, Array]:
        return {place: self._moved(x, 0, self._signature.state[place].axis) for place, x in held.items()}

    def run(self, inputs: Sequence[Any], held: dict[int, Array]) -> list[Any]:
        signature = self._signature
        tensors = dict(zip(signature.visible_inputs, inputs, strict=True))
        shapes = {position: x.shape for position, x in tensors.items()}
        for place, feedback in enumerate(signature.state):
            tensors[feedback.input] = held[place] if place in held else initial_tensor(signature, place, shapes)
        ordered = [tensors[position] for position in sorted(tensors)]
        check_shapes(ordered, signature.input_tensors, signature.untied)
        outputs = self._engine(ordered)
        held |= {place: outputs[feedback.output] for place, feedback in enumerate(signature.state)}
        return [outputs[position] for position in signature.visible_outputs]

    @staticmethod
    def _moved(x: Array, source: int, destination: int) -> Array:
        return (x if source == destination else np.moveaxis(x, source, destination)).copy()

"""A model's inputs and outputs as its user sees them. The signature travels with the module and the library."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar

from relay_onnx.elements import name_of

T = TypeVar("T")

ATTRIBUTE = "relay_onnx.signature"
"""The module attribute that holds `Signature.to_json()`."""

MAX_SIZE = 2**31 - 1
"""The largest value of an open dim. Exporters write this, or more, for "to the end"."""

Kind: TypeAlias = Literal["tensor", "sequence", "optional", "optional_sequence", "map", "map_sequence"]

ANY_RANK = ("...",)
"""The shape of a sequence or an optional whose tensors may have any rank."""

NO_DIM = -1
"""What a sequence's table holds past the last dim of an element."""

UNNAMED = {"None", "*"}
"""What exporters write for a dim that has no name."""

FIXED = -1

Axis: TypeAlias = tuple[int, int]
"""A place in `input_tensors` and one of its axes, or FIXED and a size."""


@dataclass(frozen=True)
class Port:
    """One input or output. Its shape holds an int for each fixed dim and a str for each open one.

    For a sequence or an optional, the dtype and the shape are those of the tensors within. For maps they are those of
    all the values: a vector for one map, and a row for each of a sequence.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    kind: Kind = "tensor"
    key_dtype: str | None = None
    """Of maps."""

    @staticmethod
    def of(name: str, tensor: Any) -> Port:
        """For anything with a NumPy dtype, and a shape of integers and dims."""
        shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in tensor.shape)
        return Port(name, name_of(tensor.dtype), shape)

    @property
    def is_plain(self) -> bool:
        """Whether compiled code takes or gives it as one tensor."""
        return self.kind == "tensor" and self.dtype != "string"

    @property
    def tensors(self) -> tuple[Port, ...]:
        """The tensors that carry this port into or out of compiled code.

        Strings are their `offsets` into `bytes`, which has them end to end in UTF-8, each with a NUL after it.
        """
        return tuple(tensor for part in self.parts for tensor in part._as_numbers())

    def _as_numbers(self) -> tuple[Port, ...]:
        if self.is_plain:
            return (self,)
        offsets = Port(f"{self.name}.offsets", "int64", self.shape)
        return offsets, Port(f"{self.name}.bytes", "uint8", (f"{self.name}.size",))

    @property
    def parts(self) -> tuple[Port, ...]:
        """The tensors, of numbers or of strings, that this port is made of.

        A sequence is its elements' `data`, end to end, and a `table` with a row for each: its size, then its dims.
        An optional puts the flag `present` before those two. An optional tensor is a sequence of at most one.
        Maps are their `keys`, which those of a sequence share, and their `values`.
        """
        if self.kind == "tensor":
            return (self,)
        if self.key_dtype:
            keys = Port(f"{self.name}.keys", self.key_dtype, self.shape[-1:])
            return keys, Port(f"{self.name}.values", self.dtype, self.shape)
        width = f"{self.name}.width" if self.shape == ANY_RANK else 1 + len(self.shape)
        data = Port(f"{self.name}.data", self.dtype, (f"{self.name}.size",))
        table = Port(f"{self.name}.table", "int64", (f"{self.name}.length", width))
        return (data, table) if self.kind == "sequence" else (Port(f"{self.name}.present", "bool", ()), data, table)


@dataclass(frozen=True)
class Feedback:
    """One tensor of a state: a place in `input_tensors`, and the place in `output_tensors` that is fed back to it."""

    input: int
    output: int
    initial: tuple[Axis, ...]
    """Where each dim of a new state has its size from."""
    axis: int = 0
    """The axis of the model's own ports that has been moved to the front, in these and in `initial`."""

    @staticmethod
    def from_fields(fields: Any) -> Feedback:
        return Feedback(**fields | {"initial": tuple(map(tuple, fields["initial"]))})


def _moved(items: tuple[T, ...], source: int, destination: int) -> tuple[T, ...]:
    moved = list(items)
    if moved:
        moved.insert(destination, moved.pop(source))
    return tuple(moved)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    params: tuple[Port, ...] = ()
    """The weights that were left unfrozen. They follow the inputs among the main function's parameters."""
    source_sha256: str = ""
    """The hash of the ONNX model that was imported."""
    untied: tuple[tuple[int, int], ...] = ()
    """Inputs' dims of one name must agree, except these: a place in `input_tensors`, and an axis."""
    squeezed: tuple[tuple[int, int], ...] = ()
    """The axes that are dropped from an output whenever they are 1: a place in `output_tensors`, and an axis."""
    example_sizes: tuple[tuple[str, int], ...] = ()
    """Sizes that the model accepts, for those of the inputs' open dims that cannot be 1."""
    metadata: tuple[tuple[str, str], ...] = ()
    """The model's `metadata_props`."""
    equal_axes: tuple[tuple[Axis, ...], ...] = ()
    """Groups of the inputs' open axes, perhaps with a size, that some part of the graph takes to be equal."""
    state: tuple[Feedback, ...] = ()

    @property
    def input_tensors(self) -> tuple[Port, ...]:
        """The main function's first parameters: the inputs, each spelled out as tensors of numbers."""
        return tuple(tensor for port in self.inputs for tensor in port.tensors)

    @property
    def output_tensors(self) -> tuple[Port, ...]:
        """The main function's results."""
        return tuple(tensor for port in self.outputs for tensor in port.tensors)

    @property
    def state_ports(self) -> tuple[Port, ...]:
        """The inputs that are state, as the model declares them."""
        tensors = self.input_tensors
        return tuple(replace(tensors[x.input], shape=_moved(tensors[x.input].shape, 0, x.axis)) for x in self.state)

    @property
    def visible_inputs(self) -> list[int]:
        """The places in `input_tensors` that are not state."""
        return sorted({*range(len(self.input_tensors))} - {feedback.input for feedback in self.state})

    @property
    def visible_outputs(self) -> list[int]:
        return sorted({*range(len(self.output_tensors))} - {feedback.output for feedback in self.state})

    def visible(self) -> Signature:
        """What a caller sees, who leaves the state to the model."""
        return replace(self._rearranged(self.visible_inputs, self.visible_outputs), state=()) if self.state else self

    def with_state_last(self, axes: Sequence[int]) -> tuple[Signature, list[int], list[int]]:
        """Also with these axes of the state moved to the front. Gives the old places of the inputs and outputs too."""
        inputs = [*self.visible_inputs, *(feedback.input for feedback in self.state)]
        outputs = [*self.visible_outputs, *(feedback.output for feedback in self.state)]
        state = []
        for old, axis in zip(self.state, axes, strict=True):
            initial = tuple((FIXED if place == FIXED else inputs.index(place), size) for place, size in old.initial)
            state.append(Feedback(inputs.index(old.input), outputs.index(old.output), _moved(initial, axis, 0), axis))
        moved = self._rearranged(inputs, outputs)
        count = len(state)

        def stored(ports: tuple[Port, ...]) -> tuple[Port, ...]:
            pairs = zip(ports[-count:], axes, strict=True)
            return (*ports[:-count], *(replace(port, shape=_moved(port.shape, axis, 0)) for port, axis in pairs))

        order = {x.input: _moved(tuple(range(len(x.initial))), x.axis, 0) for x in state}
        untied = [(place, order[place].index(axis) if place in order else axis) for place, axis in moved.untied]
        signature = replace(moved, inputs=stored(moved.inputs), outputs=stored(moved.outputs), untied=tuple(untied))
        return replace(signature, state=tuple(state)), inputs, outputs

    def _rearranged(self, inputs: Sequence[int], outputs: Sequence[int]) -> Signature:
        """With the tensors at these places, which hold whole ports."""

        def ports(old: Sequence[Port], places: Sequence[int]) -> tuple[Port, ...]:
            starts = itertools.accumulate((len(port.tensors) for port in old), initial=0)
            by_start = dict(zip(starts, old, strict=False))
            return tuple(by_start[place] for place in places if place in by_start)

        def marks(old: Sequence[tuple[int, int]], places: Sequence[int]) -> tuple[tuple[int, int], ...]:
            return tuple((places.index(place), axis) for place, axis in old if place in places)

        return replace(
            self,
            inputs=ports(self.inputs, inputs),
            outputs=ports(self.outputs, outputs),
            untied=marks(self.untied, inputs),
            squeezed=marks(self.squeezed, outputs),
            equal_axes=(),
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def of(module: Any) -> Signature:
        """The one that an IRModule from `from_onnx` carries."""
        return Signature.from_json(str(module.attrs[ATTRIBUTE]))

    @staticmethod
    def from_json(text: str) -> Signature:
        groups = json.loads(text)

        def ports(group: str) -> tuple[Port, ...]:
            return tuple(Port(**port | {"shape": tuple(port["shape"])}) for port in groups.get(group, ()))

        def pairs(group: str) -> Any:
            return tuple(map(tuple, groups.get(group, ())))

        return Signature(
            ports("inputs"),
            ports("outputs"),
            ports("params"),
            groups.get("source_sha256", ""),
            pairs("untied"),
            pairs("squeezed"),
            pairs("example_sizes"),
            pairs("metadata"),
            tuple(tuple(map(tuple, group)) for group in groups.get("equal_axes", ())),
        )

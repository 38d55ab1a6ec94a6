"""Compiling for the inputs of a run, where a model leaves open what the compiler has to know.

It serves interfaces that have no place for `shape` or `constants`. Until it compiles, it imports neither onnx nor TVM.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from relay_onnx.elements import Array
from relay_onnx.errors import UnsupportedError
from relay_onnx.runtime import Model
from relay_onnx.signature import Kind

if TYPE_CHECKING:
    import onnx

    from relay_onnx.importer import ModelSource

Aspect: TypeAlias = Literal["rank", "shape", "value"]
Shapes: TypeAlias = Mapping[str, tuple[int | None, ...]]

_MOST_KEPT = 16
"""How many specializations of one model stay loaded."""


class DeclaredInput(NamedTuple):
    kind: Kind
    has_rank: bool
    is_fixed: bool
    """Whether the model gives every dim."""


@dataclass(frozen=True)
class Unsettled:
    """A model does not compile until more is known."""

    reason: str
    inputs: tuple[str, ...]
    """Those whose values would settle it. If there are none, the sizes of open dims may."""


Compile: TypeAlias = Callable[[Shapes, Mapping[str, Any]], Model | Unsettled]
"""From shapes and constants, by the inputs' names."""


def declared_input(info: onnx.ValueInfoProto) -> DeclaredInput:
    from relay_onnx.importer.containers import declared_type
    from relay_onnx.importer.ports import is_fixed

    kind, tensor = declared_type(info.type, f"the input {info.name!r}")
    return DeclaredInput(kind, tensor.HasField("shape"), is_fixed(tensor))


def try_compiling(
    model: ModelSource,
    target: Any,
    shapes: Shapes,
    constants: Mapping[str, Any],
    *,
    keeps_every_case: bool = True,
    **options: Any,
) -> Model | Unsettled:
    """Without `keeps_every_case`, the code may refuse inputs that lead to unusual ranks."""
    from relay_onnx import api
    from relay_onnx.importer.forks import keeping_every_case
    from relay_onnx.importer.operands import ConstantRequired

    try:
        with keeping_every_case() if keeps_every_case else contextlib.nullcontext():
            return api.compile(model, target, shape=shapes, constants=constants, **options)
    except ConstantRequired as error:
        return Unsettled(str(error), error.inputs)


def _contents_of(value: Any) -> Hashable:
    """Of an array, a list of arrays or None."""
    if isinstance(value, list | tuple):
        return tuple(map(_contents_of, value))
    array = np.asarray(value)
    return array.dtype, array.shape, tuple(array.flat) if array.dtype.kind in "OT" else array.tobytes()


class _Specialization(NamedTuple):
    model: Model
    aspects: dict[str, Aspect]
    key: Hashable


class Specializer:
    """It takes from a run's inputs no more than the importer asks for."""

    def __init__(self, inputs: Mapping[str, DeclaredInput], compile: Compile) -> None:
        self._inputs = inputs
        self._compile = compile
        self._ranks: dict[str, Aspect] = {name: "rank" for name, declared in inputs.items() if not declared.has_rank}
        outcome = None if self._ranks else compile({}, {})
        self.general = outcome if isinstance(outcome, Model) else None
        """The model that serves all inputs, if there is one."""
        self._kept = [_Specialization(self.general, {}, ())] if self.general else []

    @property
    def latest_aspects(self) -> dict[str, Aspect]:
        return dict(self._kept[0].aspects) if self._kept else {}

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        fitting = (kept for kept in self._kept if kept.key == self._key(kept.aspects, feeds))
        if (chosen := next(fitting, None)) is None:
            chosen = self._specialize(feeds)
            self._kept = [chosen, *self._kept[: _MOST_KEPT - 1]]
        return chosen.model.run({name: x for name, x in feeds.items() if chosen.aspects.get(name) != "value"})

    def _specialize(self, feeds: Mapping[str, Any]) -> _Specialization:
        aspects = dict(self._ranks)
        while True:
            shapes = {name: self._shape(name, aspect, feeds) for name, aspect in aspects.items() if aspect != "value"}
            outcome = self._compile(
                {name: shape for name, shape in shapes.items() if shape is not None},
                {name: feeds.get(name) for name, aspect in aspects.items() if aspect == "value"},
            )
            if isinstance(outcome, Model):
                return _Specialization(outcome, aspects, self._key(aspects, feeds))
            more: dict[str, Aspect] = dict.fromkeys(outcome.inputs, "value")
            more = more or {name: "shape" for name in self._with_open_dims() if aspects.get(name) != "value"}
            if more.items() <= aspects.items():
                raise UnsupportedError(outcome.reason)
            aspects |= more

    def _with_open_dims(self) -> list[str]:
        return [name for name, declared in self._inputs.items() if declared.kind == "tensor" and not declared.is_fixed]

    def _tensors(self, name: str, feeds: Mapping[str, Any]) -> list[Array]:
        given = feeds.get(name)
        is_list = self._inputs[name].kind.endswith("sequence") and isinstance(given, list | tuple)
        return [] if given is None else [np.asarray(x) for x in (given if is_list else [given])]

    def _shape(self, name: str, aspect: Aspect, feeds: Mapping[str, Any]) -> tuple[int | None, ...] | None:
        """None for a sequence that is empty, or whose elements differ in rank."""
        shapes = {x.shape if aspect == "shape" else (None,) * x.ndim for x in self._tensors(name, feeds)}
        return shapes.pop() if len(shapes) == 1 else None

    def _key(self, aspects: Mapping[str, Aspect], feeds: Mapping[str, Any]) -> Hashable:
        return tuple(
            _contents_of(feeds.get(name)) if aspect == "value" else self._shape(name, aspect, feeds)
            for name, aspect in aspects.items()
        )

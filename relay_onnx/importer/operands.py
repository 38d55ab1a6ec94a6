"""Operands that a converter needs to know when compiling."""

from dataclasses import dataclass
from typing import Any

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import Array
from relay_onnx.core.rewrite import ancestry, force
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.assumptions import decide

_LONGEST_OPEN_SHAPE = 8


class ConstantRequired(UnsupportedError):
    """An operand must be constant and is not. Freezing the graph inputs named in `inputs` would make it so."""

    inputs: tuple[str, ...] = ()


@dataclass(eq=False, repr=False)
class InputPart(Value):
    """One of the tensors that carry a port into the graph."""

    port: str = ""


def static(value: Value, what: str) -> Array:
    """The elements of an operand that must be constant. `what` names the operand in the error."""
    array = force(value)
    if array is None:
        raise constant_required(value, what)
    return array


def constant_required(value: Value, what: str) -> ConstantRequired:
    sources = (source.port if isinstance(source, InputPart) else source.name for source in ancestry(value)[1])
    names = tuple(dict.fromkeys(filter(None, sources)))
    if names:
        freeze = ", ".join(f"{name!r}: array" for name in names)
        cause = f"the graph input {' and '.join(map(repr, names))}; freeze it with constants={{{freeze}}}"
    else:
        cause = "an open dim or a loop's state; fix open dims with `shape`"
    error = ConstantRequired(f"{what} must be known when compiling, but depends on {cause}")
    error.inputs = names
    return error


def static_scalar(value: Value, what: str) -> Any:
    array = static(value, what)
    if array.size != 1:
        raise ModelError(f"{what} must have one element, but has {array.size}")
    return array.item()


def static_dim(dim: Dim, what: str) -> int:
    if not isinstance(dim, int):
        raise ConstantRequired(f"{what} must be known when compiling, but is {dim}; fix open dims with `shape`")
    return dim


def entries(value: Value, what: str) -> list[Dim | Value]:
    """A shape-like operand, entry by entry: a dim where it is known, otherwise an int64 scalar."""
    if isinstance(value.size, int):
        return ops.entries(value)
    for length in range(_LONGEST_OPEN_SHAPE + 1):
        if decide(ops.as_truth(dims.equal(value.size, length)), f"the length of {what}"):
            return ops.entries(value.reshape(length))
    raise ModelError(f"the length of {what} is open, and then it may be at most {_LONGEST_OPEN_SHAPE}")


def sizes(value: Value, what: str) -> list[Dim]:
    """A shape given by a tensor. Entries known only at run time become new symbols."""
    return [ops.as_size(entry, f"each of {what}") for entry in entries(value, what)]


def one_of(choice: str, attribute: str, *choices: str) -> str:
    """An attribute that names one of a few modes."""
    if choice not in choices:
        raise ModelError(f"{attribute} must be one of {', '.join(choices)}, but is {choice!r}")
    return choice

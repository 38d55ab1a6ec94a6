"""The table of readers.

A reader takes a call's attributes and its operands as values. It gives None for a form that it does not know.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from relay_onnx.core import Dim, Value, ops

Reader: TypeAlias = Callable[..., Any]

READERS: dict[str, Reader] = {}


def reads(*names: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


def ints(items: Any) -> tuple[int, ...]:
    return tuple(map(int, items))


def dims_of(sizes: Value) -> list[Dim]:
    """The elements of an integer tensor. One that is not known gets a symbol."""
    return [ops.as_size(entry) if isinstance(entry, Value) else entry for entry in ops.entries(sizes)]


def dim_of(scalar: Value) -> Dim:
    return dims_of(scalar)[0]

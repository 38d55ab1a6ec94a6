"""The messages of checks, for code that can tell only which check has failed, as Relay's can.

A message is its text, or a list of text and formulas, which are worked out from the inputs' shapes after a failure.
A formula is an integer, `["input", position, axis]`, `[operation, *formulas]`, or null where only the data tells.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

StoredMessage: TypeAlias = str | list[Any]

ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
    "floordiv": lambda a, b: a // max(b, 1),
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
    "equal": lambda a, b: int(a == b),
}


def evaluate(formula: Any, shapes: Sequence[Sequence[Any]], operations: Mapping[str, Callable[..., Any]]) -> Any:
    if not isinstance(formula, list):
        return formula
    name, *operands = formula
    if name == "input":
        return shapes[operands[0]][operands[1]]
    sizes = [evaluate(operand, shapes, operations) for operand in operands]
    return None if any(size is None for size in sizes) else operations[name](*sizes)


def pieces_of(
    message: StoredMessage, shapes: Sequence[Sequence[Any]], operations: Mapping[str, Callable[..., Any]]
) -> list[Any]:
    """Its text and its sizes."""
    pieces = [message] if isinstance(message, str) else [evaluate(piece, shapes, operations) for piece in message]
    return ["?" if piece is None else piece for piece in pieces]


def spelled_out(message: StoredMessage, shapes: Sequence[Sequence[int]]) -> str:
    return "".join(map(str, pieces_of(message, shapes, ON_INTEGERS)))

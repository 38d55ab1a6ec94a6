"""The messages of checks as JSON, for code that can tell only which check has failed, as Relay's can.

A message is its text, or a list of text and formulas, which are worked out from the inputs' shapes after a failure.
A formula is an integer, `["input", position, axis]`, `[operation, *formulas]`, or null where only the data tells.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from relay_onnx.core import dims, ops
from relay_onnx.core.dims import Dim
from relay_onnx.core.graph import Graph, Node

StoredMessage: TypeAlias = str | list[Any]

_OPERATIONS: dict[str, Callable[..., Dim]] = dims.BUILDERS | {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
}


def stored_messages(graph: Graph, checks: Sequence[Node]) -> list[StoredMessage]:
    inputs = {
        dims.as_atom(size): ["input", position, axis]
        for position, value in enumerate(graph.inputs)
        for axis, size in enumerate(value.shape)
    }

    def factor(atom: dims.Atom) -> Any:
        return [atom.op, *map(formula, atom.args)] if isinstance(atom, dims.Apply) else inputs.get(atom)

    def formula(dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        return ["sum", *(["product", scale, *map(factor, monomial)] for monomial, scale in dims.ordered_terms(dim))]

    messages = ([p if isinstance(p, str) else formula(p) for p in ops.located_message(check)] for check in checks)
    return [pieces[0] if len(pieces) == 1 else pieces for pieces in messages]


def spelled_out(message: StoredMessage, shapes: Sequence[Sequence[int]]) -> str:
    def size(formula: Any) -> Dim | None:
        if not isinstance(formula, list):
            return formula  # type: ignore[no-any-return]
        name, *operands = formula
        if name == "input":
            return shapes[operands[0]][operands[1]]
        sizes = list(map(size, operands))
        return None if None in sizes else _OPERATIONS[name](*sizes)

    def text(piece: Any) -> str:
        found = piece if isinstance(piece, str) else size(piece)
        return "?" if found is None else str(found)

    return message if isinstance(message, str) else "".join(map(text, message))

"""Dims as JSON, since Relay's types cannot hold them. `runtime/format1/messages.py` describes the form."""

from collections.abc import Sequence
from typing import Any

from relay_onnx.core import Dim, Graph, Node, Shape, dims, ops
from relay_onnx.runtime.format1 import messages
from relay_onnx.runtime.format1.messages import StoredMessage

_ON_DIMS = messages.ON_INTEGERS | dims.BUILDERS


class FormulaWriter:
    """Its formulas speak of the symbols in some shapes."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._places = {
            dims.as_atom(size): ["input", position, axis]
            for position, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
        }

    def __call__(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        terms = dims.ordered_terms(dim)
        return ["sum", *(["product", scale, *map(self._factor, monomial)] for monomial, scale in terms)]

    def _factor(self, atom: dims.Atom) -> Any:
        return [atom.op, *map(self, atom.args)] if isinstance(atom, dims.Apply) else self._places.get(atom)


def read_formula(formula: Any, shapes: Sequence[Shape]) -> Dim:
    dim: Dim = messages.evaluate(formula, shapes, _ON_DIMS)
    return dim


def stored_messages(graph: Graph, checks: Sequence[Node]) -> list[StoredMessage]:
    formula = FormulaWriter([value.shape for value in graph.inputs])
    stored = ([p if isinstance(p, str) else formula(p) for p in ops.located_message(check)] for check in checks)
    return [pieces[0] if len(pieces) == 1 else pieces for pieces in stored]


def read_message(message: StoredMessage, shapes: Sequence[Shape]) -> ops.Message:
    return ops.message_of(*messages.pieces_of(message, shapes, _ON_DIMS))

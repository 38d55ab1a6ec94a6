"""Einsum, as a chain of matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import converter

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Labelled(NamedTuple):
    """A tensor with a different label on each axis. Those under an ellipsis are numbered, from the last one."""

    value: Value
    labels: list[str]

    def size(self, label: str) -> Dim:
        return self.value.shape[self.labels.index(label)]

    def summed(self, kept: Collection[str]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled(ops.reduce("sum", self.value, axes), [label for label in self.labels if label in kept])

    def arranged(self, *groups: Sequence[str]) -> Value:
        """With one axis for each group of labels."""
        ordered = self.value.transpose(*(self.labels.index(label) for group in groups for label in group))
        return ordered.reshape(*(dims.product(map(self.size, group)) for group in groups))


def _split(term: str) -> tuple[str, bool, str]:
    """The letters before the ellipsis, whether there is one, and the letters after it."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ModelError(f"{term!r} in the equation is not letters with at most one ellipsis")
    return match[1], bool(match[2]), match[3]


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count, 0, -1)]


def _input_labels(term: str, x: Value) -> list[str]:
    before, has_ellipsis, after = _split(term)
    hidden = x.rank - len(before + after)
    if hidden < 0 or (hidden and not has_ellipsis):
        raise ModelError(f"{term!r} in the equation does not fit its operand, {x.type}")
    return [*before, *_numbered(hidden), *after]


def _output_labels(term: str | None, inputs: list[list[str]]) -> list[str]:
    counts = Counter(label for labels in inputs for label in labels)
    hidden = _numbered(sum(label.isdigit() for label in counts))
    if term is None:
        return hidden + sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    before, has_ellipsis, after = _split(term)
    labels = [*before, *(hidden if has_ellipsis else []), *after]
    if len(set(labels)) < len(labels) or not set(labels) <= set(counts):
        raise ModelError(f"the output {term!r} repeats a letter, or has one that no operand has")
    return labels


def _diagonal(x: Value, labels: list[str]) -> _Labelled:
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return _Labelled(x, labels)
    sizes = [x.shape[labels.index(label)] for label in labels]
    for size, first, label in zip(x.shape, sizes, labels, strict=True):
        ops.require_equal(size, first, f"the dims labelled {label!r} in one operand")
    positions = [
        ops.iota(size, distinct.index(label), len(distinct)) for size, label in zip(sizes, labels, strict=True)
    ]
    return _Labelled(ops.index(x, positions), distinct)


def _contract(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    a, b = a.summed(needed | set(b.labels)), b.summed(needed | set(a.labels))
    shared = {label: dims.broadcast(a.size(label), b.size(label)) for label in a.labels if label in b.labels}
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))

    def broadcast(term: _Labelled) -> _Labelled:
        shape = [shared[label] if label in inner else term.size(label) for label in term.labels]
        return term._replace(value=ops.broadcast_to(term.value, shape))

    leading = [[label] for label in batch]
    left = broadcast(a).arranged(*leading, rows, inner)
    right = broadcast(b).arranged(*leading, inner, columns)
    product = left @ right if inner else left * right
    return _Labelled(
        product.reshape(*product.shape[:-2], *map(a.size, rows), *map(b.size, columns)), batch + rows + columns
    )


@converter("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(operands):
        raise ModelError(f"the equation {equation!r} does not have a term for each of {len(operands)} operands")
    inputs = [_input_labels(term, x) for term, x in zip(left.split(","), operands, strict=True)]
    output = _output_labels(right if arrow else None, inputs)
    result, *pending = map(_diagonal, operands, inputs)
    while pending:
        # An operand that shares a label goes first, which avoids most outer products.
        term = pending.pop(next((at for at, t in enumerate(pending) if set(t.labels) & set(result.labels)), 0))
        result = _contract(result, term, {*output, *(label for later in pending for label in later.labels)})
    return result.summed(output).arranged(*([label] for label in output))

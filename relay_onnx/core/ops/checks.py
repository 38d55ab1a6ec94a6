"""What a graph verifies and learns at run time: conditions, and sizes that come from tensors."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dims import Dim, Expr
from relay_onnx.core.graph import Node, Value
from relay_onnx.core.primitive import Primitive, as_dims, identity_of, is_built, known, once
from relay_onnx.errors import ModelError

Message: TypeAlias = tuple[str | Dim, ...]
"""Text, with dims between its pieces that print as the sizes that they have when the model runs."""

Wording: TypeAlias = str | Dim | Sequence[Dim]
"""A part of a message: text, a dim or a shape."""

CHECK = Primitive("check", lambda ok, message, equates=(): (), has_effect=True)
"""Stop with `message` unless every element of the boolean operand is true.

`equates` holds two dims if the operand says that they are equal.
"""

BIND_DIM = Primitive("bind_dim", lambda size, dim: (), has_effect=True)
"""From here on, the symbol `dim` has the value of the operand, an int64 scalar within [0, MAX_SIZE]."""


def message_of(*wording: Wording) -> Message:
    def pieces(part: Wording) -> Iterator[str | Expr]:
        if isinstance(part, str | Expr):
            yield part
        elif isinstance(part, Sequence):
            yield "["
            for axis, size in enumerate(part):
                yield ", " * (axis > 0)
                yield from pieces(size)
            yield "]"
        else:
            yield str(part)

    message: list[str | Dim] = []
    for is_text, run in itertools.groupby(itertools.chain(*map(pieces, wording)), lambda piece: isinstance(piece, str)):
        alike = list(run)
        message += ["".join(map(str, alike))] if is_text else alike
    return tuple(message)


def located_message(check: Node) -> Message:
    """What a check tells the user."""
    return message_of(f"node {check.origin!r}: " * bool(check.origin), *check.params["message"])


def check(ok: Value, *wording: Wording, equates: tuple[Dim, ...] = ()) -> None:
    """Require that all of `ok` is true: now if it is constant, otherwise when the model runs."""
    if ok.const is not None:
        if not ok.const.all():
            raise ModelError("".join(map(str, message_of(*wording))))
    elif ok.size != 0:
        params = {"message": message_of(*wording)} | ({"equates": equates} if equates else {})
        once((CHECK, identity_of(ok)), lambda: CHECK.apply([ok], params))


def is_checked(ok: Value) -> bool:
    """Whether the code that is being built runs only if `ok` is true."""
    return is_built((CHECK, identity_of(ok)))


def as_truth(truth: Dim) -> Value:
    """What `dims.less` or `dims.equal` has made, as a boolean scalar."""
    return known(1 if dims.le(1, truth) else truth, dtypes.BOOL)


def require(truth: Dim, *wording: Wording) -> None:
    check(as_truth(truth), *wording)


def require_equal(a: Dim, b: Dim, what: str) -> None:
    if a != b:
        check(as_truth(dims.equal(a, b)), f"{what} must be equal, but are ", a, " and ", b, equates=(a, b))


def as_size(size: Dim | Value, what: str = "a size") -> Dim:
    """A dim or a one-element integer tensor as a size. A run-time tensor becomes a new symbol."""
    if not isinstance(size, Value):
        require(dims.less(-1, size), f"{what} must not be negative, but is ", size)
        return dims.maximum(size, 0)
    scalar = size.reshape().astype(dtypes.INT64)
    if (elements := as_dims(scalar)) is not None:
        return as_size(elements.item(), what)

    def bind() -> Dim:
        in_range = (scalar >= 0) & (scalar <= dims.MAX_SIZE)
        check(in_range, f"{what} must be between 0 and {dims.MAX_SIZE}")
        return bind_size(scalar * in_range.astype(dtypes.INT64))

    return once((BIND_DIM, scalar), bind)


def bind_size(scalar: Value) -> Dim:
    """A new symbol for an int64 scalar that is certain to be a valid size."""
    dim = dims.Symbol("size").dim
    BIND_DIM.apply([scalar], {"dim": dim})
    return dim

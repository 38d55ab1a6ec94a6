"""What a graph verifies and learns at run time: conditions, and sizes that come from tensors."""

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dims import Dim
from relay_onnx.core.graph import Value
from relay_onnx.core.primitive import Primitive, as_dims, identity_of, known, once
from relay_onnx.errors import ModelError

CHECK = Primitive("check", lambda ok, message: (), has_effect=True)
"""Stop with `message` unless every element of the boolean operand is true."""

BIND_DIM = Primitive("bind_dim", lambda size, dim: (), has_effect=True)
"""From here on, the symbol `dim` has the value of the operand, an int64 scalar within [0, MAX_SIZE]."""


def check(ok: Value, message: str) -> None:
    """Require that all of `ok` is true: now if it is constant, otherwise when the model runs."""
    if ok.const is not None:
        if not ok.const.all():
            raise ModelError(message)
    elif ok.size != 0:
        once((CHECK, identity_of(ok)), lambda: CHECK.apply([ok], {"message": message}))


def require(truth: Dim, message: str) -> None:
    """`check` for a truth value made by `dims.less` or `dims.equal`."""
    check(known(1 if dims.le(1, truth) else truth, dtypes.BOOL), message)


def require_equal(a: Dim, b: Dim, what: str) -> None:
    if a != b:
        require(dims.equal(a, b), f"{what} must be equal, but are {a} and {b}")


def as_size(size: Dim | Value, what: str = "a size") -> Dim:
    """A dim or a one-element integer tensor as a size. A run-time tensor becomes a new symbol."""
    if not isinstance(size, Value):
        require(dims.less(-1, size), f"{what} must not be negative, but is {size}")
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

"""Readers of elementwise operators, and of the arithmetic on sizes that `sizes` writes with them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.core.primitive import as_dims
from relay_onnx.dialects.relay.readers.keys import extreme_with
from relay_onnx.dialects.relay.readers.table import READERS, reads

_SAME_NAME = "add equal less less_equal maximum minimum power isnan floor ceil sqrt exp log erf sin cos tan sinh cosh"
_SAME_NAME_TOO = "tanh asin acos atan asinh acosh atanh"

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(ops, name) for name in f"{_SAME_NAME} {_SAME_NAME_TOO}".split()},
    **{f"fast_{name}": getattr(ops, name) for name in ("exp", "erf", "tanh")},
    **{
        f"{kind}_{name}": getattr(ops, f"bit_{name}")
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
    "subtract": ops.sub,
    "multiply": ops.mul,
    "negative": ops.neg,
    "abs": ops.absolute,
    "left_shift": ops.shift_left,
    "right_shift": ops.shift_right,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "not_equal": lambda a, b: ~ops.equal(a, b),
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "sigmoid": lambda x: ops.narrowed(ops.sigmoid(ops.widened(x)), x.dtype),
    "nn.relu": lambda x: ops.narrowed(ops.relu(ops.widened(x)), x.dtype),
    "copy": lambda x: x,
    "annotation.stop_fusion": lambda x: x,
}


def _without_attributes(function: Callable[..., Value], _attrs: Any, *operands: Value) -> Value:
    return function(*operands)


READERS.update({name: partial(_without_attributes, function) for name, function in _FUNCTIONS.items()})


def _dividing(name: str, _attrs: Any, a: Value, b: Value) -> Value:
    """Integers are not checked: the module's own guards are already around this."""
    if a.dtype.kind == "f":
        return (ops.div if name == "div" else ops.rem)(a, b)
    shape = ops.broadcast_shapes(a.shape, b.shape)
    return ops.ELEMENTWISE[name](ops.conform(a, shape), ops.conform(b, shape))


READERS.update(divide=partial(_dividing, "div"), mod=partial(_dividing, "rem"))


def _size(x: Value) -> Dim | None:
    elements = as_dims(x) if x.rank == 0 else None
    return None if elements is None else elements.item()


@reads("floor_divide")
def _floor_divide(_attrs: Any, a: Value, b: Value) -> Value:
    if (dividend := _size(a)) is not None and (divisor := _size(b)) is not None and dims.le(1, divisor):
        guard = dims.as_atom(divisor)
        if isinstance(guard, dims.Apply) and guard.op == "max" and 1 in guard.args:  # dims have their own guard
            divisor = dims.maximum(*(size for size in guard.args if size != 1))
        return ops.as_value(dividend // divisor, a.dtype)
    if a.dtype.kind == "f":
        return ops.floor(a / b)
    quotient = a / b
    return quotient - (~ops.equal(quotient * b, a) & ((a < 0) ^ (b < 0))).astype(a.dtype)


@reads("where")
def _where(_attrs: Any, condition: Value, a: Value, b: Value) -> Value:
    other = _size(a)
    size = _size(b)
    if (
        other is not None
        and size is not None
        and condition.dims is not None
        and _size(condition) == dims.equal(size, 1)
    ):
        return ops.as_value(dims.broadcast(size, other), a.dtype)
    rounded = _rounded_to_even(condition, a, b)
    return ops.where(condition, a, b) if rounded is None else rounded


@reads("clip")
def _clip(attrs: Any, x: Value) -> Value:
    if (x.rank, x.dtype, attrs.a_min, attrs.a_max) == (0, INT64, 0, dims.MAX_SIZE) and x.const is None:
        return ops.as_value(ops.bind_size(ops.minimum(ops.maximum(x, 0), dims.MAX_SIZE)), INT64)
    if x.dtype.kind == "f":
        return ops.narrowed(ops.clip(ops.widened(x), low=attrs.a_min, high=attrs.a_max), x.dtype)
    limits = np.iinfo(x.dtype)
    low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (attrs.a_min, attrs.a_max))
    return ops.minimum(ops.maximum(x, low), high)


def _rounded_away(x: Value) -> Value:
    nearest = ops.rint(x)
    return ops.where(ops.equal(abs(nearest - x), 0.5), x + ops.where(x < 0, ops.as_value(-0.5, x.dtype), 0.5), nearest)


READERS["round"] = partial(_without_attributes, _rounded_away)


def _rounded_to_even(is_tie: Value, at_tie: Value, away: Value) -> Value | None:
    """What `floats.round_to_even` has written. Building a value again gives the very same one."""
    choice = away.made_by("where")
    nearest = choice and choice.inputs[2].made_by("round")
    if not nearest:
        return None
    (x,) = nearest.inputs
    is_same = away is _rounded_away(x) and is_tie is ops.equal(abs(away - x), 0.5)
    return nearest.output if is_same and at_tie is _rounded_away(x * 0.5) * 2 else None


@reads("nn.leaky_relu")
def _leaky_relu(attrs: Any, x: Value) -> Value:
    return ops.where(x > 0, x, x * attrs.alpha)


@reads("cast")
def _cast(attrs: Any, x: Value) -> Value | None:
    return None if attrs.dtype == "bfloat16" else x.astype(np.dtype(str(attrs.dtype)))


@reads("reinterpret")
def _reinterpret(attrs: Any, x: Value) -> Value:
    dtype = np.dtype(str(attrs.dtype))
    extreme = extreme_with(x, dtype) if dtype.kind == "f" and x.dtype.kind == "i" else None
    return ops.bitcast(x, dtype) if extreme is None else extreme

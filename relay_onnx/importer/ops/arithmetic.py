"""Operators of two or more operands that broadcast: arithmetic, comparison, logic and selection."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.core.dtypes import DType
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.registry import converter

_EXPONENT_BITS = 6
"""A larger exponent overflows every integer but 0, 1 and -1."""


def _power(base: Value, exponent: Value) -> Value:
    if dtypes.is_float(base.dtype):
        dtype = base.dtype if _fits(exponent, base.dtype) else dtypes.FLOAT64
    elif dtypes.is_integer(exponent.dtype):
        return _integer_power(base, exponent)
    elif _fits(exponent, dtypes.INT64):
        return _integer_power(base, exponent.astype(dtypes.INT64))
    else:
        dtype = dtypes.FLOAT64
    return (base.astype(dtype) ** exponent.astype(dtype)).astype(base.dtype)


def _fits(x: Value, dtype: DType) -> bool:
    """Whether converting is certain to lose nothing."""
    if x.const is None:
        return bool(np.can_cast(x.dtype, dtype))
    with np.errstate(all="ignore"):
        return bool((x.const.astype(dtype).astype(x.dtype) == x.const).all())


def _integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring, which is exact where a float's pow is not. A fraction rounds towards zero."""
    limit = 1 << _EXPONENT_BITS
    bits = ops.where((exponent >= 0) & (exponent < limit), exponent, (exponent & 1) + (limit - 2))
    result = ops.constant(1, base.dtype)
    square = base
    for bit in range(_EXPONENT_BITS):
        result = ops.where((bits & (1 << bit)) > 0, result * square, result)
        square = square * square
    is_fraction = exponent < 0
    if is_fraction.const is not None and not is_fraction.const.any():
        return ops.broadcast_to(result, ops.broadcast_shapes(base.shape, exponent.shape))
    return ops.where(is_fraction & ~ops.equal(abs(base), 1), 0, result)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": _power,
    "Equal": ops.equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @converter(name, since=7)
    def binary(a: Value, b: Value) -> Value:
        return function(a, b)

    @converter(name, until=7)
    def legacy_binary(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        if broadcast and axis is not None and b.size != 1:
            trailing = a.rank - ops.axis_of(axis, a.rank) - b.rank
            if trailing < 0:
                raise ModelError(f"cannot broadcast {list(b.shape)} to {list(a.shape)} from axis {axis}")
            b = b.reshape(*b.shape, *[1] * trailing)
        return function(a, b)


for _name, _function in _BINARY.items():
    _register_binary(_name, _function)


@converter("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    remainder = ops.rem(a, b)
    if fmod or remainder.dtype.kind == "u":
        return remainder
    has_wrong_sign = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    remainder = ops.where(has_wrong_sign, remainder + b, remainder)
    if dtypes.is_float(a.dtype):  # a zero takes the divisor's sign too
        return ops.where(b < 0, -abs(remainder), abs(remainder))
    return remainder


@converter("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    one_of(direction, "direction", "LEFT", "RIGHT")
    width = 8 * x.dtype.itemsize
    in_range = (count >= 0) & (count < width)
    count = ops.where(in_range, count, width - 1).astype(x.dtype)
    if direction == "RIGHT" and x.dtype.kind == "i":
        return x >> count
    return ops.where(in_range, x << count if direction == "LEFT" else x >> count, 0)


@converter("Sum")
def total(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.add, others, first)


@converter("Mean")
def mean(first: Value, *others: Value) -> Value:
    return total(first, *others) / (1 + len(others))


@converter("Min")
def minimum(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.minimum, others, first)


@converter("Max")
def maximum(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.maximum, others, first)


@converter("Where", widen=False)
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)

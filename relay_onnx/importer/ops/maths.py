"""Mathematical functions of one operand."""

import math
from collections.abc import Callable, Sequence

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.importer.registry import converter

_SERIES_RADIUS = 0.25
"""Within this of zero, expm1 and log1p are series. The usual shortcuts rest on (1 + x) - 1, which TVM makes x."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant term."""
    result = ops.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def expm1(x: Value) -> Value:
    terms = 12 if x.dtype == dtypes.FLOAT64 else 7
    series = x * _polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return ops.where(abs(x) < _SERIES_RADIUS, series, ops.exp(x) - 1)


def log1p(x: Value) -> Value:
    """Near zero, by log(1 + x) = 2 atanh(x / (2 + x))."""
    terms = 9 if x.dtype == dtypes.FLOAT64 else 4
    doubled = x / (1 + 0.5 * x)
    series = doubled * _polynomial(doubled * doubled, [0.25**n / (2 * n + 1) for n in range(terms)])
    return ops.where(abs(x) < _SERIES_RADIUS, series, ops.log(1 + x))


def in_floats(function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a function of floats. Integers go through float64, and the result rounds towards zero."""
    return function(x) if dtypes.is_float(x.dtype) else function(x.astype(dtypes.FLOAT64)).astype(x.dtype)


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: x if dtypes.is_integer(x.dtype) else function(x)


def sign(x: Value) -> Value:
    if dtypes.is_float(x.dtype):
        return ops.where(x > 0, 1, ops.where(x < 0, -1, x))
    return ops.minimum(x if x.dtype.kind == "u" else ops.maximum(x, -1), 1)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.absolute,
    "Neg": ops.neg,
    "Sign": sign,
    "Not": ops.bit_not,
    "BitwiseNot": ops.bit_not,
    "Floor": _rounding(ops.floor),
    "Ceil": _rounding(ops.ceil),
    "Round": _rounding(ops.rint),
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": ops.sqrt,
    "Exp": ops.exp,
    "Expm1": expm1,
    "Log": ops.log,
    "Log1p": log1p,
    "Erf": lambda x: in_floats(ops.erf, x),
    "Sin": ops.sin,
    "Cos": ops.cos,
    "Tan": ops.tan,
    "Asin": ops.asin,
    "Acos": ops.acos,
    "Atan": ops.atan,
    "Sinh": ops.sinh,
    "Cosh": ops.cosh,
    "Tanh": ops.tanh,
    "Asinh": ops.asinh,
    "Acosh": ops.acosh,
    "Atanh": ops.atanh,
    "IsNaN": ops.isnan,
}


def _register_unary(name: str, function: Callable[[Value], Value]) -> None:
    @converter(name)
    def unary(x: Value) -> Value:
        return function(x)


for _name, _function in _UNARY.items():
    _register_unary(_name, _function)


@converter("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if dtypes.is_emulated(x.dtype):  # some have no infinity to compare with
        x = x.astype(dtypes.FLOAT32)
    if not (detect_negative or detect_positive):
        return ops.full(x.shape, False, dtypes.BOOL)
    return ops.equal(abs(x) if detect_negative and detect_positive else x, math.inf if detect_positive else -math.inf)

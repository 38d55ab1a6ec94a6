"""Functions of C's math library as arithmetic on vectors, since the library takes one element at a time.

The series are Taylor's, over ranges that are narrow enough for them.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from relay_onnx.codegen.arithmetic import EXPONENT_ROUNDER, at_least, at_most, fma, isnan, polynomial, power_of_two
from relay_onnx.codegen.terms import Term
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType

_PI = Fraction("3.14159265358979323846264338327950288")
_LN2 = Fraction("0.69314718055994530941723212145817657")
_ROUNDER = 1.5 * 2**52  # adding it to a float64 leaves the nearest integer in the low bits
_ROOT_HALF_BITS = 0x3F3504F3
_LARGEST_ANGLE = 2.0**19
_LARGEST_QUOTIENT = 2.0**24

COARSE_EXP2 = (0.9999252, 0.6958335, 0.2260672, 0.0780245)
"""A minimax fit of 2**x from 0 to 1, within 8e-5."""


def _less_multiple(x: Term, count: Term, unit: Fraction) -> Term:
    """x - count * unit. The unit's first part is short enough for an exact product with 21 bits."""
    high = Fraction(round(unit * 2**30), 2**30)
    return fma(count, float(high - unit), fma(count, float(-high), x))


def _magnitude(x: Term) -> Term:
    return x.code.function("fabs", x)


def _with_sign_of(x: Term, magnitude: Term) -> Term:
    bits = UINT32 if x.dtype == FLOAT32 else UINT64
    return (magnitude.view(bits) ^ (x.view(bits) & (1 << (8 * bits.itemsize - 1)))).view(x.dtype)


def _log(x: Term) -> Term:
    """x is 2**e * (1 + f), with 1 + f within a factor of sqrt(2) of 1. Its logarithm is 2 atanh(f / (2 + f))."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**24, x).view(UINT32)
    exponent = (bits - _ROOT_HALF_BITS).view(INT32) >> 23
    f = (bits - (exponent.view(UINT32) << 23)).view(FLOAT32) - 1
    s = f / (f + 2)
    square = s * s
    rest = fma(square, polynomial(square, [2 / 3, 2 / 5, 2 / 7, 2 / 9]), f * -1.0)
    result = fma(is_subnormal.select(exponent - 24, exponent).astype(FLOAT32), math.log(2), fma(s, rest, f))
    if_positive = (x < math.inf).select(result, x)
    otherwise = x.equals(0).select(x.code.literal(-math.inf, FLOAT32), math.nan)
    return (x > 0).select(if_positive, otherwise)


def _sine(angle: Term, lead: float) -> Term:
    """sin(angle + lead * pi), in float64. There the rest of an angle keeps its digits even next to a zero."""
    x = angle.astype(FLOAT64)
    shifted = fma(x, 1 / math.pi, lead) + _ROUNDER
    rest = _less_multiple(x, shifted - _ROUNDER - lead, _PI)
    series = rest * polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return (series.view(UINT64) ^ (shifted.view(UINT64) << 63)).view(FLOAT64)


def _sin(x: Term) -> Term:
    return _with_sign_of(x, _sine(_magnitude(x), 0).astype(FLOAT32))


def _cos(x: Term) -> Term:
    return _sine(x, 0.5).astype(FLOAT32)


def _tan(x: Term) -> Term:
    return _with_sign_of(x, (_sine(_magnitude(x), 0) / _sine(x, 0.5)).astype(FLOAT32))


def _is_modest_angle(x: Term) -> Term:
    return _magnitude(x) < _LARGEST_ANGLE


def _angle(rise: Term, run: Term) -> Term:
    """atan(rise / run), where neither is negative, from the nearest multiple of 45 degrees."""
    is_flat = rise < run * math.tan(math.pi / 8)
    is_steep = rise > run * math.tan(3 * math.pi / 8)
    above = is_flat.select(rise, is_steep.select(run * -1.0, rise - run))
    slope = above / is_flat.select(run, is_steep.select(rise, rise + run))
    square = slope * slope
    series = fma(slope * square, polynomial(square, [(-1) ** n / (2 * n + 1) for n in range(1, 9)]), slope)
    return is_flat.select(series, series + is_steep.select(rise.code.literal(math.pi / 2, FLOAT32), math.pi / 4))


def _atan(x: Term) -> Term:
    return _with_sign_of(x, _angle(_magnitude(x), x.code.literal(1, FLOAT32)))


def _other_side(x: Term) -> Term:
    return x.code.function("sqrt", (1 - x) * (1 + x))


def _asin(x: Term) -> Term:
    return _with_sign_of(x, _angle(_magnitude(x), _other_side(x)))


def _acos(x: Term) -> Term:
    acute = _angle(_other_side(x), _magnitude(x))
    return (x < 0).select(math.pi - acute, acute)


def _fmod(a: Term, b: Term) -> Term:
    """In float64 every step is exact."""
    dividend, divisor = (_magnitude(x).astype(FLOAT64) for x in (a, b))
    whole = at_most(dividend / divisor, _LARGEST_QUOTIENT).astype(INT32).astype(FLOAT64)
    return _with_sign_of(a, (dividend - whole * divisor).astype(FLOAT32))


def _has_modest_quotient(a: Term, b: Term) -> Term:
    return (_magnitude(a) < _magnitude(b) * _LARGEST_QUOTIENT) & (_magnitude(b) < math.inf)


def _reduced_expm1(x: Term) -> tuple[Term, Term]:
    """m and the integer n, where exp(x) is (1 + m) * 2**n."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    rest = _less_multiple(x, shifted - _ROUNDER, _LN2)
    series = fma(rest * rest, polynomial(rest, [1 / math.factorial(n) for n in range(2, 14)]), rest)
    return series, shifted.view(INT64) - x.code.literal(_ROUNDER, FLOAT64).view(INT64)


def _power_of_two(exponent: Term) -> Term:
    return ((exponent + 1023).view(UINT64) << 52).view(FLOAT64)


def _wide_exp(x: Term) -> Term:
    series, exponent = _reduced_expm1(at_most(at_least(x, -746.0), 710.0))
    half = exponent >> 1  # two steps reach infinity and the subnormals
    return isnan(x).select(x, (series + 1) * _power_of_two(half) * _power_of_two(exponent - half))


def _wide_tanh(x: Term) -> Term:
    series, exponent = _reduced_expm1(2 * at_most(_magnitude(x), 20.0))
    scale = _power_of_two(exponent)
    expm1 = fma(series, scale, scale - 1)
    return isnan(x).select(x, _with_sign_of(x, expm1 / (expm1 + 2)))


def _wide_sin(x: Term) -> Term:
    """Up to a right angle, where nothing has to be reduced."""
    square = x * x
    series = polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)])
    return _with_sign_of(x, at_most(fma(_magnitude(x) * square, series, _magnitude(x)), 1.0))


def _coarse_exp2(x: Term) -> Term:
    """For a result that is then rounded to bfloat16."""
    x = at_most(at_least(x, -127.0), 128.0)  # which give the exponents of 0 and of infinity
    whole = x.code.function("floor", x)
    return polynomial(x - whole, COARSE_EXP2) * power_of_two(whole + EXPONENT_ROUNDER)


class Formula(NamedTuple):
    compute: Callable[..., Term]
    holds: Callable[..., Term] | None = None
    """For which operands, if not for all."""


_of_angle = partial(Formula, holds=_is_modest_angle)

FORMULAS: dict[tuple[str, DType], Formula] = {
    ("log", FLOAT32): Formula(_log),
    ("sin", FLOAT32): _of_angle(_sin),
    ("cos", FLOAT32): _of_angle(_cos),
    ("tan", FLOAT32): _of_angle(_tan),
    ("asin", FLOAT32): Formula(_asin),
    ("acos", FLOAT32): Formula(_acos),
    ("atan", FLOAT32): Formula(_atan),
    ("fmod", FLOAT32): Formula(_fmod, _has_modest_quotient),
    ("coarse_exp2", FLOAT32): Formula(_coarse_exp2),
    ("exp", FLOAT64): Formula(_wide_exp),
    ("sin", FLOAT64): Formula(_wide_sin, lambda x: _magnitude(x) <= math.pi / 2),
    ("tanh", FLOAT64): Formula(_wide_tanh),
}

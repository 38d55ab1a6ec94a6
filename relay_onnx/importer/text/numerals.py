"""Numbers to and from decimal text, rounded correctly by way of powers of ten that have 128 bits."""

import functools
import math
from fractions import Fraction

import numpy as np

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, UINT64, Array, DType
from relay_onnx.core.rewrite import force
from relay_onnx.errors import ModelError
from relay_onnx.importer.text.automata import automaton

SIGNIFICANT_DIGITS = 8
"""Of a printed float, as in onnxruntime."""

MAX_NUMERAL_BYTES = 1000

_FINITE = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NOT_FINITE = "[iI][nN][fF]([iI][nN][iI][tT][yY])?|[nN][aA][nN]"

_DIGITS = 20
"""Of a uint64."""

_TENS = np.array([10**place for place in range(_DIGITS)], UINT64)
_POWERS = range(-350, 341)
"""Enough to take any such integer beyond the range of a float64."""

_LIMB = 2**32 - 1


@functools.cache
def _powers_of_ten() -> tuple[Array, Array, Array]:
    """Each one rounded up: to four limbs with the lowest first, times a power of two; and to a float64."""
    limbs = []
    exponents = []
    floats = []
    for power in _POWERS:
        exact = Fraction(10) ** power
        exponents.append(math.floor(power * math.log2(10)) - 127)
        mantissa = math.ceil(exact / Fraction(2) ** exponents[-1])
        limbs.append([mantissa >> 32 * limb & _LIMB for limb in range(4)])
        nearest = float(f"1e{power}")
        floats.append(nearest if nearest >= exact else math.nextafter(nearest, math.inf))
    return np.array(limbs, UINT64).T.copy(), np.array(exponents), np.array(floats)


def _times_power_of_ten(mantissa: Value, power: Value) -> tuple[Value, Value]:
    """For a uint64 with its top bit set: the product's top 64 bits, made odd if more follow, and their exponent."""
    limbs, exponents, _ = _powers_of_ten()
    row = power - _POWERS.start
    factors = [ops.take(ops.constant(column), row) for column in limbs]
    product = [ops.constant(0, UINT64)] * 6
    for shift, half in enumerate([mantissa & _LIMB, mantissa >> 32]):
        carry = ops.constant(0, UINT64)
        for place, factor in enumerate(factors, shift):
            total = half * factor + product[place] + carry
            product[place] = total & _LIMB
            carry = total >> 32
        product[shift + 4] = carry
    is_inexact = (product[2] | product[3]) > 0  # the limbs below hold only what rounding the power has added
    return (product[5] << 32) | product[4] | is_inexact.astype(UINT64), ops.take(ops.constant(exponents), row) + 128


def printed(x: Value) -> Value:
    """In plain notation, as the specification asks. A float loses the zeros that end its fraction."""
    is_float = dtypes.is_float(x.dtype)
    if dtypes.is_emulated(x.dtype):
        x = x.astype(FLOAT32 if is_float else INT64)
    if (numbers := force(x)) is not None:
        texts = [_float_text(number) if is_float else str(int(number)) for number in numbers.ravel().tolist()]
        return ops.text_constant(texts).reshape(*x.shape)
    flat = x.reshape(x.size)
    return (_printed_floats(flat.astype(FLOAT64)) if is_float else _printed_integers(flat)).reshape(*x.shape)


def with_decimals(x: Value, decimals: int) -> Value:
    """A vector of float32s with this many digits after the point, which is at most 12. Vast ones are as `printed`."""
    scaled = ops.rint(abs(x.astype(FLOAT64)) * 10**decimals)
    fits = scaled < 2.0**63
    scale = ops.full(x.shape, decimals, INT64)
    fixed = _positional(_has_sign(x.astype(FLOAT64)), ops.where(fits, scaled, 0).astype(UINT64), scale, trims=False)
    return ops.where(fits, fixed, printed(x))


def _float_text(number: float) -> str:
    if math.isfinite(number):
        return np.format_float_positional(number, SIGNIFICANT_DIGITS, unique=False, fractional=False, trim="-")
    return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"


def _has_sign(x: Value) -> Value:
    return ops.bitcast(x, INT64) < 0


def _printed_integers(x: Value) -> Value:
    is_negative = ops.full(x.shape, False, dtypes.BOOL) if x.dtype.kind in "ub" else x < 0
    wide = x.astype(INT64)
    magnitude = ops.where(is_negative, ~wide, wide).astype(UINT64) + is_negative.astype(UINT64)
    return _positional(is_negative, magnitude, ops.full(x.shape, 0, INT64), trims=True)


def _printed_floats(x: Value) -> Value:
    is_ordinary = (abs(x) > 0) & (abs(x) < math.inf)
    magnitude = ops.where(is_ordinary, abs(x), 1)
    is_subnormal = magnitude < 2.0**-1022
    bits = ops.bitcast(ops.where(is_subnormal, magnitude * 2.0**64, magnitude), INT64)
    binary = (bits >> 52) - 1023 - is_subnormal.astype(INT64) * 64
    decimal = (binary * round(math.log10(2) * 2**32)) >> 32
    decimal += (magnitude >= ops.take(ops.constant(_powers_of_ten()[2]), decimal + 1 - _POWERS.start)).astype(INT64)
    scale = SIGNIFICANT_DIGITS - 1 - decimal
    top, exponent = _times_power_of_ten(((bits & (2**52 - 1)) | 2**52).astype(UINT64) << 11, scale)
    shift = (63 - binary - exponent).astype(UINT64)
    whole = top >> shift
    rest = top - (whole << shift)
    rounded = whole + ((rest | (whole & 1)) > (ops.constant(1, UINT64) << (shift - 1))).astype(UINT64)
    finite = _positional(_has_sign(x), ops.where(is_ordinary, rounded, 0), scale, trims=True)
    others = ops.take(ops.text_constant(["NaN", "INF", "-INF"]), (x > 0).astype(INT64) + (x < 0).astype(INT64) * 2)
    return ops.where(abs(x) < math.inf, finite, others)


def _positional(is_negative: Value, integer: Value, scale: Value, *, trims: bool) -> Value:
    """The vector of `integer / 10**scale`."""
    digits = ops.rem(integer[:, None] / _TENS, 10).astype(UINT8)
    places = ops.iota(_DIGITS) - scale[:, None]
    whole = ops.reduce("max", ops.where(digits > 0, ops.maximum(places, 0), 0), 1) + 1
    decimals = ops.reduce("max", ops.where(digits > 0, ops.maximum(-places, 0), 0), 1) if trims else scale
    sign = is_negative.astype(INT64)
    lengths = sign + whole + ops.where(decimals > 0, decimals + 1, 0)
    width = ops.as_size(ops.greatest(lengths))
    from_point = ops.iota(width) - (sign + whole)[:, None]
    column = scale[:, None] - from_point - (from_point < 0).astype(INT64)
    digit = ops.where((column >= 0) & (column < _DIGITS), ops.index(digits, [ops.iota(sign.size, 0, 2), column]), 0)
    text = ops.where(ops.equal(from_point, 0), ord("."), digit + ord("0"))
    text = ops.where(ops.iota(width) < sign[:, None], ord("-"), text)
    return ops.Strings.over(text.reshape(text.size), ops.span_of(ops.iota(sign.size) * width, lengths))


def parsed(x: Value, dtype: DType) -> Value:
    """The numbers that strings spell, in a type that holds whatever `dtype` can. An integer loses its fraction."""
    if x.const is not None:
        return _parsed_constants(x.const, dtype)
    is_integer = dtypes.is_integer(dtype)
    pattern = rf"\s*[-+]?({_FINITE if is_integer else f'{_FINITE}|{_NOT_FINITE}'})\s*"
    flat = ops.as_strings(x.reshape(x.size))
    ops.check(ops.has_match(flat, automaton(pattern, is_whole=True)), f"a string cannot be converted to {dtype.name}")
    ops.check(flat.lengths <= MAX_NUMERAL_BYTES, f"a number may have at most {MAX_NUMERAL_BYTES} characters")
    numerals = _Numerals(flat)
    return (numerals.integers(dtype) if is_integer else numerals.floats()).reshape(*x.shape)


def _parsed_constants(texts: Array, dtype: DType) -> Value:
    is_integer = dtypes.is_integer(dtype)

    def parse(text: str) -> int | float:
        try:
            if not is_integer:
                return float(text)
            return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
        except (OverflowError, ValueError):
            raise ModelError(f"cannot convert the string {text!r} to {dtype.name}") from None

    numbers = np.array([parse(text) for text in texts.flat], UINT64 if is_integer else FLOAT64)
    return ops.constant(numbers.reshape(texts.shape))


class _Numerals:
    """A vector of valid ones, as a matrix of their characters."""

    def __init__(self, x: ops.Strings) -> None:
        width = ops.as_size(ops.minimum(ops.greatest(x.lengths), MAX_NUMERAL_BYTES)) + 1
        column = ops.iota(width)
        text = ops.where(column < x.lengths[:, None], ops.take(x.data, x.starts[:, None] + column) | 0x20, 0)
        self._text = text
        is_digit = (text >= ord("0")) & (text <= ord("9"))
        digits = ops.where(is_digit, text.astype(INT64) - ord("0"), 0)

        def first(character: str) -> Value:
            return ops.reduce("min", ops.where(ops.equal(text, ord(character)), column, width), 1, keepdims=True)

        def past_last(mask: Value) -> Value:
            return ops.reduce("max", ops.where(mask, column + 1, 0), 1, keepdims=True)

        in_exponent = column > first("e")
        weights = ops.take(ops.constant(10 ** np.arange(7)), past_last(is_digit) - 1 - column)
        exponent = ops.reduce("sum", ops.where(in_exponent, digits * weights, 0), 1, keepdims=True)
        exponent = ops.where(past_last(ops.equal(text, ord("-"))) > first("e"), -exponent, exponent)
        point = ops.minimum(first("."), past_last(is_digit & ~in_exponent))
        self._is_negative = (first("-") < first("e"))[:, 0]
        self._digits = ops.where(in_exponent, 0, digits)
        self._places = exponent + point - column - (column < point).astype(INT64)
        self._highest = ops.reduce("max", ops.where(self._digits > 0, self._places, _POWERS.start), 1)

    def _has(self, character: str) -> Value:
        return ops.reduce("max", ops.equal(self._text, ord(character)), 1)

    def _part(self, lowest: Value | int, count: int) -> Value:
        """The integer of so many digits, from a place upwards."""
        places = self._places - lowest
        terms = self._digits.astype(UINT64) * ops.take(ops.constant(_TENS[:count]), places)
        return ops.reduce("sum", ops.where((places >= 0) & (places < count), terms, 0), 1)

    def integers(self, dtype: DType) -> Value:
        tens = self._part(1, _DIGITS - 1)
        units = self._part(0, 1)
        greatest = 2**64 - 1 if dtype == UINT64 else 2**63 - 1
        last = ops.where(self._is_negative & (dtype != UINT64), 8, greatest % 10).astype(UINT64)
        fits = (self._highest < _DIGITS) & (tens + (units > last).astype(UINT64) <= greatest // 10)
        ops.check(fits, "a string holds an integer of more than 64 bits")
        magnitude = ops.where(fits, tens, 0) * 10 + units
        return ops.where(self._is_negative & (magnitude > 0), ~(ops.maximum(magnitude, 1) - 1), magnitude)

    def floats(self) -> Value:
        """Digits past the 19th only break ties."""
        lowest = self._highest - (_DIGITS - 2)
        integer = self._part(lowest[:, None], _DIGITS - 1)
        is_cut = ops.reduce("max", (self._digits > 0) & (self._places < lowest[:, None]), 1)
        zeros = sum(((integer >> (63 - bit) < 1).astype(INT64) for bit in range(4)), ops.constant(0))
        top, exponent = _times_power_of_ten(integer << zeros.astype(UINT64), lowest)
        exponent -= zeros
        number = (top | is_cut.astype(UINT64)).astype(FLOAT64)
        for half in (exponent >> 1, exponent - (exponent >> 1)):
            number *= ops.bitcast((half + 1023) << 52, FLOAT64)
        number = ops.where(self._has("f"), math.inf, ops.where(self._has("a"), math.nan, number))
        return ops.where(self._is_negative, -number, number)

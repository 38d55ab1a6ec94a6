"""Conversions to and from the types that compiled code holds as bits.

Rounding is done on integers throughout, because TVM's simplifier rewrites float arithmetic as if it were exact.
"""

import ml_dtypes
import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8, UINT16, UINT32, DType
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import bitcast, equal, isnan, maximum, minimum, rint, where
from relay_onnx.core.ops.shape import as_value, constant, take
from relay_onnx.core.primitive import composite
from relay_onnx.errors import ModelError

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)

_CARRIES = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}
"""For each rounding mode, what to add to a float64's mantissa so that it carries into the exponent."""


def convert(x: Value, dtype: DType, *, saturate: bool = False, round_mode: str = "nearest") -> Value:
    """A cast between any two numeric types.

    With `saturate`, what is too large for a float8 type becomes its largest number, and not infinity or NaN.
    `round_mode` is up, down or nearest, and matters only for float8_e8m0, whose numbers are the powers of two.
    """
    if x.dtype == dtype:
        return x
    if dtypes.is_emulated(x.dtype):
        x = _decode(x)
    if not dtypes.is_emulated(dtype):
        return x.astype(dtype)
    if dtypes.is_integer(dtype):
        return _encode_integer(x, dtype)
    if dtype == _E8M0:
        if round_mode not in _CARRIES:
            raise ModelError(f"round_mode must be up, down or nearest, not {round_mode!r}")
        return _encode_power_of_two(x.astype(FLOAT64), saturate=saturate, round_mode=round_mode)
    exact = x.astype(FLOAT32 if np.can_cast(x.dtype, FLOAT32) else FLOAT64)  # so that it is rounded only once
    return _encode_float(exact, dtype=dtype, saturate=saturate and dtype != BFLOAT16)


def _decode(x: Value) -> Value:
    """The same numbers as float32 or int32."""
    wide = FLOAT32 if dtypes.is_float(x.dtype) else INT32
    if x.const is not None:
        return constant(x.const, wide)
    if x.dtype == BFLOAT16:
        return bitcast(bitcast(x, UINT16).astype(UINT32) << 16, FLOAT32)
    if wide == FLOAT32:
        return take(constant(np.arange(256, dtype=UINT8).view(x.dtype), FLOAT32), bitcast(x, UINT8))
    least, greatest = map(int, dtypes.extremes(x.dtype))
    return ((bitcast(x, UINT8).astype(INT32) - least) & (greatest - least)) + least


def _encode_integer(x: Value, dtype: DType) -> Value:
    """Floats round to nearest even. Out of range, where ONNX leaves them undefined, they wrap around as integers do."""
    least, greatest = dtypes.extremes(dtype)
    if dtypes.is_float(x.dtype):
        whole = rint(x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32))
        x = where(abs(whole) < 2**31, whole, 0)  # beyond int32, each processor would give something else
    return bitcast((x.astype(INT32) & (greatest - least)).astype(UINT8), dtype)


def _bits_of(x: Value) -> Value:
    return bitcast(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def _code(number: float, dtype: DType) -> int:
    return int(np.array(number, FLOAT32).astype(dtype).view(dtypes.storage(dtype)))


def _shift_to_nearest_even(bits: Value, shift: Value) -> Value:
    return (bits + ((as_value(1, bits.dtype) << (shift - 1)) - 1) + ((bits >> shift) & 1)) >> shift


@composite(lambda x, dtype, saturate: TensorType(x.shape, dtype))
def _encode_float(x: Value, *, dtype: DType, saturate: bool) -> Value:
    """float32 or float64 as a narrower float that has a sign, subnormals and a mantissa."""
    source = np.finfo(x.dtype)
    target = ml_dtypes.finfo(dtype)
    bits = _bits_of(x)
    magnitude = bits & (2 ** (source.bits - 1) - 1)

    # Lower the exponent until the target's least normal number has exponent 1. Smaller numbers stop at 1, where
    # that bit is their leading one, and are shifted further instead. Rounding then carries into the exponent.
    least_normal = target.minexp - source.minexp + 1
    exponent = as_value(1, bits.dtype)
    if least_normal > 1:
        exponent = minimum(maximum(magnitude >> source.nmant, 1), least_normal)
        magnitude -= (exponent - 1) << source.nmant
    shift = minimum(source.nmant - target.nmant + least_normal - exponent, source.nmant + 2)
    code = _shift_to_nearest_even(magnitude, shift)

    # Above the largest number comes infinity or NaN, in the types that have either.
    largest = _code(target.max, dtype)
    sign_bit = 2 ** (target.bits - 1)
    code = minimum(code, largest if saturate else _code(np.inf, dtype))
    sign = (bits >> (source.bits - target.bits)) & sign_bit
    has_negative_zero = _code(-0.0, dtype) == sign_bit
    signed = code | sign if has_negative_zero else where(equal(code, 0), 0, code | sign)
    nan = sign | _code(np.nan, dtype)
    return bitcast(where(isnan(x), nan, signed).astype(dtypes.storage(dtype)), dtype)


@composite(lambda x, saturate, round_mode: TensorType(x.shape, _E8M0))
def _encode_power_of_two(x: Value, *, saturate: bool, round_mode: str) -> Value:
    """float64, in which all of float8_e8m0 is normal, as that type. The sign is ignored, and ties go up."""
    source = np.finfo(FLOAT64)
    target = ml_dtypes.finfo(_E8M0)
    magnitude = _bits_of(x) & (2 ** (source.bits - 1) - 1)
    least, greatest = (int(np.float64(end).view(np.uint64)) for end in (target.tiny, target.max))
    inside = minimum(maximum(magnitude, least), greatest)
    code = (inside - least + _CARRIES[round_mode]) >> source.nmant
    is_nan = isnan(x) if saturate else ~equal(inside, magnitude)
    return bitcast(where(is_nan, _code(np.nan, _E8M0), code).astype(UINT8), _E8M0)

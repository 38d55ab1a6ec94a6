"""Elementwise operations, with NumPy's broadcasting."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import BOOL, FLOAT32, INT64, Array, DType
from relay_onnx.core.graph import OPERATIONS, Operand, TensorType, Value
from relay_onnx.core.ops.checks import check
from relay_onnx.core.ops.shape import as_value, broadcast_shapes, broadcast_to, conform
from relay_onnx.core.primitive import Primitive
from relay_onnx.errors import ModelError

ELEMENTWISE: dict[str, Primitive] = {}
"""Operands share one dtype, never a half or an emulated one. Each dim is the result's, or the integer 1."""


def _broadcast_type(operands: tuple[Value, ...], dtype: DType) -> TensorType:
    columns = itertools.zip_longest(*(reversed(operand.shape) for operand in operands), fillvalue=1)
    return TensorType(tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1], dtype)


def _aligned(*operands: Value) -> list[Value]:
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return [conform(operand, shape) for operand in operands]


def _promoted(*operands: Operand) -> list[Value]:
    """Operands as values of one dtype. Integers of different widths are sloppy but unambiguous, so they widen."""
    given = list(dict.fromkeys(operand.dtype for operand in operands if isinstance(operand, Value)))
    if not given:
        given = [FLOAT32 if any(isinstance(operand, float) for operand in operands) else INT64]
    dtype = np.result_type(*given) if all(other.kind in "iu" for other in given) else given[0]
    if len(given) > 1 and any(other.kind not in "iu" for other in (*given, dtype)):
        raise ModelError(f"the operands must have one dtype, but have {' and '.join(map(dtypes.name_of, given))}")
    return [cast(as_value(operand, dtype), dtype) for operand in operands]


def _define(
    name: str,
    kinds: str,
    evaluate: Callable[..., Any],
    on_dims: Callable[..., Dim | None] | None = None,
    *,
    compares: bool = False,
) -> Callable[..., Value]:
    """`kinds` are the NumPy kind codes of the operands that the primitive accepts."""

    def evaluate_dims(*arrays: Array) -> Any:
        return np.frompyfunc(on_dims, len(arrays), 1)(*arrays) if on_dims else None

    def infer(*operands: Value) -> TensorType:
        return _broadcast_type(operands, BOOL if compares else operands[0].dtype)

    primitive = ELEMENTWISE[name] = Primitive(name, infer, evaluate, evaluate_dims, is_elementwise=True)

    def apply(*operands: Operand) -> Value:
        values = _promoted(*operands)
        dtype = values[0].dtype
        if dtypes.is_half(dtype) or dtypes.is_emulated(dtype):
            result = apply(*(cast(value, FLOAT32 if dtypes.is_float(dtype) else dtypes.INT32) for value in values))
            return result if compares else narrowed(result, dtype)
        if dtype.kind not in kinds:
            raise ModelError(f"{name} is not defined for {dtypes.name_of(dtype)}")
        values = _aligned(*values)
        return _without_neutral(name, values) if name in _NEUTRAL else primitive(*values)

    return apply


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def _without_neutral(name: str, operands: list[Value]) -> Value:
    """x * 1 and the like are x. Adding a float zero is not dropped, because it turns -0.0 into 0.0."""
    for x, other in [operands, operands[::-1]] if name in ("add", "mul") else [operands]:
        is_neutral = other.const is not None and other.size == 1 and other.const.item() == _NEUTRAL[name]
        if is_neutral and other.rank <= x.rank and (_NEUTRAL[name] == 1 or x.dtype.kind != "f"):
            return x
    return ELEMENTWISE[name](*operands)


def _divide_arrays(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_dims(a: Dim, b: Dim) -> Dim | None:
    if b == 0 or not dims.le(0, b):
        return None
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def _remainder_dims(a: Dim, b: Dim) -> Dim | None:
    quotient = _divide_dims(a, b)
    return None if quotient is None else a - b * quotient


def _on_truths(function: Callable[..., Dim]) -> Callable[..., Dim | None]:
    return lambda *xs: function(*xs) if all(dims.le(0, x) and dims.le(x, 1) for x in xs) else None


add = _define("add", "iuf", np.add, operator.add)
sub = _define("sub", "iuf", np.subtract, operator.sub)
mul = _define("mul", "iuf", np.multiply, operator.mul)
neg = _define("neg", "iuf", np.negative, operator.neg)
absolute = _define("abs", "iuf", np.abs, lambda a: dims.maximum(a, -a))
maximum = _define("max", "iuf", np.maximum, dims.maximum)  # NaN wins, here and in min
minimum = _define("min", "iuf", np.minimum, dims.minimum)
_div = _define("div", "iuf", _divide_arrays, _divide_dims)  # an integer divisor is never 0 or -1, here and in rem
_rem = _define("rem", "iuf", np.fmod, _remainder_dims)
_pow = _define("pow", "f", np.float_power)  # np.power takes x ** 0.5 for sqrt, which differs at -inf

equal = _define("equal", "iufbO", np.equal, dims.equal, compares=True)
less = _define("less", "iuf", np.less, dims.less, compares=True)
less_equal = _define("less_equal", "iuf", np.less_equal, lambda a, b: dims.less(a, b + 1), compares=True)
isnan = _define("isnan", "f", np.isnan, compares=True)

bit_and = _define("and", "iub", np.bitwise_and, _on_truths(dims.minimum))
bit_or = _define("or", "iub", np.bitwise_or, _on_truths(dims.maximum))
bit_xor = _define("xor", "iub", np.bitwise_xor, _on_truths(lambda a, b: 1 - dims.equal(a, b)))
_not = _define("not", "b", np.logical_not, lambda a: 1 - a)
shift_left = _define("shift_left", "iu", np.left_shift)  # by fewer bits than the type has, here and to the right
shift_right = _define("shift_right", "iu", np.right_shift)

floor = _define("floor", "f", np.floor)
ceil = _define("ceil", "f", np.ceil)
rint = _define("round", "f", np.rint)  # halves go to the even neighbour
sqrt = _define("sqrt", "f", np.sqrt)
exp = _define("exp", "f", np.exp)
log = _define("log", "f", np.log)
erf = _define("erf", "f", np.vectorize(math.erf, otypes=[float]))
sin = _define("sin", "f", np.sin)
cos = _define("cos", "f", np.cos)
tan = _define("tan", "f", np.tan)
asin = _define("asin", "f", np.arcsin)
acos = _define("acos", "f", np.arccos)
atan = _define("atan", "f", np.arctan)
sinh = _define("sinh", "f", np.sinh)
cosh = _define("cosh", "f", np.cosh)
tanh = _define("tanh", "f", np.tanh)
asinh = _define("asinh", "f", np.arcsinh)
acosh = _define("acosh", "f", np.arccosh)
atanh = _define("atanh", "f", np.arctanh)

WHERE = Primitive(
    "where",
    lambda condition, a, b: _broadcast_type((condition, a, b), a.dtype),
    np.where,
    lambda condition, a, b: condition * a + (1 - condition) * b,
    is_elementwise=True,
)
CAST = Primitive(
    "cast",
    lambda x, dtype: TensorType(x.shape, dtype),
    lambda x, dtype: x.astype(dtype),
    lambda x, dtype: np.frompyfunc(lambda dim: 1 - dims.equal(dim, 0), 1, 1)(x) if dtype == BOOL else x,
    is_elementwise=True,
)
"""Between NumPy's own numeric types. float16 converts only to and from float32."""
BITCAST = Primitive(
    "bitcast", lambda x, dtype: TensorType(x.shape, dtype), lambda x, dtype: x.view(dtype), is_elementwise=True
)
"""Between types of one size."""


NARROW = Primitive("narrow", lambda x: TensorType(x.shape, dtypes.FLOAT16), lambda x: x.astype(dtypes.FLOAT16))
"""A float32 result as the float16 that the model declares. Unlike a cast, a backend may skip it."""


def bit_not(x: Value) -> Value:
    return _not(x) if x.dtype == BOOL else x ^ np.invert(np.zeros((), x.dtype))


def _divide_integers(divide: Callable[..., Value], a: Value, b: Value) -> Value:
    """Divide by 1 in place of 0 and -1, which trap in hardware."""
    check(~equal(b, 0), "integer division by zero")
    if a.is_known and b.dims is not None and (folded := divide(a, b)).is_known:
        return folded
    return divide(a, where(equal(b, 0) | _is_minus_one(b), 1, b))


def _is_minus_one(x: Value) -> Value:
    return equal(x, -1) if x.dtype.kind == "i" else as_value(False, BOOL)


def div(a: Operand, b: Operand) -> Value:
    """True division for floats. Integers round towards zero."""
    a, b = _promoted(a, b)
    if a.dtype.kind not in "iu":
        return _div(a, b)
    quotient = _divide_integers(_div, a, b)
    return where(_is_minus_one(b), -quotient, quotient)


def rem(a: Operand, b: Operand) -> Value:
    """The remainder with the sign of the dividend, as C's % and fmod give."""
    a, b = _promoted(a, b)
    return _divide_integers(_rem, a, b) if a.dtype.kind in "iu" else _rem(a, b)


def power(base: Operand, exponent: Operand) -> Value:
    """For floats."""
    base, exponent = _promoted(base, exponent)
    if exponent.const is not None and exponent.size == 1 and exponent.rank <= base.rank:
        match float(exponent.const.item()):
            case 1:
                return base
            case 2:
                return base * base
            case 3:
                return base * base * base
    return _pow(base, exponent)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    if condition.dtype != BOOL:
        raise ModelError(f"a condition must be bool, not {condition.dtype.name}")
    condition, a, b = _aligned(condition, *_promoted(a, b))
    if condition.const is not None and (condition.const.all() or not condition.const.any()):
        return broadcast_to(a if condition.const.all() else b, _broadcast_type((condition, a, b), BOOL).shape)
    return WHERE(condition, a, b)


def cast(x: Value, dtype: DType) -> Value:
    """Floats round to the nearest float, and towards zero to an integer. Integers wrap around."""
    if x.dtype == dtype:
        return x
    if dtypes.is_emulated(x.dtype) or dtypes.is_emulated(dtype):
        return OPERATIONS["convert"](x, dtype)
    if dtypes.FLOAT16 in (x.dtype, dtype) and FLOAT32 not in (x.dtype, dtype):
        return cast(cast(x, FLOAT32), dtype)
    return CAST(x, dtype=dtype)


def widened(x: Value) -> Value:
    """A half float as the float32 that it is computed on as. Anything else stays as it is."""
    return cast(x, FLOAT32) if dtypes.is_half(x.dtype) else x


def narrowed(x: Value, dtype: DType) -> Value:
    """A float32 result as the half type of its operands."""
    return NARROW(x) if (x.dtype, dtype) == (FLOAT32, dtypes.FLOAT16) else cast(x, dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype.itemsize != dtype.itemsize:
        raise ModelError(f"cannot reinterpret {x.dtype.name} as {dtype.name}, which has another size")
    if earlier := x.made_by("bitcast"):
        x = earlier.inputs[0]
    return x if x.dtype == dtype else BITCAST(x, dtype=dtype)

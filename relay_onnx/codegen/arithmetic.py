"""The elementwise primitives on terms. float32 exp, erf and tanh are polynomials, so that they vectorise."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from relay_onnx.codegen.terms import Number, Term
from relay_onnx.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType

# Minimax fits of the relative error, lowest power first. In float32 each function is within 5e-7 of the truth.
_EXP = (1.0, 1.0, 0.499999934, 0.166665201, 0.0416683942, 0.00836878082, 0.00138144665)  # on [-ln 2 / 2, ln 2 / 2]
_ERF_LIMIT = 3.85
_ERF_ODD = (1.12837911, 0.187900141, 0.0524800196, 0.00367403193, 0.000285676564, 2.10825533e-06)
_ERF_EVEN = (1.0, 0.499855042, 0.113129959, 0.014785097, 0.00114552444, 3.87317523e-05)
_TANH_LIMIT = 9.0
_TANH_ODD = (1.0, 0.133810252, 0.0034955875, 2.06090735e-05, 1.33546507e-08)
_TANH_EVEN = (1.0, 0.467143416, 0.0258769803, 0.000328563387, 7.77655373e-07)

_GELU_LIMIT = 13.0
_LOG2_NORMAL_TAIL = (-1.00034047, -1.14574304, -0.47267447, -0.04080798, 0.00320906)
"""Its power of two is within 4e-4 of the tail up to 3, and from there to the limit a GELU within 2e-6."""

_LN2_HIGH = 0.693359375  # few bits, so that a multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_SUBNORMAL_BITS = 24
EXPONENT_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, with an exponent's bias, in the low bits


def fma(a: Term, b: Number, c: Number) -> Term:
    return a.code.function("fma", *a.code.alike(a, b, c)) if a.dtype.kind == "f" else a * b + c


def at_least(x: Term, low: Number) -> Term:
    """A NaN in x stays, here and in `at_most`."""
    return (x < low).select(low, x)


def at_most(x: Term, high: Number) -> Term:
    return (x > high).select(high, x)


def isnan(x: Term) -> Term:
    return ~x.equals(x)


def maximum(a: Term, b: Term) -> Term:
    return isnan(b).select(b, at_least(a, b)) if a.dtype.kind == "f" else at_least(a, b)


def minimum(a: Term, b: Term) -> Term:
    return isnan(b).select(b, at_most(a, b)) if a.dtype.kind == "f" else at_most(a, b)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    return functools.reduce(lambda total, c: fma(x, total, c), coefficients[-3::-1], fma(x, *coefficients[:-3:-1]))


def _reduced_exp(x: Term, ln2_parts: Sequence[float], lift: int = 0) -> tuple[Term, Term]:
    """exp(x) as m and n, where it is m * 2**n. The second is a float that has n + 127 in its low bits.

    `lift` moves so many powers of two from m to n.
    """
    shifted = fma(x, 1 / math.log(2), EXPONENT_ROUNDER + lift)
    whole = shifted - (EXPONENT_ROUNDER + lift)
    rest = functools.reduce(lambda rest, part: fma(whole, -part, rest), ln2_parts, x)
    return polynomial(rest, [coefficient / 2**lift for coefficient in _EXP]), shifted


def power_of_two(biased_exponent: Term) -> Term:
    return (biased_exponent.view(UINT32) << 23).view(FLOAT32)


def exp(x: Term) -> Term:
    if x.dtype != FLOAT32:
        return x.code.function("exp", x)
    mantissa, shifted = _reduced_exp(at_most(at_least(x, -104.0), 89.0), (_LN2_HIGH, _LN2_LOW))
    twice_biased = shifted.view(INT32) - (0x4B400000 - 127)
    half = twice_biased >> 1  # two steps reach infinity and the subnormals
    return mantissa * power_of_two(half) * power_of_two(twice_biased - half)


def exp_of_negative(x: Term, *, keeps_subnormals: bool = False) -> Term:
    """A shorter exp for x <= 0, which loses no more than rounding x did. Subnormals would slow a product down."""
    if x.dtype != FLOAT32:
        return exp(x)
    lift = _SUBNORMAL_BITS * keeps_subnormals
    least = -(127 + lift) * math.log(2)  # the bits of 2**-127 are those of 0
    mantissa, shifted = _reduced_exp(at_least(x, least), [math.log(2)], lift)
    return mantissa * power_of_two(shifted)


def _one_plus_exp(x: Term) -> Term:
    """It is 1 long before exp is subnormal, and so takes fewer steps."""
    if x.dtype != FLOAT32:
        return 1 + exp(x)
    mantissa, shifted = _reduced_exp(at_most(at_least(x, -80.0), 89.0), [math.log(2)], lift=-1)
    return fma(mantissa, power_of_two(shifted), 1.0)


def _saturating(x: Term, limit: float, odd: Sequence[float], even: Sequence[float]) -> Term:
    """An odd rational function that is exactly 1 from `limit` on."""
    square = x * x
    ratio = x * polynomial(square, odd) / polynomial(square, even)
    return at_most(at_least((square > limit * limit).select(x, ratio), -1.0), 1.0)


def erf(x: Term) -> Term:
    return _saturating(x, _ERF_LIMIT, _ERF_ODD, _ERF_EVEN) if x.dtype == FLOAT32 else x.code.function("erf", x)


def tanh(x: Term) -> Term:
    return _saturating(x, _TANH_LIMIT, _TANH_ODD, _TANH_EVEN) if x.dtype == FLOAT32 else x.code.function("tanh", x)


def _coarse_gelu(x: Term) -> Term:
    """What separates it from a ReLU is |x| times the normal distribution's tail."""
    magnitude = x.code.function("fabs", x)
    relu = fma(x, 0.5, 0.5 * magnitude)  # NaN for -inf, as the exact formula gives
    distance = at_most(magnitude, _GELU_LIMIT)
    tail = x.code.function("coarse_exp2", polynomial(distance, _LOG2_NORMAL_TAIL))
    return fma(_negative(distance), tail, relu)


def cast(x: Term, dtype: DType) -> Term:
    if x.dtype.kind != "f" or dtype.kind == "f" or dtype == BOOL:
        return x.astype(dtype)
    wide = INT64 if dtype.itemsize == 8 or dtype == UINT32 else INT32
    limit = 2.0 ** (8 * wide.itemsize - 1)
    signed = x.code.truncated(x, wide).astype(dtype)
    if dtype != UINT64:
        return signed
    is_large = (x >= limit) & (x < 2 * limit)
    return is_large.select(is_large.select(x, 0).astype(UINT64), signed)


def _library(name: str) -> Callable[..., Term]:
    return lambda *operands: operands[0].code.function(name, *operands[0].code.alike(*operands))


def _exact(combine: Callable[[Term, Term], Term]) -> Callable[[Term, Term], Term]:
    return lambda a, b: combine(a, b) if a.dtype.kind == "f" else a.code.wrapping(combine, a, b)


def _negative(x: Term) -> Term:
    return x * -1.0 if x.dtype.kind == "f" else x.code.wrapping(operator.sub, x.code.literal(0, x.dtype), x)


RULES: dict[str, Callable[..., Term]] = {
    "add": _exact(operator.add),
    "sub": _exact(operator.sub),
    "mul": _exact(operator.mul),
    "div": operator.truediv,
    "rem": lambda a, b: _library("fmod")(a, b) if a.dtype.kind == "f" else a % b,
    "neg": _negative,
    "abs": lambda x: _library("fabs")(x) if x.dtype.kind == "f" else (x < 0).select(_negative(x), x),
    "max": maximum,
    "min": minimum,
    "equal": Term.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "isnan": isnan,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "round": _library("rint"),
    "exp": exp,
    "erf": erf,
    "tanh": tanh,
    **{name: _library(name) for name in ("pow", "floor", "ceil", "sqrt", "log", "sin", "cos", "tan", "sinh", "cosh")},
    **{name: _library(name) for name in ("asin", "acos", "atan", "asinh", "atanh")},
    "acosh": lambda x: _library("acosh")(at_least(x, 0.0)),  # musl's gives numbers for some negative ones
    "where": Term.select,
    "cast": cast,
    "bitcast": Term.view,
    "to_bfloat16": lambda x: x.code.to_bfloat16(x),
    "copy": lambda x: x,
    "relu": lambda x: at_least(x, 0),
    "clip": lambda x, low, high: at_most(at_least(x, low), high),
    "sigmoid": lambda x: 1 / _one_plus_exp(_negative(x)),
    "gelu": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "coarse_gelu": _coarse_gelu,
    # (1 + tanh(u)) / 2 as a sigmoid, which does not cancel for negative x.
    "gelu_tanh": lambda x: x / _one_plus_exp(-math.sqrt(8 / math.pi) * x * fma(x * x, 0.044715, 1.0)),
}
"""For each elementwise primitive, its result from its operands and parameters."""

LONG_CHAINS = frozenset({"exp", "erf", "tanh", "sigmoid", "gelu", "coarse_gelu", "gelu_tanh"})
"""The rules whose many steps each wait for the last. Several vectors side by side take little longer than one."""

COMBINERS: dict[str, Callable[[Term, Term], Term]] = {
    "sum": RULES["add"],
    "prod": RULES["mul"],
    "max": maximum,
    "min": minimum,
}


def apply(name: str, *operands: Term) -> Term:
    return RULES[name](*operands)


def across_each(combine: Callable[[Term, Term], Term], vectors: Sequence[Term]) -> Term:
    """`across_lanes` of as many vectors as each has lanes, as one vector. It takes a quarter of the steps."""
    lanes = len(vectors)
    run = lanes
    while len(vectors) > 1:
        run //= 2
        fronts = [lane for lane in range(2 * lanes) if lane // run % 2 == 0]
        backs = [lane + run for lane in fronts]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffled(fronts, b), a.shuffled(backs, b)) for a, b in pairs]
    return vectors[0]


def across_lanes(combine: Callable[[Term, Term], Term], vector: Term) -> Term:
    half = vector.lanes // 2
    if half == 0:
        return vector
    result = across_lanes(combine, combine(vector.part(0, half), vector.part(half, half)))
    return combine(result, vector.part(2 * half, 1)) if vector.lanes % 2 else result

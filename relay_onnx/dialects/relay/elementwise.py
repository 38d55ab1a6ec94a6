"""Elementwise primitives. TVM simplifies floats as if they were reals, and integers as if they never wrapped."""

from collections.abc import Callable

import numpy as np
from tvm import relay

from relay_onnx.core import Value, dtypes
from relay_onnx.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType
from relay_onnx.dialects.relay.expressions import Expr, constant, name_of, negation
from relay_onnx.dialects.relay.floats import round_to_even
from relay_onnx.dialects.relay.rules import Site, emits

_SAME_NAME = ("abs", "floor", "ceil", "sqrt", "exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan")
_DIRECT = {name: getattr(relay, name) for name in (*_SAME_NAME, "tanh", "asinh", "acosh", "atanh", "isnan")} | {
    "less": relay.less,
    "less_equal": relay.less_equal,
    "shift_left": relay.left_shift,
    "shift_right": relay.right_shift,
    "or": relay.bitwise_or,  # also for booleans, since TVM takes `a <= b or b < a` to be true of NaN
    "not": negation,
    "where": relay.where,
}


@emits(*_DIRECT)
def _direct(site: Site, *operands: Value) -> Expr:
    return _DIRECT[site.node.op.name](*map(site.read, operands))


@emits("and")
def _and(site: Site, a: Value, b: Value) -> Expr:
    return (relay.logical_and if a.dtype == BOOL else relay.bitwise_and)(site.read(a), site.read(b))


@emits("xor")
def _xor(site: Site, a: Value, b: Value) -> Expr:
    return (relay.logical_xor if a.dtype == BOOL else relay.bitwise_xor)(site.read(a), site.read(b))


@emits("round")
def _round(site: Site, x: Value) -> Expr:
    return round_to_even(site.read(x), x.dtype)


@emits("sinh", "cosh")
def _hyperbolic(site: Site, x: Value) -> Expr:
    """TVM builds both from exp, which overflows too early, and cancels for a small sinh."""
    wide = _converted(site.read(x), x.dtype, dtypes.FLOAT64)
    if site.node.op.name == "cosh":
        return _converted(relay.cosh(wide), dtypes.FLOAT64, x.dtype)
    series = wide * (constant(1, "float64") + wide * wide * constant(1 / 6, "float64"))
    is_small = relay.abs(wide) < constant(1e-3, "float64")
    return _converted(relay.where(is_small, series, relay.sinh(wide)), dtypes.FLOAT64, x.dtype)


@emits("max", "min")
def _extreme(site: Site, a: Value, b: Value) -> Expr:
    is_max = site.node.op.name == "max"
    if a.dtype.kind != "f":
        return (relay.maximum if is_max else relay.minimum)(site.read(a), site.read(b))
    a, b = (b, a) if b.const is not None else (a, b)
    x = site.read(a)
    y = site.read(b)
    takes_x = y < x if is_max else x < y
    if a.const is None or np.isnan(a.const).any():
        takes_x = relay.bitwise_or(takes_x, relay.isnan(x))
    return relay.where(takes_x, x, y)


@emits("equal")
def _equal(site: Site, a: Value, b: Value) -> Expr:
    same = relay.equal(site.read(a), site.read(b))
    if a.dtype.kind == "f" and _may_cancel(a, b):
        return relay.logical_and(same, negation(relay.isnan(site.read(a))))
    return same


@emits("neg")
def _neg(site: Site, x: Value) -> Expr:
    if x.dtype.kind == "f":
        return site.read(x) * constant(-1, x.dtype)  # relay.negative is 0 - x, which never gives -0.0
    return _arithmetic("sub", x.dtype)(constant(0, x.dtype), site.read(x))


@emits("add", "sub", "mul", "div", "rem", "pow")
def binary(site: Site, a: Value, b: Value) -> Expr:
    name = site.node.op.name
    hidden = [_is_mishandled(name, operand) for operand in (a, b)]
    x, y = (
        constant(operand.const.reshape(1), operand.dtype) if hide and operand.const is not None else site.read(operand)
        for operand, hide in zip((a, b), hidden, strict=True)
    )
    if a.dtype.kind == "f" and name == "sub" and _may_cancel(a, b):
        result = x + y * constant(-1, a.dtype)
    else:
        if a.dtype.kind == "f" and name in ("add", "mul"):
            x = _in_order(name, x, a, b)
            y = _in_order(name, y, b, a)
        result = _arithmetic(name, a.dtype)(x, y)
    return relay.reshape(result, ()) if any(hidden) and not site.shape else result


def _is_mishandled(name: str, operand: Value) -> bool:
    """TVM sees the value of a scalar: x * 0 becomes 0, and x / c becomes x * (1 / c). A vector of one hides it."""
    if operand.const is None or operand.rank or operand.dtype.kind != "f":
        return False
    return name in ("div", "rem", "pow") or not 0 < abs(operand.const.item()) < np.inf


def _in_order(name: str, expr: Expr, operand: Value, other: Value) -> Expr:
    """Keep SimplifyExpr from regrouping (x + c) + d, (x + c) * d and (x * c) * d."""
    inner = operand.made_by("add", name)
    regroups = inner and other.const is not None and any(value.const is not None for value in inner.inputs)
    return relay.copy(expr) if regroups and isinstance(expr, relay.Call) and expr.op.name != "nn.bias_add" else expr


_SEEN_THROUGH = ("add", "where", "max", "min", "relu", "reshape", "transpose", "broadcast", "slice", "take", "concat")


def _may_cancel(a: Value, b: Value) -> bool:
    """Whether TVM might find x - x, (x + y) - y or x == x once it has inlined both, and so lose NaN or rounding."""

    def parts(value: Value, depth: int) -> set[Value]:
        node = value.made_by(*_SEEN_THROUGH) if depth else None
        return {value}.union(*(parts(operand, depth - 1) for operand in (node.inputs if node else ())))

    if a.is_known or b.is_known:  # equal constants are different Values
        return bool((b if a.is_known else a).made_by("add", "where", "max", "min"))
    return not parts(a, 3).isdisjoint(parts(b, 3))


_ARITHMETIC = {
    "add": relay.add,
    "sub": relay.subtract,
    "mul": relay.multiply,
    "div": relay.divide,
    "rem": relay.mod,
    "pow": relay.power,
}


def _arithmetic(name: str, dtype: DType) -> Callable[[Expr, Expr], Expr]:
    """TVM promises LLVM that wide unsigned arithmetic never overflows, so it is done in ways that do not."""
    operator: Callable[[Expr, Expr], Expr] = _ARITHMETIC[name]
    if dtype == UINT64 and name in _WRAPPING:
        return _WRAPPING[name]
    if dtype == UINT32 and name in _WRAPPING:
        return lambda a, b: _converted(operator(_widened(a, name == "sub"), _widened(b, False)), UINT64, dtype)
    return operator


def _widened(x: Expr, can_lend: bool) -> Expr:
    borrow = 2**32 if can_lend else 0
    if isinstance(x, relay.Constant):
        return constant(x.data.numpy().astype(UINT64) + np.uint64(borrow), UINT64)
    wide = relay.cast(x, "uint64")
    return relay.bitwise_or(wide, constant(borrow, UINT64)) if can_lend else wide


def _masked(x: Expr, mask: int) -> Expr:
    """Constants are folded here and below, since Relay would compile a kernel to do it."""
    if isinstance(x, relay.Constant):
        return constant(x.data.numpy() & np.uint64(mask), UINT64)
    return relay.bitwise_and(x, constant(mask, UINT64))


def _high_half(x: Expr) -> Expr:
    if isinstance(x, relay.Constant):
        return constant(x.data.numpy() >> np.uint64(32), UINT64)
    return relay.right_shift(x, constant(32, UINT64))


def _wrapping_add(a: Expr, b: Expr) -> Expr:
    low_sum = _masked(a, 2**63 - 1) + _masked(b, 2**63 - 1)
    return relay.bitwise_xor(low_sum, _masked(relay.bitwise_xor(a, b), 2**63))


def _wrapping_sub(a: Expr, b: Expr) -> Expr:
    ones = constant(2**64 - 1, UINT64)
    return relay.bitwise_xor(_wrapping_add(relay.bitwise_xor(a, ones), b), ones)


def _wrapping_mul(a: Expr, b: Expr) -> Expr:
    mask = constant(2**32 - 1, UINT64)
    half = constant(32, UINT64)
    (a_low, a_high), (b_low, b_high) = ((_masked(x, 2**32 - 1), _high_half(x)) for x in (a, b))
    low = a_low * b_low
    high = relay.right_shift(low, half) + relay.bitwise_and(a_low * b_high, mask)
    high += relay.bitwise_and(a_high * b_low, mask)
    return relay.bitwise_or(relay.left_shift(high, half), relay.bitwise_and(low, mask))


_WRAPPING = {"add": _wrapping_add, "sub": _wrapping_sub, "mul": _wrapping_mul}


@emits("bitcast")
def _bitcast(site: Site, x: Value, *, dtype: DType) -> Expr:
    if name_of(dtype) == name_of(x.dtype):
        return site.read(x)
    if BOOL in (dtype, x.dtype):
        return relay.cast(site.read(x), name_of(dtype))
    return relay.reinterpret(site.read(x), name_of(dtype))


@emits("cast")
def _cast(site: Site, x: Value, *, dtype: DType) -> Expr:
    expr = site.read(x)
    if x.made_by("cast", "clip"):
        expr = relay.copy(expr)  # SimplifyExpr would drop the cast between, even where it rounds
    elif x.made_by("add", "sub", "mul", "neg", "shift_left") and x.dtype.kind in "iu" and x.dtype.itemsize < 4:
        expr = _converted(_converted(expr, x.dtype, _other_sign(x.dtype)), _other_sign(x.dtype), x.dtype)
    return _converted(expr, x.dtype, dtype)


def _other_sign(dtype: DType) -> DType:
    return np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")


def _converted(x: Expr, source: DType, target: DType) -> Expr:
    if source == target:
        return x
    if source.kind == "f" and target == BOOL:
        return negation(relay.equal(x, constant(0, source)))  # the cast makes NaN false
    if source.kind == "f" and target.kind in "iu" and target not in (INT32, INT64, UINT64):
        wide = INT64 if target == UINT32 else INT32  # so that it wraps around, as in onnxruntime
        return _converted(relay.cast(x, wide.name), wide, target)
    if source.kind in "iu" and target.kind in "iu" and not np.can_cast(source, target):
        # TVM's range analysis takes it that a cast never wraps. It does not look into a reinterpret.
        between = _other_sign(target)
        return relay.reinterpret(x if source == between else relay.cast(x, between.name), target.name)
    return relay.cast(x, target.name)


def _is_wide_float(x: Value, **_: object) -> bool:
    return x.dtype in (FLOAT32, dtypes.FLOAT64)


@emits("relu", when=lambda x: _is_wide_float(x) or x.dtype.kind in "iu")
def _relu(site: Site, x: Value) -> Expr:
    return relay.nn.relu(site.read(x))


@emits("clip", when=lambda x, low, high: _is_wide_float(x) and low <= high)
def _clip(site: Site, x: Value, *, low: float, high: float) -> Expr:
    return relay.clip(site.read(x), float(low), float(high))


@emits("sigmoid", when=_is_wide_float)
def _sigmoid(site: Site, x: Value) -> Expr:
    return relay.sigmoid(site.read(x))

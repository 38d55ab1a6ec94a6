"""Readers of the operators that work along axes."""

from functools import partial
from typing import Any

import numpy as np

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import INT32
from relay_onnx.dialects.relay.readers.table import READERS, ints, reads


def _axes(attrs: Any, x: Value) -> tuple[int, ...]:
    if attrs.axis is None:
        return tuple(range(x.rank))
    given = ops.axes_of(ints(attrs.axis), x.rank)
    return tuple(axis for axis in range(x.rank) if (axis in given) != bool(attrs.exclude))


def _reduce(op: str, attrs: Any, x: Value) -> Value:
    axes = _axes(attrs, x)
    product = x.made_by("mul")
    if op == "sum" and product and axes == (x.rank - 1,) and (matrices := _outer_factors(*product.inputs)):
        total = ops.matmul(*matrices)
        return total[..., None] if attrs.keepdims else total
    return ops.reduce(op, x, axes, bool(attrs.keepdims))


def _outer_factors(a: Value, b: Value) -> tuple[Value, Value] | None:
    """The matrices of a product that `lowering` has spelled out for want of a schedule."""
    if min(a.rank, b.rank) < 3 or (a.shape[-2], b.shape[-3]) != (1, 1) or a.shape[-1] != b.shape[-1]:
        return None
    return None if isinstance(a.shape[-1], int) else (ops.squeeze(a, -2), ops.squeeze(b, -3).T)


_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "any": "max", "all": "min"}
READERS.update({name: partial(_reduce, op) for name, op in _REDUCTIONS.items()})


@reads("mean")
def _mean(attrs: Any, x: Value) -> Value:
    return ops.mean(x, _axes(attrs, x), bool(attrs.keepdims))


@reads("variance")
def _variance(attrs: Any, x: Value, centre: Value) -> Value | None:
    return None if attrs.unbiased else _mean(attrs, (x - centre) * (x - centre))


def _arg_reduce(op: str, attrs: Any, x: Value) -> Value | None:
    axes = _axes(attrs, x)
    if len(axes) != 1 or attrs.select_last_index:
        return None
    positions = ops.ARG_REDUCE(ops.computable(x), op=op, axis=axes[0]).astype(INT32)
    return positions if attrs.keepdims else ops.squeeze(positions, axes)


def _cumulative(op: str, attrs: Any, x: Value) -> Value | None:
    is_plain = attrs.axis is not None and not attrs.exclusive and attrs.dtype in ("", x.dtype.name)
    return ops.cumulative(op, x, int(attrs.axis)) if is_plain else None


READERS.update({f"arg{op}": partial(_arg_reduce, op) for op in ("max", "min")})
READERS.update({f"cum{op}": partial(_cumulative, op) for op in ("sum", "prod")})


@reads("argsort")
def _argsort(attrs: Any, x: Value) -> Value | None:
    return ops.argsort(x, int(attrs.axis)).astype(np.dtype(str(attrs.dtype))) if attrs.is_ascend else None


@reads("nn.softmax", "nn.fast_softmax")
def _softmax(attrs: Any, x: Value) -> Value:
    return ops.narrowed(ops.softmax(ops.widened(x), axis=attrs.axis % x.rank), x.dtype)


@reads("nn.log_softmax")
def _log_softmax(attrs: Any, x: Value) -> Value:
    return ops.narrowed(ops.log_softmax(ops.widened(x), axis=attrs.axis % x.rank), x.dtype)


@reads("nn.layer_norm")
def _layer_norm(attrs: Any, x: Value, *vectors: Value) -> Value | None:
    if attrs.axis % x.rank != x.rank - 1 or not (attrs.center and attrs.scale):
        return None
    return ops.narrowed(ops.layer_norm(*map(ops.widened, (x, *vectors)), epsilon=attrs.epsilon), x.dtype)


@reads("nn.batch_norm")
def _batch_norm(attrs: Any, x: Value, *vectors: Value) -> list[Value] | None:
    if not (attrs.center and attrs.scale):
        return None
    operands = map(ops.widened, (ops.moveaxis(x, attrs.axis, 1), *vectors))
    result = ops.moveaxis(ops.batch_norm(*operands, epsilon=attrs.epsilon), 1, attrs.axis)
    return [ops.narrowed(result, x.dtype), *vectors[2:]]

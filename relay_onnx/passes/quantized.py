"""Finding products of 8-bit integers."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.dtypes import FLOAT32, INT32, INT64, UINT8
from relay_onnx.core.rewrite import rewrite

_MAX_DEPTH = 2**31 // 255**2
"""More products than this could overflow, which they would not in floats."""


class _Quantized(NamedTuple):
    """All have one rank."""

    stored: Value
    scale: Value
    zero: Value


def form_integer_products(graph: Graph) -> Graph:
    """A product of dequantised operands becomes a product of their integers, and then a scale."""
    has_any = any(node.op is ops.dequantize for node in graph.walk())
    return rewrite(graph, _integer_product) if has_any else graph


def _integer_product(node: Node, inputs: Sequence[Value]) -> Value | None:
    if node.op not in (ops.MATMUL, ops.CONV):
        return None
    x = _quantized(inputs[0])
    w = _quantized(inputs[1])
    if x is None or w is None or x.scale.size != 1 or w.stored.const is None or w.zero.const is None:
        return None
    summed = range(1, w.stored.rank) if node.op is ops.CONV else [w.stored.rank - 2]
    depth = math.prod(w.stored.const.shape[axis] for axis in summed)
    if any(w.scale.shape[axis] != 1 for axis in summed) or depth > _MAX_DEPTH:
        return None
    if node.op is ops.MATMUL:
        total = ops.INTEGER_MATMUL(x.stored, w.stored, x.zero.reshape(), w.zero)
        return total.astype(FLOAT32) * (x.scale.reshape() * w.scale)
    if w.stored.shape[1] == 1:  # a stencil, which gains nothing
        return None
    w_zero = w.zero.reshape() if w.zero.size == 1 else w.zero.reshape(w.zero.size)
    total = ops.INTEGER_CONV(x.stored, w.stored, x.zero.reshape(), w_zero, **node.params)
    return total.astype(FLOAT32) * (x.scale.reshape() * ops.moveaxis(w.scale, 0, 1))


def _quantized(x: Value) -> _Quantized | None:
    if dequantize := x.made_by("dequantize"):
        stored, *parameters = dequantize.inputs
        spread = (ops.along(part, dequantize.params["axis"], x.rank) for part in parameters)
        return _Quantized(stored, *(part.reshape(*[1] * (x.rank - part.rank), *part.shape) for part in spread))
    view = x.made_by("reshape", "transpose")
    if not view or not (found := _quantized(view.inputs[0])):
        return None
    if view.op is ops.TRANSPOSE:
        return _Quantized(*(view.op(part, **view.params) for part in found))
    if found.scale.size != 1:
        return None
    ones = [1] * x.rank
    return _Quantized(view.op(found.stored, **view.params), found.scale.reshape(*ones), found.zero.reshape(*ones))


def restore_integer_products(graph: Graph) -> Graph:
    """Where they have been spelled out, as int32 products of bytes less their zero points."""

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if node.op not in (ops.MATMUL, ops.CONV) or node.output.dtype != INT32 or inputs[1].size == 0:
            return None
        x = _uncentred(inputs[0])
        is_conv = node.op is ops.CONV
        w = _uncentred(inputs[1]) or _as_bytes(inputs[1], range(1, inputs[1].rank) if is_conv else [-2])
        if x is None or w is None:
            return None
        if is_conv:
            return ops.INTEGER_CONV(x[0], w[0], x[1], w[1].reshape(*w[1].shape[:1]), **node.params)
        return ops.INTEGER_MATMUL(x[0], w[0], x[1], w[1])

    has_any = any(node.op in (ops.MATMUL, ops.CONV) and node.output.dtype == INT32 for node in graph.walk())
    return rewrite(graph, rule) if has_any else graph


def _uncentred(x: Value) -> tuple[Value, Value] | None:
    """Bytes, and their scalar zero point."""
    if (view := x.made_by("reshape", "transpose")) and (found := _uncentred(view.inputs[0])):
        return view.op(found[0], **view.params), found[1]
    difference = x.made_by("sub")
    wide, zero = difference.inputs if difference else (x, ops.constant(0, INT32))
    cast = wide.made_by("cast")
    if not cast or not ops.is_byte(dtype := cast.inputs[0].dtype) or zero.size != 1 or wide.shape != x.shape:
        return None
    if zero.const is not None and zero.const == zero.const.astype(dtype):
        return cast.inputs[0], zero.astype(dtype).reshape()
    narrow = zero.made_by("cast")
    return (cast.inputs[0], narrow.inputs[0].reshape()) if narrow and narrow.inputs[0].dtype == dtype else None


def _as_bytes(weights: Value, summed: Iterable[int]) -> tuple[Value, Value] | None:
    """Constants as uint8s, and a zero point for each of their outputs."""
    if weights.const is None:
        return None
    zero = -weights.const.min(tuple(summed), keepdims=True, initial=0).astype(INT64)
    stored = weights.const + zero
    return (ops.constant(stored, UINT8), ops.constant(zero, UINT8)) if max(stored.max(), zero.max()) < 256 else None

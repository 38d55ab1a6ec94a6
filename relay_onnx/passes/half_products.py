"""A float32 product of numbers that were float16 or bfloat16 becomes a product of those."""

from collections.abc import Callable, Sequence

import numpy as np

from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.dtypes import FLOAT16, FLOAT32, UINT16, UINT32
from relay_onnx.core.rewrite import as_constant, rewrite

_HALF_PRODUCTS = {ops.MATMUL: ops.half_matmul, ops.CONV: ops.half_conv}


def form_half_products(graph: Graph) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        halves = _narrowed(*inputs) if node.op in _HALF_PRODUCTS else None
        return halves and _HALF_PRODUCTS[node.op](*halves, **node.params)

    return rewrite(graph, rule)


def _narrowed(a: Value, b: Value) -> tuple[Value, Value] | None:
    """The very same numbers, both as float16 or both as the uint16 bits of bfloat16, if they are known to fit."""
    if a.dtype != FLOAT32:
        return None
    for narrow in (_as_float16, _as_bfloat16):
        left = _through_views(a, narrow)
        if left is not None and (right := _through_views(as_constant(b), narrow)) is not None:
            return left, right
    return None


def _through_views(x: Value, narrow: Callable[[Value], Value | None]) -> Value | None:
    view = x.made_by("reshape", "transpose", "broadcast", "slice")
    if view is None:
        return narrow(x)
    source = _through_views(view.inputs[0], narrow)
    return None if source is None else view.op(source, **view.params)


def _as_float16(x: Value) -> Value | None:
    if x.const is not None:
        with np.errstate(over="ignore"):
            rounded = x.const.astype(FLOAT16)
        return ops.constant(rounded) if np.array_equal(rounded, x.const) else None
    cast = x.made_by("cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype == FLOAT16 else None


def _as_bfloat16(x: Value) -> Value | None:
    """A bfloat16 is decoded by moving its bits to the top of a float32."""
    if x.const is not None:
        bits = x.const.view(UINT32)
        return None if (bits & 0xFFFF).any() else ops.constant((bits >> 16).astype(UINT16))
    bitcast = x.made_by("bitcast")
    shift = bitcast and bitcast.inputs[0].made_by("shift_left")
    if not shift or shift.inputs[1].const is None or shift.inputs[1].const.ravel().tolist() != [16]:
        return None
    cast = shift.inputs[0].made_by("cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype == UINT16 else None

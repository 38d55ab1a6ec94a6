"""Primitives that work along axes."""

from collections.abc import Sequence

import numpy as np
from tvm import relay

from relay_onnx.core import Value, dims
from relay_onnx.core.dtypes import INT32, INT64, UINT64
from relay_onnx.dialects.relay.expressions import Expr, constant, unfused
from relay_onnx.dialects.relay.floats import Order
from relay_onnx.dialects.relay.rules import Site, emits

_REDUCERS = {"sum": relay.sum, "prod": relay.prod, "max": relay.max, "min": relay.min}


@emits("reduce")
def _reduce(site: Site, x: Value, *, op: str, axes: Sequence[int]) -> Expr:
    if x.dtype.kind == "f" and op in ("max", "min"):
        order = Order(x.dtype, nan_is_least=op == "min")
        return order.number(_REDUCERS[op](order.key(site.read(x)), list(axes), keepdims=True))
    return _REDUCERS[op](site.read(x), list(axes), keepdims=True)


@emits("mean", when=lambda x, axes: dims.is_static(x.shape[axis] for axis in axes))
def _mean(site: Site, x: Value, *, axes: Sequence[int]) -> Expr:
    if x.rank == 4 and tuple(axes) == (2, 3):
        return relay.nn.global_avg_pool2d(site.read(x))
    return relay.mean(site.read(x), list(axes), keepdims=True)


@emits("arg_reduce", when=lambda x, op, axis: x.dtype.kind == "f" or x.dtype.itemsize < 4)
def _arg_reduce(site: Site, x: Value, *, op: str, axis: int) -> Expr:
    """Relay gives -1 if every element is the extreme of its type, which these keys never are."""
    if x.dtype.kind == "f":
        keys = Order(x.dtype, nan_is_least=op == "min").rank(site.read(x))
    else:
        keys = relay.cast(site.read(x), "int32")
    return relay.cast((relay.argmax if op == "max" else relay.argmin)(unfused(keys), axis, keepdims=True), "int64")


@emits("cumulative")
def _cumulative(site: Site, x: Value, *, op: str, axis: int) -> Expr:
    return (relay.cumsum if op == "sum" else relay.cumprod)(site.read(x), axis, x.dtype.name, exclusive=False)


@emits("argsort")
def _argsort(site: Site, x: Value) -> Expr:
    """TVM's sort is stable, but knows neither NaN nor unsigned and narrow integers."""
    keys = site.read(x)
    if x.dtype.kind == "f":
        keys = Order(x.dtype).rank(keys)
    elif x.dtype == UINT64:
        keys = relay.reinterpret(relay.bitwise_xor(keys, constant(2**63, UINT64)), "int64")
    elif x.dtype not in (INT32, INT64):
        keys = relay.cast(keys, np.promote_types(x.dtype, INT32).name)
    return relay.argsort(keys, dtype="int64")

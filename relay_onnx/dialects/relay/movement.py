"""Primitives that make tensors or move their elements."""

from collections.abc import Sequence

import numpy as np
from tvm import relay

from relay_onnx.core import Dim, Shape, Value, dims
from relay_onnx.core.dtypes import BOOL, INT64
from relay_onnx.dialects.relay.expressions import Expr, constant
from relay_onnx.dialects.relay.floats import Order
from relay_onnx.dialects.relay.rules import Site, emits
from relay_onnx.dialects.relay.sizes import with_fixed_dims

_NARROW_ROW = 16
"""scatter_nd starts the thread pool once for each row, which pays only for rows longer than this."""


@emits("iota")
def _iota(site: Site, *, size: Dim) -> Expr:
    return site.sizes.iota(size)


@emits("reshape")
def _reshape(site: Site, x: Value, *, shape: Shape) -> Expr:
    return site.sizes.reshape(site.read(x), x.shape, shape)


@emits("broadcast")
def _broadcast(site: Site, x: Value, *, shape: Shape) -> Expr:
    if x.const is not None and x.rank < len(shape):  # spares Relay a kernel to fold the reshape with
        leading = x.const.reshape((1,) * (len(shape) - x.rank) + x.const.shape)
        return site.sizes.broadcast(constant(leading, x.dtype), leading.shape, shape)
    return site.sizes.broadcast(site.read(x), x.shape, shape)


@emits("transpose")
def _transpose(site: Site, x: Value, *, axes: Sequence[int]) -> Expr:
    return relay.transpose(site.read(x), axes)


@emits("concat")
def _concat(site: Site, *parts: Value, axis: int) -> Expr:
    return relay.concatenate([site.read(part) for part in parts], axis)


@emits("pad", when=lambda x, fill, widths: x.dtype.kind in "iuf")
def _pad(site: Site, x: Value, fill: Value, *, widths: Sequence[tuple[Dim, Dim]]) -> Expr:
    if all(map(dims.is_static, widths)):
        return relay.nn.pad(site.read(x), widths, site.read(fill))
    padded = relay.nn.pad(site.read(x), site.sizes.tensor(np.array(widths, object), INT64), site.read(fill))
    return with_fixed_dims(padded, site.shape)


@emits("slice")
def _slice(site: Site, x: Value, *, starts: Shape, steps: Sequence[int], shape: Shape) -> Expr:
    result = site.read(x)
    fixed = []
    for axis, (length, start, step, size) in enumerate(zip(x.shape, starts, steps, shape, strict=True)):
        if (start, step, size) == (0, 1, length):
            continue
        if isinstance(length, int) and isinstance(start, int) and isinstance(size, int):
            stop = start + (size - 1) * step + (1 if step > 0 else -1)
            fixed.append((start, stop if stop >= 0 else -length - 1, step, axis))
        else:  # dyn.strided_slice would make every dim of the result open. The mode says that the positions exist.
            result = relay.take(result, _positions(site, start, step, size), axis=axis, mode="fast")
    if not fixed:
        return result
    begin, end, strides, axes = map(list, zip(*fixed, strict=True))
    return relay.strided_slice(result, begin, end, strides, axes)


def _positions(site: Site, start: Dim, step: int, size: Dim) -> Expr:
    if isinstance(size, int):
        offsets = constant(np.arange(size) * step + (start if isinstance(start, int) else 0), INT64)
        return offsets if isinstance(start, int) else offsets + site.sizes.scalar(start)
    offsets = site.sizes.iota(size) if step == 1 else site.sizes.iota(size) * constant(step, INT64)
    return offsets if start == 0 else offsets + site.sizes.scalar(start)


@emits("take")
def _take(site: Site, x: Value, indices: Value, *, axis: int) -> Expr:
    return relay.take(site.read(x), site.read(indices), axis=axis, mode="clip")


@emits("take_or_zeros")
def _take_or_zeros(site: Site, x: Value, indices: Value, *, axis: int) -> Expr:
    has_elements = constant(0, INT64) < site.sizes.scalar(x.shape[axis])
    parts = (has_elements, _take(site, x, indices, axis=axis), site.sizes.zeros(site.shape, site.dtype))
    return relay.If(*map(site.finish, parts))


@emits("scatter")
def _scatter(site: Site, x: Value, rows: Value, updates: Value, *, op: str) -> Expr:
    def scatter(data: Expr, values: Expr) -> Expr:
        mode = "update" if op == "set" else op
        width = x.shape[1]
        if not isinstance(width, int) or width > _NARROW_ROW:
            return relay.scatter_nd(data, _indices(site, rows, 0, 1), values, mode)
        return relay.scatter_elements(data, _indices(site, rows, 1, width), values, 0, mode)

    data = site.read(x)
    values = site.read(updates)
    if x.dtype == BOOL:
        return relay.cast(scatter(relay.cast(data, "int8"), relay.cast(values, "int8")), "bool")
    if x.dtype.kind == "f" and op in ("max", "min"):
        order = Order(x.dtype, nan_is_least=op == "min")
        return order.number(scatter(order.key(data), order.key(values)))
    return scatter(data, values)


def _indices(site: Site, rows: Value, new_axis: int, repeats: int) -> Expr:
    if rows.const is not None:
        return constant(np.expand_dims(rows.const, new_axis).repeat(repeats, new_axis), INT64)
    expanded = relay.expand_dims(site.read(rows), new_axis)
    return expanded if repeats == 1 else relay.repeat(expanded, repeats, new_axis)

"""The quantised composites, as QNN operators."""

from typing import Any

from tvm import relay

from relay_onnx.core import Value
from relay_onnx.core.dtypes import FLOAT32, INT32
from relay_onnx.dialects.relay.expressions import Expr, constant
from relay_onnx.dialects.relay.layers import conv_attributes, has_fixed_windows, transposed
from relay_onnx.dialects.relay.rules import Site, emits, is_static


def _are_constant(*parameters: Value) -> bool:
    """QNN's lowering, and every partitioner, reads the values of scales and zero points."""
    return all(parameter.const is not None for parameter in parameters)


def _zero_point(zero: Value) -> Expr:
    return constant(zero.const, INT32)


def _is_plain(x: Value, scale: Value, zero: Value, *, axis: int) -> bool:
    is_fixed = x.rank > 0 and (not scale.rank or isinstance(x.shape[axis], int))
    return is_fixed and _are_constant(scale, zero) and bool(scale.const is not None and scale.const.all())


@emits("quantize", when=_is_plain)
def _quantize(site: Site, x: Value, scale: Value, zero: Value, *, axis: int) -> Expr:
    return relay.qnn.op.quantize(site.read(x), site.read(scale), _zero_point(zero), axis, zero.dtype.name)


@emits("dequantize", when=_is_plain)
def _dequantize(site: Site, x: Value, scale: Value, zero: Value, *, axis: int) -> Expr:
    return relay.qnn.op.dequantize(site.read(x), site.read(scale), _zero_point(zero), axis)


def _parameters(*zeros: Value) -> list[Expr]:
    """The two zero points, and two scales that do not enter the result."""
    return [*map(_zero_point, zeros), constant(1, FLOAT32), constant(1, FLOAT32)]


def _is_plain_dense(a: Value, b: Value, a_zero: Value, b_zero: Value) -> bool:
    has_zeros_of_qnn = a_zero.rank == 0 and b_zero.shape in ((), b.shape[-1:])
    return b.rank == 2 and has_zeros_of_qnn and is_static(a, b) and _are_constant(a_zero, b_zero)


@emits("integer_matmul", when=_is_plain_dense)
def _integer_matmul(site: Site, a: Value, b: Value, *zeros: Value) -> Expr:
    depth, units = b.shape
    rows = site.sizes.reshape(site.read(a), a.shape, (a.size // depth, depth))
    product = relay.qnn.op.dense(rows, transposed(site, b), *_parameters(*zeros), units)
    return site.sizes.reshape(product, (a.size // depth, units), site.shape)


def _is_plain_conv(x: Value, w: Value, x_zero: Value, w_zero: Value, *, pads: Any, **_: Any) -> bool:
    return x.rank == 4 and is_static(x, w) and has_fixed_windows(x, pads) and _are_constant(x_zero, w_zero)


@emits("integer_conv", when=_is_plain_conv)
def _integer_conv(site: Site, x: Value, w: Value, *zeros: Value, **geometry: Any) -> Expr:
    return relay.qnn.op.conv2d(site.read(x), site.read(w), *_parameters(*zeros), **conv_attributes(w, **geometry))

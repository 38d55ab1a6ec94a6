"""What `build` does to the operators that stay standard for partitioners' sake, but that TVM gets slightly wrong.

The rules hang on an operator attribute of our own, so other builds in the process are not affected.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay

from relay_onnx.core import TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT16, DType
from relay_onnx.core.primitive import tracing
from relay_onnx.core.rewrite import decompose
from relay_onnx.dialects.relay.blocks import Block, ModuleWriter
from relay_onnx.dialects.relay.expressions import Expr, constant, unfused
from relay_onnx.dialects.relay.floats import Order
from relay_onnx.dialects.relay.rules import Config

_ATTRIBUTE = "relay_onnx.legalize"

Legalizer = Callable[[Any, Sequence[Expr], Sequence[Any]], Expr | None]

_LONGEST_FLOAT32_SUM = 1024
_LONGEST_FLOAT32_ROW = 8192


def legalize(module: Any) -> Any:
    """Call this within a target. Functions that were handed to another compiler are left alone."""
    return relay.transform.Legalize(_ATTRIBUTE)(module)


def _replaces(*operators: str) -> Callable[[Legalizer], Legalizer]:
    def register(legalizer: Legalizer) -> Legalizer:
        for operator in operators:
            tvm.ir.register_op_attr(operator, _ATTRIBUTE, legalizer)
        return legalizer

    return register


def _float_type(types: Sequence[Any]) -> DType | None:
    return {"float32": FLOAT32, "float64": FLOAT64}.get(types[0].dtype)


def _clamped(x: Expr, dtype: DType, low: float, high: float) -> Expr:
    """NaN stays NaN. On LLVM, max and min give their second operand for it; CUDA's give the number."""
    is_llvm = tvm.target.Target.current().kind.name == "llvm"
    if low > -np.inf:
        bound = constant(low, dtype)
        x = relay.maximum(bound, x) if is_llvm else relay.where(x < bound, bound, x)
    if high < np.inf:
        bound = constant(high, dtype)
        x = relay.minimum(bound, x) if is_llvm else relay.where(bound < x, bound, x)
    return x


@_replaces("nn.relu")
def _relu(_attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    dtype = _float_type(types)
    return None if dtype is None else _clamped(args[0], dtype, 0, np.inf)


@_replaces("clip")
def _clip(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    dtype = _float_type(types)
    if dtype is None:
        return None
    clamped = _clamped(args[0], dtype, attrs.a_min, attrs.a_max)
    return relay.copy(clamped) if clamped.same_as(args[0]) else clamped  # Legalize accepts only a call


def _long_sum(name: str) -> Legalizer:
    """TVM keeps one running total, which in float32 stops taking in small terms."""

    def in_float64(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
        source, result = types
        if source.dtype != "float32":
            return None
        sizes = [list(tensor.shape) for tensor in (source, result)]
        fixed = [math.prod(int(size) for size in shape if isinstance(size, tvm.tir.IntImm)) for shape in sizes]
        opened = [sum(isinstance(size, tvm.tir.Any) for size in shape) for shape in sizes]
        if opened[0] == opened[1] and fixed[0] <= _LONGEST_FLOAT32_SUM * fixed[1]:
            return None
        return _in_float64(name, attrs, args)

    return in_float64


def _in_float64(name: str, attrs: Any, args: Sequence[Expr]) -> Expr:
    return relay.cast(relay.Call(tvm.ir.Op.get(name), [relay.cast(x, "float64") for x in args], attrs), "float32")


def _long_row(name: str) -> Legalizer:
    """The same for an operator that sums along one axis."""

    def in_float64(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
        length = types[0].shape[int(getattr(attrs, "axis", -1) or 0)]
        if types[0].dtype != "float32" or (isinstance(length, tvm.tir.IntImm) and length <= _LONGEST_FLOAT32_ROW):
            return None
        if name == "cumsum":
            return relay.cast(relay.cumsum(args[0], attrs.axis, "float64", attrs.exclusive), "float32")
        return _in_float64(name, attrs, args)

    return in_float64


for _name in ("cumsum", "nn.dense", "nn.layer_norm", "nn.softmax"):
    _replaces(_name)(_long_row(_name))


for _name in ("sum", "mean", "nn.global_avg_pool2d"):
    _replaces(_name)(_long_sum(_name))


def _max_pool(name: str) -> Legalizer:
    def on_keys(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
        if (dtype := _float_type(types)) is None:
            return None
        order = Order(dtype)
        return order.number(relay.Call(tvm.ir.Op.get(name), [order.key(args[0])], attrs))

    return on_keys


for _name in ("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d"):
    _replaces(_name)(_max_pool(_name))


@_replaces("nn.conv1d")
def _conv1d(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    """Its x86 schedule makes one vector of the whole length, on which LLVM hangs or aborts."""
    if tvm.target.Target.current().kind.name != "llvm" or (attrs.data_layout, attrs.kernel_layout) != ("NCW", "OIW"):
        return None
    x, w = (relay.reshape(operand, (0, 0, 1, -1)) for operand in args)
    padding = (0, attrs.padding[0], 0, attrs.padding[-1])
    geometry = {"strides": (1, *attrs.strides), "padding": padding, "dilation": (1, *attrs.dilation)}
    channels, _, taps = types[1].shape
    y = relay.nn.conv2d(x, w, groups=attrs.groups, channels=channels, kernel_size=(1, taps), **geometry)
    return relay.reshape(y, (0, 0, -1))


@_replaces("nn.batch_matmul")
def _batch_matmul(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    """Its CUDA schedule needs fixed sizes. A sum fuses with the products, so these are never stored."""
    if tvm.target.Target.current().kind.name != "cuda" or not any(map(relay.ty.is_dynamic, types)):
        return None
    rows = relay.transpose(args[0], (0, 2, 1)) if attrs.transpose_a else args[0]
    columns = args[1] if attrs.transpose_b else relay.transpose(args[1], (0, 2, 1))
    rows, columns = (relay.cast(x, types[-1].dtype) for x in (rows, columns))
    return relay.sum(relay.expand_dims(rows, 2) * relay.expand_dims(columns, 1), axis=3)


def _fast(function: str, x: Expr) -> Expr:
    """TVM's vectorised float32 approximation, which loses NaN."""
    return relay.Call(tvm.ir.Op.get(f"fast_{function}"), [x])


@_replaces("erf")
def _erf(_attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    """erf calls the C library for each element, which takes half the time of a transformer."""
    (x,) = args
    if types[0].dtype != "float32":
        return None
    return relay.where(relay.abs(x) < constant(3.9, FLOAT32), _fast("erf", x), _clamped(x, FLOAT32, -1, 1))


@_replaces("tanh")
def _tanh(_attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    """tanh is built from exp, which loses small inputs. fast_tanh loses the last bits near 1, which GELU needs."""
    (x,) = args
    if types[0].dtype == "float32":
        one = constant(1, FLOAT32)
        two = constant(2, FLOAT32)
        size = relay.abs(x)
        tail = _clamped(x, FLOAT32, -1, 1) * (one - two / (_fast("exp", size * two) + one))
        return relay.where(size < one, _fast("tanh", x), tail)
    if types[0].dtype != "float64":
        return None
    one, third, fifth = (constant(number, FLOAT64) for number in (1, -1 / 3, 2 / 15))
    series = x * (one + x * x * (third + x * x * fifth))
    return relay.where(relay.abs(x) < constant(4e-3, FLOAT64), series, relay.tanh(x))


def _are_constant(exprs: Sequence[Expr]) -> bool:
    return all(isinstance(expr, relay.Constant) for expr in exprs)


@_replaces("nn.bias_add")
def _bias_add(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    """Only saves time: Relay would compile a kernel to reshape each bias."""
    x, bias = args
    if not _are_constant([bias]):
        return None
    trailing = ~attrs.axis % len(types[0].shape)
    return x + constant(bias.data.numpy().reshape(-1, *[1] * trailing), types[1].dtype)


def _as_in_core(function: Callable[[Value], Value], x: Expr, tensor: Any) -> Expr:
    """Emit a composite's own decomposition."""
    shape = tuple(int(size) if isinstance(size, tvm.tir.IntImm) else dims.Symbol("size").dim for size in tensor.shape)
    with tracing([Value(TensorType(shape, np.dtype(tensor.dtype)))]) as graph:
        graph.outputs = [function(*graph.inputs)]
    graph = decompose(graph, keeps=lambda _: False)
    writer = ModuleWriter(graph, Config())
    block = Block(writer)
    block.define(graph.inputs, [writer.finish.keep(x)])
    return block.emit(graph, lambda outputs, _: outputs[0])


@_replaces("nn.log_softmax")
def _log_softmax(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    """TVM rounds the logarithm of a probability near 1 to zero."""
    if _float_type(types) is None:
        return None
    axis = attrs.axis % len(types[0].shape)
    return _as_in_core(lambda x: ops.log_softmax(x, axis=axis), args[0], types[0])


@_replaces("qnn.quantize")
def _quantize(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
    """QNN takes halves away from zero, and multiplies by the reciprocal of the scale."""
    if not _are_constant(args[1:]) or not types[0].shape or attrs.out_dtype not in ("int8", "uint8"):
        return None
    scale = ops.constant(args[1].data.numpy())
    zero = ops.constant(args[2].data.numpy(), np.dtype(attrs.out_dtype))
    axis = attrs.axis % len(types[0].shape)
    return _as_in_core(lambda x: ops.quantize(x, scale, zero, axis=axis), args[0], types[0])


def _centred(x: Expr, zero: Expr, rank: int) -> Expr:
    """8-bit integers less their zero point, which is a scalar or runs along axis 0."""
    shift = zero.data.numpy().reshape(-1, *[1] * (rank - 1))
    if isinstance(x, relay.Constant):
        return constant(x.data.numpy() - shift, INT16)
    return unfused(relay.cast(x, "int16") - constant(shift, INT16))


def _widened(name: str) -> Legalizer:
    """On x86 QNN multiplies bytes with an instruction that saturates, so products are taken in 16 bits instead."""

    def in_int16(attrs: Any, args: Sequence[Expr], types: Sequence[Any]) -> Expr | None:
        if not _are_constant(args[2:4]) or getattr(attrs, "kernel_layout", "OIHW") != "OIHW":
            return None
        operands = [_centred(args[side], args[side + 2], len(types[side].shape)) for side in (0, 1)]
        return relay.Call(tvm.ir.Op.get(name), operands, attrs)

    return in_int16


_replaces("qnn.dense")(_widened("nn.dense"))
_replaces("qnn.conv2d")(_widened("nn.conv2d"))

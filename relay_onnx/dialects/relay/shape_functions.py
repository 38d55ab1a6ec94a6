"""Shape functions for operators on open dims, where TVM's are missing, wrong or slow to compile."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import te, tir, topi
from tvm.relay.op.op import register_shape_func

from relay_onnx.runtime.format1.relay import NO_BROADCAST

_SHAPE_PRESERVING = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "isnan", "sin", "sinh"),
    *("nn.log_softmax", "reinterpret"),
)
_BLOCKED_DEPTHWISE = "nn.contrib_depthwise_conv2d_NCHWc"
_BROADCASTING = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "mod", "power", "maximum", "minimum"),
    *("equal", "less", "less_equal", "logical_and", "logical_xor"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
)


def _same_shape(_attrs: Any, shapes: Sequence[Any], _ranks: Any) -> list[Any]:
    return [topi.identity(shapes[0])]


def _broadcast_shape(_attrs: Any, shapes: Sequence[Any], _ranks: Any) -> list[Any]:
    """An extern, because TVM would inline a chain of computes into an expression of exponential size."""
    shapes = list(dict.fromkeys(shape for shape in shapes if shape.ndim))
    rank = max((int(shape.shape[0]) for shape in shapes), default=1)

    def body(operands: Sequence[Any], results: Sequence[Any]) -> Any:
        one = tir.const(1, "int64")
        message = tir.StringImm(NO_BROADCAST)
        steps = []
        for axis in range(rank):
            own_axes = [(operand, axis - rank + int(operand.shape[0])) for operand in operands]
            size, *others = [tir.BufferLoad(operand, [own]) for operand, own in own_axes if own >= 0] or [one]
            for other in others:
                fits = tir.Or(tir.EQ(size, other), tir.Or(tir.EQ(size, one), tir.EQ(other, one)))
                steps.append(tir.AssertStmt(fits, message, tir.Evaluate(0)))
                size = tir.Select(tir.EQ(size, one), other, size)
            steps.append(tir.BufferStore(results[0], size, [axis]))
        return tir.stmt_seq(*steps)

    return [te.extern((rank,), shapes, body, dtype="int64", name="broadcast_shape")]


def _product_shape(attrs: Any, shapes: Sequence[Any], _ranks: Any) -> list[Any]:
    a, b = shapes
    batch = tir.Select(a[0] == 1, b[0], a[0])
    rows = a[2 if attrs.transpose_a else 1]
    columns = b[1 if attrs.transpose_b else 2]
    return [te.compute((3,), lambda axis: tir.Select(axis == 0, batch, tir.Select(axis == 1, rows, columns)))]


def _convolution_shape(attrs: Any, shapes: Sequence[Any], _ranks: Any) -> list[Any]:
    """In any layout, also one whose channels are in blocks."""
    x, w = shapes
    image = tir.layout(attrs.data_layout)
    kernel = tir.layout(attrs.kernel_layout)
    result = tir.layout(attrs.out_layout or attrs.data_layout)
    block = max(result.factor_of("C"), 1)
    sizes = {"N": x[image.index_of("N")], "C": (attrs.channels or w[kernel.index_of("O")]) // block, "c": block}
    for position, axis in enumerate("HW"):
        padded = x[image.index_of(axis)] + attrs.padding[position] + attrs.padding[position + 2]
        reach = (w[kernel.index_of(axis)] - 1) * attrs.dilation[position] + 1
        sizes[axis] = (padded - reach) // attrs.strides[position] + 1

    def size_at(index: Any) -> Any:
        return sum(tir.Cast("int64", index == result.index_of(axis)) * size for axis, size in sizes.items())

    return [te.compute((len(result),), size_at)]


def _replace(name: str, shape_function: Any) -> None:
    tvm.ir.Op.get(name).reset_attr("FShapeFunc")
    tvm.ir.register_op_attr(name, "FShapeFunc", shape_function)


def register_shape_functions() -> None:
    # For these two, TVM's own take the largest size, and so broadcast 0 and 1 to 1.
    _replace("where", _broadcast_shape)
    _replace("nn.batch_matmul", _product_shape)
    # TVM's own take the padding for even.
    _replace("nn.conv2d", _convolution_shape)
    _replace("nn.contrib_conv2d_NCHWc", _convolution_shape)
    if tvm.ir.Op.get(_BLOCKED_DEPTHWISE).get_attr("FShapeFunc") is None:
        register_shape_func(_BLOCKED_DEPTHWISE, False, _convolution_shape)
    for name in _SHAPE_PRESERVING:
        if tvm.ir.Op.get(name).get_attr("FShapeFunc") is None:
            register_shape_func(name, False, _same_shape)


@contextlib.contextmanager
def quick_broadcasting() -> Iterator[None]:
    """TVM's own shape function is right for these, but is a script that it parses anew for each call."""
    usual = {name: tvm.ir.Op.get(name).get_attr("FShapeFunc") for name in _BROADCASTING}
    try:
        for name in usual:
            _replace(name, _broadcast_shape)
        yield
    finally:
        for name, shape_function in usual.items():
            _replace(name, shape_function)

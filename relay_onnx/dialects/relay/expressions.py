"""Small pieces of Relay: constants, types, and the bookkeeping that every new call goes through."""

import functools
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import relay

from relay_onnx.core import TensorType, dtypes
from relay_onnx.core.dtypes import DType

Expr: TypeAlias = Any

_INLINE_LIMIT = 300
"""TVM fuses by substituting expressions, so a value that is used twice doubles in size. This bounds a kernel's."""

_COPIES = {"erf": 24, "tanh": 48, "qnn.quantize": 12, "nn.max_pool2d": 4, "reshape": 2, "where": 6}
"""About how often an operator mentions its first operand once it is lowered, or TVM's simplifier visits it."""


def name_of(dtype: DType) -> str:
    return dtypes.storage(dtype).name


def constant(elements: Any, dtype: DType | str) -> Expr:
    """Unlike relay.const, this never narrows 64-bit types."""
    array = np.asarray(elements, dtype)
    if array.size == 0 and array.shape[0] != 0:  # TVM 0.19 saves such a constant, but cannot load it
        return relay.zeros(array.shape, dtypes.storage(array.dtype).name)
    return relay.Constant(tvm.nd.array(array.view(dtypes.storage(array.dtype))))


def type_of(tensor: TensorType) -> Any:
    shape = [size if isinstance(size, int) else relay.Any() for size in tensor.shape]
    return relay.TensorType(shape, name_of(tensor.dtype))


def operator_name(expr: Expr) -> str:
    """Empty unless it is a call of an operator."""
    return str(expr.op.name) if isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op) else ""


def unfused(expr: Expr) -> Expr:
    """Make the value end a kernel. The annotation costs no copy."""
    can_fuse = isinstance(expr, relay.Call) and getattr(expr.op, "name", "") != "annotation.stop_fusion"
    return relay.annotation.stop_fusion(expr) if can_fuse else expr


def negation(truth: Expr) -> Expr:
    """TVM turns `not (a < b)` into `b <= a`, which is wrong for NaN. It leaves xor alone."""
    return relay.logical_xor(truth, constant(True, dtypes.BOOL))


@functools.cache
def _is_inlined(operator: str) -> bool:
    pattern = tvm.ir.Op.get(operator).get_attr("TOpPattern")
    is_lowered_to_arithmetic = operator in ("qnn.quantize", "qnn.dequantize")
    return is_lowered_to_arithmetic or (pattern is not None and int(pattern) <= relay.op.OpPattern.INJECTIVE)


class Finisher:
    """Gives new calls the span of their ONNX node, and ends a kernel where its expression would grow too large."""

    def __init__(self) -> None:
        self.span: Any = None
        self._finished: dict[Expr, tuple[Expr, int]] = {}

    def attribute_to(self, origin: str) -> None:
        self.span = tvm.ir.Span(tvm.ir.SourceName(origin), 0, 0, 0, 0) if origin else None

    def __call__(self, expr: Expr) -> Expr:
        return self._finish(expr)[0]

    def keep(self, expr: Expr) -> Expr:
        """Take an expression as it is: control flow, all within which is finished, or a part of another module."""
        self._finished[expr] = (expr, 1)
        return expr

    def _finish(self, expr: Expr) -> tuple[Expr, int]:
        """The finished expression, and its size when inlined."""
        if not isinstance(expr, relay.Call | relay.Tuple | relay.TupleGetItem):
            return expr, 1
        if (result := self._finished.get(expr)) is None:
            result = self._finished[expr] = self._rebuild(expr)
            self._finished[result[0]] = result
        return result

    def _rebuild(self, expr: Expr) -> tuple[Expr, int]:
        if isinstance(expr, relay.TupleGetItem):
            return relay.TupleGetItem(self(expr.tuple_value), expr.index, self.span), 1
        if isinstance(expr, relay.Tuple):
            fields = [self._finish(field) for field in expr.fields]
            return relay.Tuple([field for field, _ in fields], self.span), sum(size for _, size in fields)
        operator = expr.op
        name = operator.name
        operands = [self._finish(argument) for argument in expr.args]
        # Each place at which `take` reads its data repeats the expression of the indices.
        copies = operands[1][1] if name == "take" else _COPIES.get(name, 1)
        if name == "take" and copies > _INLINE_LIMIT // 10:
            operands[1] = (unfused(operands[1][0]), 1)
            copies = 1
        for position, (operand, size) in enumerate(operands):
            inlined = size * copies if position == 0 or name == "take" else size
            if size > 1 and inlined > _INLINE_LIMIT and not isinstance(operand, relay.Tuple):
                operands[position] = (unfused(operand), 1)
        call = relay.Call(operator, [operand for operand, _ in operands], expr.attrs, None, self.span)
        total = copies * operands[0][1] + sum(size for _, size in operands[1:]) if operands else 0
        return call, 1 + total if _is_inlined(name) else 1

"""Shape functions for the elementwise operators that TVM leaves without one, and so cannot run on open dims."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te, topi
from tvm.relay.op.op import register_shape_func

_SHAPE_PRESERVING = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "isnan", "sin", "sinh"),
    *("nn.log_softmax", "reinterpret"),
)


def _same_shape(_attrs: Any, shapes: Sequence[Any], _ranks: Any) -> list[Any]:
    return [topi.identity(shapes[0])]


def _where_shape(_attrs: Any, shapes: Sequence[Any], _ranks: Any) -> list[Any]:
    """TVM's own takes the largest size, so it broadcasts 0 and 1 to 1."""
    shapes = [shape for shape in shapes if shape.ndim]
    rank = max((int(shape.shape[0]) for shape in shapes), default=1)

    def size(axis: Any) -> Any:
        result = tvm.tir.const(1, "int64")
        for shape in shapes:
            own = axis - (rank - int(shape.shape[0]))
            found = shape[te.max(own, 0)]
            result = tvm.tir.Select(tvm.tir.all(own >= 0, found != 1), found, result)
        return result

    return [te.compute((rank,), size)]


def register_shape_functions() -> None:
    tvm.ir.Op.get("where").reset_attr("FShapeFunc")
    tvm.ir.register_op_attr("where", "FShapeFunc", _where_shape)
    for name in _SHAPE_PRESERVING:
        if tvm.ir.Op.get(name).get_attr("FShapeFunc") is None:
            register_shape_func(name, False, _same_shape)

"""Shape functions for the elementwise operators that TVM leaves without one, and so cannot run on open dims."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import topi
from tvm.relay.op.op import register_shape_func

_SHAPE_PRESERVING = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "isnan", "sin", "sinh"),
    *("nn.log_softmax", "reinterpret"),
)


def _same_shape(_attrs: Any, shapes: Sequence[Any], _ranks: Any) -> list[Any]:
    return [topi.identity(shapes[0])]


def register_shape_functions() -> None:
    for name in _SHAPE_PRESERVING:
        if tvm.ir.Op.get(name).get_attr("FShapeFunc") is None:
            register_shape_func(name, False, _same_shape)

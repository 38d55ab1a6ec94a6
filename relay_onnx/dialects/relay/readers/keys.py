"""Recognising a maximum or a minimum of floats, which `floats.Order` has written as one of integer keys."""

import numpy as np

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import DType


def extreme_with(bits: Value, dtype: DType) -> Value | None:
    """The reduction whose result has these bits. Building a value again gives the very same one."""
    reduced = _first_operand(bits, ("xor",), ("max", "min"))
    reduction = None if reduced is None else reduced.made_by("reduce")
    if not reduction or reduction.params["op"] not in ("max", "min"):
        return None
    x = _first_operand(reduction.inputs[0], ("xor",), ("and",), ("bitcast",))
    if x is None or x.dtype != dtype:
        return None
    is_least = reduction.params["op"] == "min"
    infinity = int(np.array(np.inf, dtype).view(bits.dtype))
    mask = int(np.iinfo(bits.dtype).max)
    own_bits = ops.bitcast(x, bits.dtype)
    magnitude = own_bits & mask
    is_nan = _sign(infinity - magnitude)
    is_negative = _sign(own_bits | is_nan if is_least else own_bits & (is_nan ^ -1))
    key = reduction.op(magnitude ^ is_negative, **reduction.params)
    key = ops.minimum(key, infinity) if is_least else ops.maximum(key, ~infinity)
    return reduction.op(x, **reduction.params) if bits is key ^ (_sign(key) & mask) else None


def _first_operand(value: Value, *makers: tuple[str, ...]) -> Value | None:
    for names in makers:
        if not (node := value.made_by(*names)):
            return None
        value = node.inputs[0]
    return value


def _sign(bits: Value) -> Value:
    return ops.shift_right(bits, 8 * bits.dtype.itemsize - 1)

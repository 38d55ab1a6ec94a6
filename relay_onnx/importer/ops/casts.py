"""Changing the element type."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.core.dtypes import DType
from relay_onnx.core.ops import emulated
from relay_onnx.core.rewrite import force
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of


@converter("Cast", widen=False)
def cast(x: Value, *, to: int | str, node: NodeInfo, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(x, dtype_of(to), saturate, round_mode, node.opset)


@converter("CastLike", widen=False)
def cast_like(x: Value, like: Value, *, node: NodeInfo, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(x, like.dtype, saturate, round_mode, node.opset)


def _convert(x: Value, dtype: DType, saturate: int, round_mode: str, opset: int) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == dtypes.STRING:
        return _printed(x)
    if x.dtype == dtypes.STRING:
        x = _parsed(x, dtype)
    if opset < 24 and dtype.name.endswith("fnuz") and dtypes.is_float(x.dtype):
        wide = x if x.dtype == dtypes.FLOAT64 else x.astype(dtypes.FLOAT32)
        x = ops.where(abs(wide) < math.inf, wide, math.nan)  # infinity saturates in these types only from opset 24
    return emulated.convert(x, dtype, saturate=bool(saturate), round_mode=round_mode)


def _parsed(strings: Value, dtype: DType) -> Value:
    """The numbers that constant strings spell, in a type that holds whatever `dtype` can."""
    assert strings.const is not None
    is_integer = dtypes.is_integer(dtype)

    def parse(text: str) -> int | float:
        try:
            if not is_integer:
                return float(text)
            return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
        except (OverflowError, ValueError):
            raise ModelError(f"cannot convert the string {text!r} to {dtype.name}") from None

    numbers = np.array([parse(text) for text in strings.const.flat], dtypes.UINT64 if is_integer else dtypes.FLOAT64)
    return ops.constant(numbers.reshape(strings.const.shape))


def _printed(x: Value) -> Value:
    numbers = force(x)
    if numbers is None:
        raise UnsupportedError("strings are supported only as constants, not at run time")

    def spell(number: np.floating[Any] | np.integer[Any]) -> str:
        if not dtypes.is_float(x.dtype):
            return str(int(number.item()))
        if math.isfinite(number.item()):
            return np.format_float_positional(number, trim="-")
        return "NaN" if math.isnan(number.item()) else "INF" if number.item() > 0 else "-INF"

    return ops.constant(np.array([spell(number) for number in numbers.flat], object).reshape(numbers.shape))


@converter("BitCast", widen=False)
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if dtypes.STRING in (x.dtype, dtype) or _width(x.dtype) != _width(dtype):
        raise ModelError(f"cannot reinterpret {x.dtype.name} as {dtype.name}: they must be numbers of one width")
    return ops.bitcast(x, dtype)


def _width(dtype: DType) -> int:
    if dtype == dtypes.BOOL:
        return 8
    return int((ml_dtypes.finfo(dtype) if dtypes.is_float(dtype) else ml_dtypes.iinfo(dtype)).bits)

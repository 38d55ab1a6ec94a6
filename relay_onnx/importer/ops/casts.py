"""Changing the element type."""

import math

import ml_dtypes

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.core.dtypes import DType
from relay_onnx.core.ops import emulated
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of
from relay_onnx.importer.text import numerals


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
        return numerals.printed(x)
    if x.dtype == dtypes.STRING:
        x = numerals.parsed(x, dtype)
    if opset < 24 and dtype.name.endswith("fnuz") and dtypes.is_float(x.dtype):
        wide = x if x.dtype == dtypes.FLOAT64 else x.astype(dtypes.FLOAT32)
        x = ops.where(abs(wide) < math.inf, wide, math.nan)  # infinity saturates in these types only from opset 24
    return emulated.convert(x, dtype, saturate=bool(saturate), round_mode=round_mode)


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

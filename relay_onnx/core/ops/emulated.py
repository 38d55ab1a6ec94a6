"""Conversions to and from the types that compiled code holds as bits."""

from relay_onnx.core.dtypes import DType
from relay_onnx.core.graph import Value
from relay_onnx.errors import UnsupportedError


def convert(x: Value, dtype: DType) -> Value:
    raise UnsupportedError(f"cannot convert {x.dtype.name} to {dtype.name}")

"""Element types by ONNX's numbers and names, for a process that has not imported onnx."""

import numbers
from typing import Any

import numpy as np

from relay_onnx.elements import DType, dtype_named, name_of
from relay_onnx.ort import errors

_NUMBERS = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "string": 8,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
}
"""Of the types that have the same bytes in NumPy and in onnxruntime."""

_RESPELLED = {"float32": "float", "float64": "double"}


def tensor_type(dtype_name: str) -> str:
    """Such as `tensor(float)`."""
    return f"tensor({_RESPELLED.get(dtype_name, dtype_name.replace('_', ''))})"


def number_of(dtype: DType) -> int:
    if name_of(dtype) not in _NUMBERS:
        raise errors.lacking(f"an OrtValue of {dtype.name}")
    return _NUMBERS[name_of(dtype)]


def as_dtype(element_type: Any) -> DType:
    """From ONNX's number, or from whatever NumPy takes."""
    if not isinstance(element_type, numbers.Integral):
        dtype: DType = np.dtype(element_type)
        return dtype
    for name, number in _NUMBERS.items():
        if number == element_type:
            return dtype_named(name)
    raise errors.lacking(f"an OrtValue of the element type {element_type}")

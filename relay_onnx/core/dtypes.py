"""Element types. They are NumPy's, with ml_dtypes for the narrow ones."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL = np.dtype("bool")
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
STRING = np.dtype(object)
"""Strings exist only as constants."""


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_half(dtype: DType) -> bool:
    """Half types are stored as they are, and computed on as float32."""
    return dtype in (FLOAT16, BFLOAT16)


def is_emulated(dtype: DType) -> bool:
    """Whether the type is one of ml_dtypes'. TVM's own versions of these are missing or wrong."""
    return bool(dtype.type.__module__ == "ml_dtypes")


def storage(dtype: DType) -> DType:
    """The type that compiled code holds: an emulated type is its bits, one element to an unsigned integer."""
    return np.dtype(f"uint{8 * dtype.itemsize}") if is_emulated(dtype) else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value, which for floats are the infinities."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)

"""Element types, as far as running a model needs them. They are NumPy's, with ml_dtypes for the narrow ones."""

import importlib
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

STRING: DType = np.dtype(object)
STRING_KINDS = "OSTU"
"""Of the arrays that a caller may give strings in."""


def name_of(dtype: DType) -> str:
    return "string" if dtype.kind in STRING_KINDS else str(dtype.name)


def dtype_named(name: str) -> DType:
    """Only a narrow type needs ml_dtypes to be installed."""
    if name == "string":
        return STRING
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # which adds its names to NumPy's
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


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
    if dtype.kind == "b":
        return False, True
    info = (importlib.import_module("ml_dtypes") if is_emulated(dtype) else np).iinfo(dtype)
    return int(info.min), int(info.max)

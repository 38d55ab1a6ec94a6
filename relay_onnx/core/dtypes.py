"""Element types, as the compiler needs them."""

import ml_dtypes
import numpy as np

from relay_onnx.elements import STRING as STRING
from relay_onnx.elements import Array as Array
from relay_onnx.elements import DType as DType
from relay_onnx.elements import extremes as extremes
from relay_onnx.elements import is_emulated as is_emulated
from relay_onnx.elements import is_float as is_float
from relay_onnx.elements import name_of as name_of
from relay_onnx.elements import storage as storage

BOOL = np.dtype("bool")
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_half(dtype: DType) -> bool:
    """Half types are stored as they are, and computed on as float32."""
    return dtype in (FLOAT16, BFLOAT16)

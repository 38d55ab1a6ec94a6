"""Products of half-precision numbers with float32 sums, which tensor cores compute.

Both operands are float16, or both are the uint16 bits of bfloat16.
"""

from typing import Any

from relay_onnx.core.dtypes import FLOAT16, FLOAT32, UINT32
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import bitcast
from relay_onnx.core.ops.linalg import MATMUL
from relay_onnx.core.ops.windows import CONV
from relay_onnx.core.primitive import composite


def from_half(x: Value) -> Value:
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else bitcast(x.astype(UINT32) << 16, FLOAT32)


@composite(lambda a, b: TensorType(MATMUL.result_type(a, b).shape, FLOAT32))
def half_matmul(a: Value, b: Value) -> Value:
    return MATMUL(from_half(a), from_half(b))


@composite(lambda x, w, **geometry: TensorType(CONV.result_type(x, w, **geometry).shape, FLOAT32))
def half_conv(x: Value, w: Value, **geometry: Any) -> Value:
    return CONV(from_half(x), from_half(w), **geometry)

"""Products of half-precision numbers with float32 sums, which tensor cores and some CPUs compute.

All factors are float16, or all are the uint16 bits of bfloat16.
"""

from typing import Any

from relay_onnx.core.dtypes import FLOAT16, FLOAT32, UINT16, UINT32
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.attention import attention
from relay_onnx.core.ops.elementwise import bitcast, isnan, where
from relay_onnx.core.ops.linalg import MATMUL
from relay_onnx.core.ops.nn import gelu
from relay_onnx.core.ops.windows import CONV
from relay_onnx.core.primitive import composite, same_type


@composite(lambda x: TensorType(x.shape, UINT16), is_elementwise=True)
def to_bfloat16(x: Value) -> Value:
    """The bits of the bfloat16 nearest to a float32. A device may flush subnormals to zero."""
    bits = bitcast(x, UINT32)
    return where(isnan(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(UINT16)


@composite(same_type, is_elementwise=True)
def coarse_gelu(x: Value) -> Value:
    """Of float32s, for `to_bfloat16` alone. It may be off by an eighth of that rounding, or by 2e-6."""
    return gelu(x)


def from_half(x: Value) -> Value:
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else bitcast(x.astype(UINT32) << 16, FLOAT32)


@composite(lambda a, b: TensorType(MATMUL.result_type(a, b).shape, FLOAT32))
def half_matmul(a: Value, b: Value) -> Value:
    return MATMUL(from_half(a), from_half(b))


@composite(lambda x, w, **geometry: TensorType(CONV.result_type(x, w, **geometry).shape, FLOAT32))
def half_conv(x: Value, w: Value, **geometry: Any) -> Value:
    return CONV(from_half(x), from_half(w), **geometry)


@composite(lambda *operands, **params: TensorType(attention.result_type(*operands, **params).shape, FLOAT32))
def half_attention(q: Value, k: Value, v: Value, *others: Value, **params: Any) -> Value:
    """A device may also round the weights that the softmax gives."""
    return attention(from_half(q), from_half(k), from_half(v), *others, **params)

"""Weights that are quantised in blocks, each with a scale and a zero point of its own.

A matrix of them is three operands. `codes` is uint8[rows, bytes]: whole blocks of unsigned codes, with a byte's lowest
bits first. `scales` is float32[rows, blocks]. `zeros` is uint8 or float32, and is a scalar or shaped as the scales are.
"""

from typing import Any

from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import FLOAT32, INT32, UINT8
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.linalg import MATMUL
from relay_onnx.core.ops.shape import iota, window
from relay_onnx.core.primitive import composite
from relay_onnx.errors import ModelError


def require_codes(packed: Value, bits: int) -> None:
    if bits not in (2, 4, 8) or packed.dtype != UINT8:
        raise ModelError(f"codes of 2, 4 or 8 bits are packed in uint8, not of {bits} bits in {packed.dtype.name}")


def unpacked(packed: Value, bits: int) -> Value:
    """The codes in the bytes of the last axis, as int32."""
    require_codes(packed, bits)
    per_byte = 8 // bits
    codes: Value = (packed.astype(INT32)[..., None] >> iota(per_byte).astype(INT32) * bits) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * per_byte)


def real_blocks(codes: Value, scales: Value, zeros: Value, *, bits: int, block: int, depth: Dim) -> Value:
    """The first `depth` weights of each row. Any axes may take the place of the rows."""
    *rows, blocks = scales.shape
    centred = unpacked(codes, bits).reshape(*rows, blocks, block).astype(FLOAT32) - zeros.astype(FLOAT32)[..., None]
    return window((centred * scales[..., None]).reshape(*rows, blocks * block), -1, 0, depth)


@composite(lambda codes, *_, depth, **_params: TensorType((codes.shape[0], depth), FLOAT32), folds=False)
def dequantize_blocks(codes: Value, scales: Value, zeros: Value, **layout: Any) -> Value:
    """`real_blocks`, until `passes/blockwise.py` has seen what uses them."""
    return real_blocks(codes, scales, zeros, **layout)


@composite(lambda a, codes, *_, **_params: TensorType((*a.shape[:-1], codes.shape[0]), FLOAT32))
def block_matmul(a: Value, codes: Value, scales: Value, zeros: Value, *, bits: int, block: int, in_int8: bool) -> Value:
    """`a`, of rank 2 or more, times the transposed weights. With `in_int8`, a device may quantise `a` in blocks too."""
    return MATMUL(a, real_blocks(codes, scales, zeros, bits=bits, block=block, depth=a.shape[-1]).T)

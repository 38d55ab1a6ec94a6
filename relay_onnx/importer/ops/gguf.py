"""DequantizePacked: the block formats of GGUF files.

A decoder takes bytes as int32 [blocks, bytes] and gives float32 [blocks, ...] with each block's elements in order.
"""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from relay_onnx.core import Value, dims, ops
from relay_onnx.core.dtypes import FLOAT16, FLOAT32, INT32, UINT8, Array, DType
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32)
_BYTES = np.arange(256, dtype=UINT8)

# The float4 formats multiply doubled elements by halved scales, so that even the largest scale is finite.
_DOUBLED_FLOAT4 = 2 * _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(FLOAT32) + 0
_HALVED_E8M0 = (2.0 ** np.arange(-128, 128)).astype(FLOAT32)
_HALVED_E4M3 = np.nan_to_num((_BYTES & 127).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32) / 2)
_HALVED_E4M3[255] = 240  # only the byte 127 is set aside, and the sign bit is ignored


def _float(block: Value, offset: int, dtype: DType = FLOAT16) -> Value:
    """A little-endian field of each block, as [blocks, 1]."""
    bits = block[:, offset : offset + 1]
    for byte in range(1, dtype.itemsize):
        bits |= block[:, offset + byte : offset + byte + 1] << 8 * byte
    return ops.bitcast(bits.astype(np.dtype(f"uint{8 * dtype.itemsize}")), dtype).astype(FLOAT32)


def _signed(data: Value) -> Value:
    return (data ^ 128) - 128


def _fields(data: Value, bits: int, run: int) -> Value:
    """Split bytes into fields. Each run of bytes gives its lowest fields first, then the next higher ones."""
    blocks, length = data.shape
    shifts = np.arange(0, 8, bits)[:, None]
    fields = (data.reshape(blocks, length // run, 1, run) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(blocks, length * 8 // bits)


def _look_up(table: Array, codes: Value) -> Value:
    return ops.take(ops.constant(table), codes)


def _scaled(codes: Value, scales: Value, offsets: Value | None = None) -> Value:
    """Cut each block into as many groups as it has scales, and give each group its own scale and offset."""
    blocks, groups = scales.shape
    values = codes.astype(FLOAT32).reshape(blocks, groups, codes.shape[1] // groups) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _group_scales(block: Value, offset: int, multiples: Value) -> Value:
    return _float(block, offset) * multiples.astype(FLOAT32)


def _five_bits(data: Value) -> Value:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q2_k(block: Value) -> Value:
    scales = _group_scales(block, 80, block[:, :16] & 15)
    minima = _group_scales(block, 82, block[:, :16] >> 4)
    return _scaled(_fields(block[:, 16:80], 2, 32), scales, -minima)


def _q3_k(block: Value) -> Value:
    codes = _fields(block[:, 32:96], 2, 32) | _fields(block[:, :32], 1, 32) << 2
    multiples = _fields(block[:, 96:104], 4, 8) | _fields(block[:, 104:108], 2, 4) << 4
    return _scaled(codes - 4, _group_scales(block, 108, multiples - 32))


def _with_six_bit_scales(block: Value, codes: Value) -> Value:
    """Four scales and four minima have a byte each. The other eight are nibbles, topped up by the spare bits."""
    own = block[:, 4:12]
    shared = _fields(block[:, 12:16], 4, 4)
    first = own & 63
    last = shared | (own >> 6) << 4
    scales, minima = (ops.concat([first[:, at : at + 4], last[:, at : at + 4]], 1) for at in (0, 4))
    return _scaled(codes, _group_scales(block, 0, scales), -_group_scales(block, 2, minima))


def _q5_k(block: Value) -> Value:
    return _with_six_bit_scales(block, _fields(block[:, 48:], 4, 32) | _fields(block[:, 16:48], 1, 32) << 4)


def _q6_k(block: Value) -> Value:
    codes = _fields(block[:, :128], 4, 64) | _fields(block[:, 128:192], 2, 32) << 4
    return _scaled(codes - 32, _group_scales(block, 208, _signed(block[:, 192:208])))


def _iq4_xs(block: Value) -> Value:
    multiples = _fields(block[:, 4:8], 4, 1) | _fields(block[:, 2:4], 2, 1) << 4
    return _scaled(_look_up(_NONLINEAR, _fields(block[:, 8:], 4, 16)), _group_scales(block, 0, multiples - 32))


def _tq1_0(block: Value) -> Value:
    """Each byte is a fraction of 256, whose leading base-3 digits are the codes."""

    def digits(data: Value, count: int) -> Value:
        fractions = (data[:, None] * 3 ** np.arange(count)[:, None]) & 255
        return ((fractions * 3) >> 8).reshape(data.shape[0], count * data.shape[1])

    codes = ops.concat([digits(block[:, :32], 5), digits(block[:, 32:48], 5), digits(block[:, 48:52], 4)], 1)
    return _scaled(codes - 1, _float(block, 52))


def _float4(block: Value, groups: int, run: int, scales: Array) -> Value:
    codes = _fields(block[:, groups:], 4, run)
    return _scaled(_look_up(_DOUBLED_FLOAT4, codes), _look_up(scales, block[:, :groups]))


class _Format(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Value], Value]


_FORMATS = {
    "gguf:q1_0": _Format(128, 18, lambda b: _scaled(2 * _fields(b[:, 2:], 1, 1) - 1, _float(b, 0))),
    "gguf:q2_0": _Format(64, 18, lambda b: _scaled(_fields(b[:, 2:], 2, 1) - 1, _float(b, 0))),
    "gguf:q4_0": _Format(32, 18, lambda b: _scaled(_fields(b[:, 2:], 4, 16) - 8, _float(b, 0))),
    "gguf:q4_1": _Format(32, 20, lambda b: _scaled(_fields(b[:, 4:], 4, 16), _float(b, 0), _float(b, 2))),
    "gguf:q5_0": _Format(32, 22, lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _float(b, 0))),
    "gguf:q5_1": _Format(32, 24, lambda b: _scaled(_five_bits(b[:, 4:]), _float(b, 0), _float(b, 2))),
    "gguf:q8_0": _Format(32, 34, lambda b: _scaled(_signed(b[:, 2:]), _float(b, 0))),
    "gguf:q8_1": _Format(32, 36, lambda b: _scaled(_signed(b[:, 4:]), _float(b, 0))),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": _Format(256, 176, _q5_k),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda b: _scaled(_signed(b[:, 4:260]), _float(b, 0, FLOAT32))),
    "gguf:iq4_nl": _Format(32, 18, lambda b: _scaled(_look_up(_NONLINEAR, _fields(b[:, 2:], 4, 16)), _float(b, 0))),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:tq1_0": _Format(256, 54, _tq1_0),
    "gguf:tq2_0": _Format(256, 66, lambda b: _scaled(_fields(b[:, :64], 2, 32) - 1, _float(b, 64))),
    "gguf:mxfp4": _Format(32, 17, lambda b: _float4(b, 1, 16, _HALVED_E8M0)),
    "gguf:nvfp4": _Format(64, 36, lambda b: _float4(b, 4, 8, _HALVED_E4M3)),
}


@converter("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: list[int], output_dtype: int) -> Value:
    if format not in _FORMATS:
        raise UnsupportedError(f"the format {format!r} is not supported; these are: {', '.join(_FORMATS)}")
    elements, size, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ModelError(f"the shape {shape} does not end in whole blocks of {elements} elements")
    if x.dtype != UINT8:
        raise ModelError(f"the payload must be uint8, not {x.dtype.name}")
    blocks = dims.product(shape) // elements
    ops.require_equal(x.size, blocks * size, "the bytes given and those that the shape needs")
    return decode(x.reshape(blocks, size).astype(INT32)).reshape(*shape).astype(dtype_of(output_dtype))

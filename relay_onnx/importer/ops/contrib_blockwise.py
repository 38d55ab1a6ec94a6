"""com.microsoft's operators on weights that are quantised in blocks, each with a scale and a zero point of its own."""

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, INT64, UINT8
from relay_onnx.core.primitive import folding_everything
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.registry import converter

_INT8_LEVEL = 4
"""The `accuracy_level` that allows activations to be quantised. The others are met in float32."""


@converter("MatMulNBits", domain="com.microsoft")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise UnsupportedError("weight_prepacked is a layout of onnxruntime's CUDA provider; export without it")
    if block_size < 1:
        raise ModelError(f"block_size must be positive, but is {block_size}")
    a = ops.with_dim(a, -1, K, "the last dim of A and the attribute K")
    ops.require_codes(packed, bits)
    if packed.size == 0:  # stands for a projection that is left out
        y = ops.full((*a.shape[:-1], N), 0, FLOAT32)
    else:
        if block_size * bits % 8:
            raise ModelError(f"a block of {block_size} codes of {bits} bits is no whole number of bytes")
        blocks = dims.ceildiv(K, block_size)
        codes = packed.reshape(N, blocks * block_size * bits // 8)
        scales = scales.reshape(N, blocks).astype(FLOAT32)
        zeros = _zero_points(zeros, N, blocks, bits)
        if g_idx is None:
            rows = a.reshape(dims.product(a.shape[:-1]), K)
            in_int8 = accuracy_level == _INT8_LEVEL
            y = ops.block_matmul(rows, codes, scales, zeros, bits=bits, block=block_size, in_int8=in_int8)
            y = y.reshape(*a.shape[:-1], N)
        else:
            block = _given_blocks(g_idx, K, blocks)
            offsets = ops.take(ops.broadcast_to(zeros.astype(FLOAT32), scales.shape), block, 1)
            y = a @ ((ops.unpacked(codes, bits)[:, :K].astype(FLOAT32) - offsets) * ops.take(scales, block, 1)).T
    return y if bias is None else y + bias.reshape(N)


def _given_blocks(g_idx: Value, depth: int, blocks: dims.Dim) -> Value:
    block = ops.window(g_idx.reshape(g_idx.size), 0, 0, depth).astype(INT64)
    ops.require(dims.less(depth - 1, g_idx.size), "g_idx must have an entry for each of ", depth, " features")
    ops.check((block >= 0) & (block < blocks), "g_idx must name blocks below ", blocks)
    return block


def _zero_points(zeros: Value | None, rows: int, blocks: dims.Dim, bits: int) -> Value:
    if zeros is None:
        return ops.constant(2 ** (bits - 1), UINT8)
    if dtypes.is_float(zeros.dtype):
        return zeros.reshape(rows, blocks).astype(FLOAT32)
    with folding_everything():
        codes = ops.unpacked(zeros.reshape(rows, dims.ceildiv(blocks * bits, 8)), bits)
        return ops.window(codes, 1, 0, blocks).astype(UINT8)


@converter("GatherBlockQuantized", domain="com.microsoft", widen=False)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """It gathers first, so the table stays as narrow as it is stored."""
    gather_axis = ops.axis_of(gather_axis, data.rank)
    quantize_axis = ops.axis_of(quantize_axis, data.rank)
    is_packed = data.dtype == UINT8
    if is_packed and bits < 8 and gather_axis in (quantize_axis, data.rank - 1):
        raise ModelError("packed codes cannot be gathered along the last axis, or along that of their blocks")
    if scales.rank != data.rank or block_size < 0:
        raise ModelError(f"{scales.type} cannot describe blocks of {block_size} in {data.type}")
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits)) if is_packed and bits else data.shape
    length = shape[quantize_axis]
    block = block_size or dims.maximum(length, 1)
    blocks = ops.replaced(shape, quantize_axis, dims.ceildiv(length, block))

    indices = indices.astype(INT64)
    count = shape[gather_axis]
    is_inside = (indices >= -count) & (indices < count)
    rows = ops.where(is_inside, ops.where(indices < 0, indices + count, indices), 0).reshape(indices.size)

    def gathered(x: Value, rows: Value) -> Value:
        x = ops.take(x, rows, gather_axis)
        return ops.unpacked(x, bits).astype(FLOAT32) if x.dtype == UINT8 else x.astype(FLOAT32)

    def per_element(parameter: Value) -> Value:
        if gather_axis == quantize_axis:
            return gathered(parameter, rows / block)
        return ops.take(gathered(parameter, rows), ops.iota(length) / block, quantize_axis)

    codes = gathered(data, rows)
    if zeros is None:
        codes -= 2 ** (bits - 1) if is_packed else 0
    else:
        stored = (*blocks[:-1], dims.ceildiv(blocks[-1] * bits, 8)) if is_packed else blocks
        offsets = per_element(ops.with_shape(zeros, stored, "the zero points and the blocks"))
        codes -= ops.window(offsets, -1, 0, codes.shape[-1])
    y = codes * per_element(ops.broadcast_to(scales, blocks))
    y = ops.where(ops.along(is_inside.reshape(indices.size), gather_axis, y.rank), y, 0)
    return ops.narrowed(y, scales.dtype).reshape(*shape[:gather_axis], *indices.shape, *shape[gather_axis + 1 :])

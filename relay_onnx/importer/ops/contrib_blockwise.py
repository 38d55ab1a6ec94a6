"""com.microsoft's operators on weights that are quantised in blocks, each with a scale and a zero point of its own."""

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, INT32, INT64, UINT8
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.registry import converter


def _unpacked(packed: Value, bits: int) -> Value:
    """The codes in the bytes of the last axis, as int32. A byte's lowest bits come first."""
    if bits not in (2, 4, 8) or packed.dtype != UINT8:
        raise ModelError(f"codes of 2, 4 or 8 bits are packed in uint8, not of {bits} bits in {packed.dtype.name}")
    per_byte = 8 // bits
    codes: Value = (packed.astype(INT32)[..., None] >> ops.iota(per_byte).astype(INT32) * bits) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * per_byte)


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
    accuracy_level: int = 0,  # the least that is asked for, and float32 meets every level
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise UnsupportedError("weight_prepacked is a layout of onnxruntime's CUDA provider; export without it")
    if block_size < 1:
        raise ModelError(f"block_size must be positive, but is {block_size}")
    a = ops.with_dim(a, -1, K, "the last dim of A and the attribute K")
    if packed.size == 0:  # stands for a projection that is left out
        y = ops.full((*a.shape[:-1], N), 0, FLOAT32)
    else:
        blocks = dims.ceildiv(K, block_size)
        codes = _unpacked(packed, bits).reshape(N, blocks * block_size)[:, :K]
        block = ops.iota(K) / block_size if g_idx is None else _given_blocks(g_idx, K, blocks)
        offsets = ops.take(_zero_points(zeros, N, blocks, bits), block, 1)
        y = a @ ((codes.astype(FLOAT32) - offsets) * ops.take(scales.reshape(N, blocks), block, 1)).T
    return y if bias is None else y + bias.reshape(N)


def _given_blocks(g_idx: Value, depth: int, blocks: dims.Dim) -> Value:
    block = ops.window(g_idx.reshape(g_idx.size), 0, 0, depth).astype(INT64)
    ops.require(dims.less(depth - 1, g_idx.size), "g_idx must have an entry for each of ", depth, " features")
    ops.check((block >= 0) & (block < blocks), "g_idx must name blocks below ", blocks)
    return block


def _zero_points(zeros: Value | None, rows: int, blocks: dims.Dim, bits: int) -> Value:
    """As float32 [rows, blocks]."""
    if zeros is None:
        return ops.full((rows, blocks), 2 ** (bits - 1), FLOAT32)
    if dtypes.is_float(zeros.dtype):
        return zeros.reshape(rows, blocks)
    codes = _unpacked(zeros.reshape(rows, dims.ceildiv(blocks * bits, 8)), bits)
    return ops.window(codes, 1, 0, blocks).astype(FLOAT32)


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
        return _unpacked(x, bits).astype(FLOAT32) if x.dtype == UINT8 else x.astype(FLOAT32)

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

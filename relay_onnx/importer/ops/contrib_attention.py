"""com.microsoft's Attention and QAttention: self-attention together with its input projection."""

import itertools
import math
from typing import Any

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.operands import static_dim
from relay_onnx.importer.ops.contrib_quantized import matmul_integer_to_float
from relay_onnx.importer.registry import converter


@converter("Attention", domain="com.microsoft")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    _past_length: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, Value | None]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _attend(projected, mask_index, past, attention_bias, num_heads, **options)


@converter("QAttention", domain="com.microsoft")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, Value | None]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend(projected, mask_index, past, None, num_heads, **options)


def _attend(
    projected: Value,
    mask_index: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    heads: int,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("do_rotary and past_present_share_buffer are not supported")
    batch, length, width = projected.shape
    widths = qkv_hidden_sizes or [static_dim(width, "the hidden size") // 3] * 3
    if heads < 1 or sum(widths) != width or any(part % heads for part in widths):
        raise ModelError(f"{width} columns of weights cannot be split into queries, keys and values of {heads} heads")
    query, key, value = (
        ops.window(projected, 2, end - part, part).reshape(batch, length, heads, part // heads).transpose(0, 2, 1, 3)
        for part, end in zip(widths, itertools.accumulate(widths), strict=True)
    )
    if past is not None:
        key, value = ops.concat([past[0], key], 2), ops.concat([past[1], value], 2)
    total = key.shape[2]

    scores = (query @ key.T) * (scale or 1 / math.sqrt(widths[0] // heads))
    if attention_bias is not None:
        scores += ops.conform(attention_bias, scores.shape)
    if mask_index is not None:
        is_visible = ops.conform(_visible(mask_index, batch, total), scores.shape)
        scores += ops.where(is_visible, 0.0, mask_filter_value).astype(scores.dtype)
    if unidirectional:
        scores = ops.where(ops.iota(total) <= ops.iota(length)[:, None] + (total - length), scores, -math.inf)
    y = (ops.softmax(scores, axis=3) @ value).transpose(0, 2, 1, 3).reshape(batch, length, widths[2])
    return y, ops.stack([key, value]) if widths[1] == widths[2] else None


def _visible(mask: Value, batch: Dim, total: Dim) -> Value:
    """Which keys each query may see, shaped to broadcast with [batch, heads, queries, keys]."""
    if mask.rank == 2:
        return (mask > 0)[:, None, None]
    if mask.rank == 3:
        return (mask > 0)[:, None]
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    # The end of each sequence, then perhaps the start of each. Which it is may be known only at run time.
    is_valid = dims.maximum(dims.equal(mask.size, batch), dims.equal(mask.size, 2 * batch))
    ops.require(is_valid, "a mask of rank 1 must have one or two elements for each sequence")
    ends, starts = ops.shifted(mask.astype(INT64), 0, 0, 2 * batch).reshape(2, batch, 1, 1, 1)
    return (ops.iota(total) >= starts) & (ops.iota(total) < ends)

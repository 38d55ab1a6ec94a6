"""com.microsoft's Attention and QAttention, which hold their input projection, and MultiHeadAttention."""

import itertools
from typing import Any

import numpy as np

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT64, INT64
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.operands import static_dim
from relay_onnx.importer.ops.attention import attend, attention_scores, merge_heads, rotary_embedding, split_heads
from relay_onnx.importer.ops.contrib_quantized import matmul_integer_to_float
from relay_onnx.importer.registry import converter

_ROTARY_BASE = 10000.0


@converter("Attention", domain="com.microsoft")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, Value | None]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _attend(projected, mask_index, past, past_length, attention_bias, num_heads, **options)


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
    return _attend(projected, mask_index, past, None, None, num_heads, **options)


def _attend(
    projected: Value,
    mask_index: Value | None,
    past: Value | None,
    past_length: Value | None,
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
    query, key, value = _separated(projected, heads, qkv_hidden_sizes)
    spare = None
    if past_present_share_buffer:
        past, spare = _filled_and_spare(past, past_length, query.shape[2])
    start = 0 if past is None else past.shape[3]
    if do_rotary:
        query, key = (_rotated(x, start, rotary_embedding_dim) for x in (query, key))
    if past is not None:
        key = ops.concat([past[0], key], 2)
        value = ops.concat([past[1], value], 2)

    scores = attention_scores(query, key, scale or None)
    scores = _masked(scores, attention_bias, mask_index, mask_filter_value, start, unidirectional)
    y = merge_heads(attend(ops.softmax(scores, axis=3), value))
    if key.shape != value.shape:
        return y, None
    present = ops.stack([key, value])
    return y, present if spare is None else ops.concat([present, spare], 3)


@converter("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value, Value]:
    if k is None or v is None:
        raise UnsupportedError(
            "queries, keys and values that are packed into fewer than three inputs are not supported"
        )
    if past_sequence_length is not None or cache_indirection is not None:
        raise UnsupportedError("the inputs past_sequence_length and cache_indirection are not supported")
    if q.rank != 3 or (past_key is None) != (past_value is None):
        raise ModelError("it needs a query of rank 3, and both or neither of past_key and past_value")
    query, key, value = (split_heads(x, num_heads) for x in (q, k, v))
    if bias is not None:
        widths = [static_dim(num_heads * x.shape[3], "the hidden size") for x in (query, key, value)]
        for_query, for_key, for_value = _separated(bias.reshape(1, 1, bias.size), num_heads, widths)
        query += for_query
        if k.rank == 3:  # keys and values that have heads come from a cache, and have their bias
            key += for_key
            value += for_value
    start: Dim = 0
    if past_key is not None and past_value is not None:
        key = ops.concat([past_key, key], 2)
        value = ops.concat([past_value, value], 2)
        start = past_key.shape[2]
    scores = attention_scores(query, key, scale or None)
    scores = _masked(scores, attention_bias, key_padding_mask, mask_filter_value, start, unidirectional)
    return merge_heads(attend(ops.softmax(scores, axis=3), value)), key, value, scores


def _masked(
    scores: Value, bias: Value | None, mask: Value | None, mask_filter_value: float, start: Dim, unidirectional: int
) -> Value:
    """`start` is the position of the first query among the keys."""
    batch, _, length, total = scores.shape
    if bias is not None:
        scores += ops.conform(bias, scores.shape)
    penalty = ops.constant(0, scores.dtype)
    if mask is not None:
        is_visible = ops.conform(_visible(mask, batch, start, total), scores.shape)
        penalty = ops.where(is_visible, penalty, mask_filter_value)
    if unidirectional:  # finite, as in onnxruntime: a query that sees only padding may look ahead instead
        queries = ops.iota(length)[:, None]
        is_ahead = ops.iota(total) > queries + start
        if total != start + length:  # onnxruntime lets the last query see every key
            is_ahead &= queries < length - 1
        penalty = ops.where(is_ahead, float(np.finfo(scores.dtype).min), penalty)
    return scores + penalty if mask is not None or unidirectional else scores


def _separated(projected: Value, heads: int, widths: list[int] | None) -> list[Value]:
    """The queries, the keys and the values, which lie side by side."""
    width = projected.shape[-1]
    widths = widths or [static_dim(width, "the hidden size") // 3] * 3
    if heads < 1 or sum(widths) != width or any(part % heads for part in widths):
        raise ModelError(f"{width} columns of weights cannot be split into queries, keys and values of {heads} heads")
    ends = itertools.accumulate(widths)
    return [
        split_heads(ops.window(projected, 2, end - part, part), heads) for part, end in zip(widths, ends, strict=True)
    ]


def _filled_and_spare(buffer: Value | None, filled: Value | None, new: Dim) -> tuple[Value, Value]:
    """A cache of fixed capacity as the past that it holds, and what will lie beyond the new tokens."""
    if buffer is None or filled is None:
        raise ModelError("past_present_share_buffer needs the inputs past and past_sequence_length")
    length = ops.as_size(filled, "past_sequence_length")
    rest = ops.as_size(buffer.shape[3] - length - new, "the room that is left in the shared buffer")
    return ops.window(buffer, 3, 0, length), ops.window(buffer, 3, length + new, rest)


def _rotated(x: Value, start: Dim, features: int) -> Value:
    """GPT-NeoX's rotary embedding of the leading features, or of all, for tokens whose positions begin at `start`."""
    pairs = (features or x.shape[3]) // 2
    frequencies = ops.power(_ROTARY_BASE, -ops.iota(pairs).astype(FLOAT64) / pairs)
    angles = (ops.iota(x.shape[2], 0, 2) + start).astype(FLOAT64) * frequencies
    cos = ops.cos(angles).astype(x.dtype)
    sin = ops.sin(angles).astype(x.dtype)
    return rotary_embedding(x, cos, sin, interleaved=0, rotary_embedding_dim=features)


def _visible(mask: Value, batch: Dim, start: Dim, total: Dim) -> Value:
    """Which keys each query may see, shaped to broadcast with [batch, heads, queries, keys]."""
    if mask.rank == 2:
        return (mask > 0)[:, None, None]
    if mask.rank == 3:
        return (mask > 0)[:, None]
    if mask.rank == 4:
        ops.require(dims.less(total, dims.minimum(*mask.shape[2:]) + 1), "a mask of rank 4 must cover every position")
        return ops.window(ops.window(mask, 2, start, total - start), 3, 0, total) > 0
    if mask.rank != 1:
        raise ModelError(f"the mask must have a rank from 1 to 4, but is {mask.type}")
    # The end of each sequence, then perhaps either the start of each or offsets that only a GPU kernel reads.
    # Which it is may be known only at run time.
    has_starts = dims.equal(mask.size, 2 * batch)
    is_valid = dims.maximum(dims.equal(mask.size, batch), has_starts, dims.equal(mask.size, 3 * batch + 2))
    ops.require(is_valid, "a mask of rank 1 must have the length batch, 2 * batch or 3 * batch + 2")
    ends, starts = ops.shifted(mask.astype(INT64), 0, 0, 2 * batch).reshape(2, batch, 1, 1, 1)
    return (ops.iota(total) >= starts * has_starts) & (ops.iota(total) < ends)

"""com.microsoft's GroupQueryAttention and RotaryEmbedding, which language models are built of."""

from typing import Any

import numpy as np

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.core.primitive import once
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.operands import static_dim
from relay_onnx.importer.ops import attention
from relay_onnx.importer.ops.attention import attend, attention_scores, merge_heads, split_heads
from relay_onnx.importer.registry import converter
from relay_onnx.signature import UNNAMED

_LEFT_OUT = {
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
    "qk_output": 0,
    "sliding_window_cache": 0,
}
"""GroupQueryAttention's attributes that may have only this value."""
_OF_WHAT_IS_LEFT_OUT = {"kv_cache_bit_width", "q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"}


@converter("RotaryEmbedding", domain="com.microsoft")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # this and `scale` change nothing in onnxruntime
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if x.rank not in (3, 4):
        raise ModelError(f"the input must have rank 3 or 4, but is {x.type}")
    if x.rank == 3 and not num_heads:
        num_heads = static_dim(x.shape[2] // (2 * cos.shape[-1]), "the number of heads")
    if position_ids.rank < 2:  # that of the first token
        position_ids = position_ids.reshape(1, 1) + ops.iota(x.shape[-2])
    heads = split_heads(x, num_heads)
    features = rotary_embedding_dim or heads.shape[3]
    cos, sin = (ops.with_dim(cache, -1, features // 2, "a cache's width and half the features") for cache in (cos, sin))
    y = _rotated(heads, position_ids, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """As many of each head's features turn as the caches have columns for."""
    if cos.rank != 2 or sin.rank != 2:
        raise ModelError(f"the rotary caches must be matrices, but are {cos.type} and {sin.type}")
    limit = cos.shape[0]
    ops.check((positions >= 0) & (positions < limit), "a position is outside the ", limit, " of the rotary cache")
    features = 2 * static_dim(cos.shape[1], "the width of the rotary cache")
    return attention.rotary_embedding(x, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=features)


@converter("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    **others: Any,
) -> tuple[Value, ...]:
    _refuse_left_out(others, k_scale=k_scale, v_scale=v_scale, q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if seqlens_k is None or total_sequence_length is None or (past_key is None) != (past_value is None):
        raise ModelError("it needs seqlens_k and total_sequence_length, and both or neither of past_key and past_value")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise ModelError("local_window_size must be -1, or positive in a causal attention")
    query, key, value = _with_heads(q, k, v, num_heads, kv_num_heads)
    batch, _, length, _ = query.shape
    borrows_cache = key.shape[2] == 0
    total = ops.as_size(total_sequence_length, "total_sequence_length")
    if past_key is not None and past_value is not None:
        past_key, past_value = (_like_other_layers(cache, seqlens_k) for cache in (past_key, past_value))
    room = 0 if past_key is None else past_key.shape[2]
    capacity = dims.maximum(total, room)

    # Each sample's tokens after this step, and before it. A first prompt may be padded on the right.
    ends = seqlens_k.astype(INT64).reshape(batch, 1) + 1
    fresh = ops.minimum(ends, length) if query_seqlens is None else query_seqlens.astype(INT64).reshape(batch, 1)
    starts = ends - fresh
    ops.check((ends > 0) & (ends <= total), "seqlens_k must be from 0 to below the total_sequence_length of ", total)
    ops.check((fresh >= 0) & (fresh <= ops.minimum(ends, length)), "query_seqlens must be within the tokens given")
    ops.check(starts <= room, "seqlens_k counts more past tokens than the ", room, " that past_key holds")
    ops.check(starts + length <= capacity, "the new tokens must fit in a cache of ", capacity)
    places = starts + ops.iota(length)

    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the inputs cos_cache and sin_cache")
        positions = places
        if position_ids is not None:
            is_first_prompt = ops.as_truth(dims.equal(length, total) if query_seqlens is None else 0)
            positions = _given_positions(position_ids, is_first_prompt, length)
        query = _rotated(query, positions, cos, sin, rotary_interleaved)
        key = key if borrows_cache else _rotated(key, positions, cos, sin, rotary_interleaved)
    if borrows_cache:
        key, value = (_borrowed(past, new, total) for past, new in ((past_key, key), (past_value, value)))
        presents = [ops.where(ops.iota(room, 2, 4) < ends[:, None, None], x, 0) for x in (key, value)]
    else:
        key = _present(past_key, key, starts, capacity)
        value = _present(past_value, value, starts, capacity)
        presents = [key, value]

    scores = attention_scores(query, ops.window(key, 2, 0, total), scale or None)
    if softcap:
        scores = softcap * ops.tanh(scores / softcap)
    if attention_bias is not None:
        scores += ops.conform(attention_bias, scores.shape)
    last = (ops.minimum(places, ends - 1) if causal else ends - 1)[:, None, :, None]  # padding is no key
    is_visible = ops.iota(total) <= last
    if local_window_size > 0:
        first = places[:, None, :, None] + (1 - local_window_size)
        is_visible &= ops.iota(total) >= ops.minimum(first, last)
    if head_sink is None and smooth_softmax == 1:
        head_sink = ops.full([num_heads], 0, scores.dtype)
    probabilities = _softmax_with_sink(ops.where(is_visible, scores, -np.inf), head_sink)
    y = attend(probabilities, ops.window(value, 2, 0, total))
    if local_window_size > 0:  # one that holds only padding gives zeros
        y = ops.where(first > last, 0, y)
    return merge_heads(y), *presents


def _refuse_left_out(attributes: dict[str, Any], **inputs: Value | None) -> None:
    for name, value in attributes.items():
        if name not in {*_LEFT_OUT, *_OF_WHAT_IS_LEFT_OUT}:
            raise ModelError(f"unknown attribute {name!r}")
        if value != _LEFT_OUT.get(name, value):
            raise UnsupportedError(f"{name}={value!r} is not supported")
    for name, x in inputs.items():
        if x is not None:
            raise UnsupportedError(f"the input {name} is not supported")


def _with_heads(q: Value, k: Value | None, v: Value | None, heads: int, kv_heads: int) -> tuple[Value, Value, Value]:
    """Without keys and values, `q` holds the heads of all three."""
    if q.rank != 3 or (k is None) != (v is None) or kv_heads < 1:
        raise ModelError("it needs a query of rank 3, both or neither of key and value, and a positive kv_num_heads")
    if k is None or v is None:
        packed = split_heads(q, heads + 2 * kv_heads)
        return packed[:, :heads], packed[:, heads : heads + kv_heads], packed[:, heads + kv_heads :]
    query = split_heads(q, heads)
    batch, _, length, features = query.shape
    shape = batch, kv_heads, 0 if k.shape[1] == 0 else length, features
    key, value = (ops.with_shape(split_heads(x, kv_heads), shape, "queries, keys and values") for x in (k, v))
    return query, key, value


def _like_other_layers(cache: Value, seqlens_k: Value) -> Value:
    """Caches that go by the same lengths, and whose own have one name, are taken to be equally long.

    The layers can then share their masks and their checks.
    """
    if cache.rank != 4:
        raise ModelError(f"a cache must have a batch, heads, a sequence and features, but is {cache.type}")
    length = cache.shape[2]
    if str(length) in UNNAMED:
        return cache
    first = once((_like_other_layers, seqlens_k, str(length)), lambda: length)
    return ops.with_dim(cache, 2, first, "the lengths of the caches")


def _given_positions(position_ids: Value, is_first_prompt: Value, length: Dim) -> Value:
    """In a first prompt, onnxruntime counts up from the very first of them."""
    if position_ids.rank != 2:
        raise ModelError(f"position_ids must be a matrix, but is {position_ids.type}")
    ops.require(dims.less(length - 1, position_ids.shape[1]), "position_ids must cover the ", length, " new tokens")
    given = ops.window(position_ids, 1, 0, length)
    return ops.where(is_first_prompt, given[:1, :1] + ops.iota(length), given)


def _borrowed(cache: Value | None, empty: Value, total: Dim) -> Value:
    """A layer with no keys of its own reads another layer's cache, which has the new tokens already."""
    if cache is None:
        raise ModelError("a key and a value of no tokens need past_key and past_value")
    room = cache.shape[2]
    ops.require(dims.less(total, room + 1), "without new keys, past_key must hold all ", total, " tokens")
    return ops.with_shape(cache, ops.replaced(empty.shape, 2, room), "a cache and its queries")


def _present(past: Value | None, new: Value, starts: Value, capacity: Dim) -> Value:
    """A cache that has each sample's past tokens, its new ones from `starts` on, and then zeros."""
    batch, heads, length, features = new.shape
    if past is None:
        past = ops.full((batch, heads, 0, features), 0, new.dtype)
    past = ops.with_shape(past, (batch, heads, past.shape[2], features), "the sizes of a cache and of its new tokens")
    # What no sample changes is kept apart, so that a state can leave it where it is.
    kept = dims.minimum(ops.as_size(ops.minimum(ops.reduce("min", starts), dims.MAX_SIZE)), past.shape[2])
    rest = capacity - kept
    place = ops.iota(rest, 2, 4) + kept - starts[:, None, None]
    samples_and_heads = [ops.iota(batch, 0, 3), ops.iota(heads, 1, 3)]
    added = ops.index(new, [*samples_and_heads, ops.maximum(ops.minimum(place[..., 0], length - 1), 0)])
    earlier = ops.take(past, ops.iota(rest) + kept, 2)
    tail = ops.where(place < 0, earlier, ops.where(place < length, added, 0))
    return ops.concat([ops.window(past, 2, 0, kept), tail], 2)


def _softmax_with_sink(scores: Value, sink: Value | None) -> Value:
    """A head's sink is one more score, whose share goes to no key."""
    if sink is None:
        return ops.softmax(scores, axis=3)
    column = ops.broadcast_to(sink.reshape(scores.shape[1], 1, 1), (*scores.shape[:3], 1))
    return ops.window(ops.softmax(ops.concat([scores, column], 3), axis=3), 3, 0, scores.shape[3])

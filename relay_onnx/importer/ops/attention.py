"""Scaled dot-product attention. Tensors with heads are [batch, heads, sequence, features]."""

import functools

import numpy as np

from relay_onnx.core import Dim, Value, dims, dtypes, ops
from relay_onnx.core.dtypes import DType
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of
from relay_onnx.importer.walk import Subgraph


def unpack_heads(x: Value, heads: int | None) -> Value:
    """[batch, sequence, heads * features] as [batch, sequence, heads, features]."""
    if x.rank != 3 or heads is None or heads < 1 or dims.differ(x.shape[2] % heads, 0):
        raise ModelError(f"cannot split {x.type} into {heads or 'an unstated number of'} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def split_heads(x: Value, heads: int | None) -> Value:
    """Give heads to [batch, sequence, heads * features]. A tensor that has them stays as it is."""
    return x if x.rank == 4 else unpack_heads(x, heads).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    batch, heads, length, features = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * features)


def repeat_heads(x: Value, heads: Dim, axis: int = 1) -> Value:
    """Let each head serve a group of adjacent ones, so that there are `heads` in all."""
    if x.shape[axis] == heads:
        return x
    ops.require(dims.equal(heads % x.shape[axis], 0), heads, " heads cannot be shared among ", x.shape[axis])
    repeated = (*x.shape[: axis + 1], heads // x.shape[axis], *x.shape[axis + 1 :])
    return ops.broadcast_to(ops.expand_dims(x, axis + 1), repeated).reshape(*ops.replaced(x.shape, axis, heads))


def default_scale(query: Value) -> Value:
    return (1 / ops.sqrt(ops.as_value(query.shape[-1], dtypes.FLOAT64))).astype(query.dtype)


def _for_queries(x: Value, like: Value) -> Value:
    """Keys or values with the batch, the heads and the dtype of the queries or their scores."""
    if x.rank != 4 or like.rank != 4:
        raise ModelError("queries, keys and values must have a batch, heads, a sequence and features")
    x = ops.with_dim(x, 0, like.shape[0], "the batch sizes of queries, keys and values")
    return repeat_heads(x, like.shape[1]).astype(like.dtype)


def attention_scores(query: Value, key: Value, scale: float | None = None) -> Value:
    """The scaled products, as [batch, heads, queries, keys]. Several query heads may share a key head."""
    return (query @ _for_queries(key, query).T) * (default_scale(query) if scale is None else scale)


def attend(probabilities: Value, value: Value) -> Value:
    return probabilities @ _for_queries(value, probabilities)


def mask_bias(is_visible: Value, dtype: DType) -> Value:
    """What to add to scores so that only the visible keys count."""
    return ops.where(is_visible, ops.constant(0, dtype), -np.inf)


def _given_bias(mask: Value, scores: Value, opset: int) -> Value:
    bias = mask_bias(mask, scores.dtype) if mask.dtype == dtypes.BOOL else mask.astype(scores.dtype)
    if bias.rank and (opset >= 24 or dims.differ(bias.shape[-1], 1)):  # before opset 24, a last dim of 1 broadcasts
        missing = ops.as_size(scores.shape[3] - bias.shape[-1], "the number of keys beyond the end of attn_mask")
        bias = ops.pad(bias, [(0, missing)], -np.inf)
    return ops.conform(bias, scores.shape)


def _visible_keys(scores: Value, past: Dim, lengths: Value | None, left: int, right: int) -> Value | None:
    """The keys within `left` and `right` of each query, where -1 is any distance, and within their sample's length."""
    queries = ops.iota(scores.shape[2])[:, None]
    keys = ops.iota(scores.shape[3])
    limits = []
    if lengths is not None:
        lengths = lengths.astype(dtypes.INT64).reshape(scores.shape[0], 1, 1, 1)
        ops.check((lengths >= 0) & (lengths <= scores.shape[3]), "nonpad_kv_seqlen must be within the number of keys")
        limits.append(keys < lengths)
    ahead = keys - (queries + (past if lengths is None else lengths - scores.shape[2]))
    if left >= 0:
        limits.append(ahead >= -left)
    if right >= 0:
        limits.append(ahead <= right)
    return functools.reduce(ops.bit_and, limits) if limits else None


def _softmax_dtype(scores: Value, softmax_precision: int | None) -> DType:
    """What the model asks for, but never less than the scores have."""
    return dtypes.FLOAT64 if softmax_precision and dtype_of(softmax_precision) == dtypes.FLOAT64 else scores.dtype


@converter("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    node: NodeInfo,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    scale: float | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    if (past_key is None) != (past_value is None) or (past_key is not None and nonpad_kv_seqlen is not None):
        raise ModelError("past_key and past_value must be given together, and not with nonpad_kv_seqlen")
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise ModelError("qk_matmul_output_mode must be between 0 and 3, and a window size must be -1 or more")
    query = split_heads(q, q_num_heads)
    key = split_heads(k, kv_num_heads)
    value = split_heads(v, kv_num_heads)
    past: Dim = 0
    if past_key is not None and past_value is not None:
        key = ops.concat([past_key, key], 2)
        value = ops.concat([past_value, value], 2)
        past = past_key.shape[2]

    scores = attention_scores(query, key, scale)
    capped = softcap * ops.tanh(scores / softcap) if softcap else scores
    bias = None if mask is None else _given_bias(mask, scores, node.opset)
    is_visible = _visible_keys(scores, past, nonpad_kv_seqlen, left_window_size, 0 if is_causal else right_window_size)
    if is_visible is not None:
        bias = mask_bias(is_visible, scores.dtype) if bias is None else bias + mask_bias(is_visible, scores.dtype)
    biased = capped if bias is None else capped + bias
    probabilities = ops.softmax(biased.astype(_softmax_dtype(scores, softmax_precision)), axis=3).astype(scores.dtype)
    y = attend(probabilities, value)
    if bias is not None and (mask is not None or nonpad_kv_seqlen is not None or left_window_size >= 0):
        # A query that sees no key gives zeros. Mending the result leaves the three steps above for a kernel to fuse.
        is_blind = ops.equal(ops.reduce("max", bias, range(bias.rank)[-1:], keepdims=True), -np.inf)
        y = ops.where(is_blind, 0, y)
        probabilities = ops.where(is_blind, 0, probabilities)
    return [
        y if q.rank == 4 else merge_heads(y),
        key,
        value,
        (scores, capped, biased, probabilities)[qk_matmul_output_mode],
    ]


def _modified(x: Value, modifier: Subgraph | None, dtype: DType) -> Value:
    if modifier is None:
        return x
    (result,) = modifier(x.astype(dtype))
    return ops.with_shape(result, x.shape, "a modifier's output and its input").astype(x.dtype)


@converter("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    precision = dtype_of(softmax_precision) if softmax_precision else q.dtype
    scores = attention_scores(q, k, scale).astype(_softmax_dtype(q, softmax_precision))
    probabilities = ops.softmax(_modified(scores, score_mod, precision), axis=3)
    return attend(_modified(probabilities, prob_mod, precision), v).astype(q.dtype)


@converter("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int | None = None,
) -> Value:
    heads = x if x.rank == 4 else unpack_heads(x, num_heads)
    features = heads.shape[3]
    rotated = rotary_embedding_dim or features
    half = rotated // 2
    rest = ops.as_size(features - rotated, "the number of features that are not rotated")
    ops.require_equal(2 * half, rotated, "the rotated features and twice their pairs")

    def per_token(cache: Value) -> Value:
        cache = ops.with_dim(cache, -1, half, "the last dim of a cache and half the rotated features")
        cache = cache if position_ids is None else ops.gather(cache, position_ids)
        return ops.conform(ops.expand_dims(cache, -3 if x.rank == 4 else -2), (*heads.shape[:3], half))

    cos = per_token(cos)
    sin = per_token(sin)
    step, second = (2, 1) if interleaved else (1, half)
    real = ops.window(heads, 3, 0, half, step)
    imaginary = ops.window(heads, 3, second, half, step)
    pairs = ops.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], 4 if interleaved else 3)
    return ops.concat([pairs.reshape(*heads.shape[:3], rotated), ops.window(heads, 3, rotated, rest)], 3).reshape(
        *x.shape
    )

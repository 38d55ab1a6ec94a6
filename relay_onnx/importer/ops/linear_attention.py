"""Linear attention: a recurrence over the tokens, whose state is a [keys, values] matrix for each head."""

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.attention import default_scale, repeat_heads, unpack_heads
from relay_onnx.importer.registry import converter


@converter("LinearAttention", widen=False)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    chunk_size: int,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float,
    update_rule: str,
    node: NodeInfo,
    v_num_heads: int = 0,
) -> list[Value]:
    one_of(update_rule, "update_rule", "linear", "gated", "delta", "gated_delta")
    for name, operand, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (operand is None) == (word in update_rule):
            raise ModelError(f"the update rule {update_rule!r} {'needs' if operand is None else 'takes no'} {name}")
    heads = v_num_heads or kv_num_heads
    if min(q_num_heads, heads) < 1 or (q_num_heads != kv_num_heads if v_num_heads else q_num_heads % heads):
        raise ModelError(f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads do not fit together")
    batch, length, _ = query.shape
    readers = max(q_num_heads // heads, 1)

    def per_head(x: Value, count: int) -> Value:
        """[batch, tokens, heads, features]"""
        x = ops.with_dim(ops.with_dim(x, 0, batch, "the batch sizes"), 1, length, "the sequence lengths")
        return unpack_heads(x.astype(FLOAT32), count)

    k = repeat_heads(per_head(key, kv_num_heads), heads, 2)
    v = per_head(value, heads)
    q = ops.with_dim(per_head(query, q_num_heads), 3, k.shape[3], "the head sizes of queries and keys")
    q = repeat_heads(q, heads * readers, 2).reshape(batch, length, heads, readers, k.shape[3])
    gates = None if decay is None else ops.conform(ops.exp(per_head(decay, heads)), k.shape)
    rates = None if beta is None else ops.conform(per_head(beta, 1).T, (batch, length, heads, 1))
    shape = (batch, heads, k.shape[3], v.shape[3])
    initial = ops.full(shape, 0, query.dtype) if past_state is None else past_state
    initial = ops.with_shape(initial, shape, "past_state and what the heads imply")

    def step(token: Value, state: Value) -> tuple[list[Value], list[Value]]:
        keys = ops.take(k, token, 1)[..., None]
        update = ops.take(v, token, 1)
        if gates is not None:
            state *= ops.take(gates, token, 1)[..., None]
        if rates is not None:
            update = ops.take(rates, token, 1) * (update - ops.reduce("sum", state * keys, 2))
        state += keys * update[:, :, None]
        return [state], [ops.take(q, token, 1) @ state, *([state] if node.wants(2) else [])]

    (state,), (reads, *states) = ops.scan([initial.astype(FLOAT32)], length, step)
    output = ops.moveaxis(reads * (scale or default_scale(k)), 0, 1).reshape(batch, length, heads * readers * shape[3])
    histories = (ops.moveaxis(history, 0, 1) for history in states)
    return [output.astype(query.dtype), *(result.astype(initial.dtype) for result in (state, *histories))]

"""BERT's embedding layer as one node of com.microsoft, with float or with quantised tables."""

from collections.abc import Sequence

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import INT32
from relay_onnx.errors import ModelError
from relay_onnx.importer.ops.contrib import layer_norm
from relay_onnx.importer.ops.quantization import dequantized
from relay_onnx.importer.registry import converter

_DOMAIN = "com.microsoft"


@converter("EmbedLayerNormalization", domain=_DOMAIN, widen=False)
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    if words is None or positions is None or gamma is None:
        raise ModelError("it needs word and position embeddings, and a gamma")
    total = _sum(_looked_up(ids, position_ids, segment_ids, words, positions, segments))
    return layer_norm(total, gamma, beta, epsilon).astype(words.dtype), _lengths(ids, mask), total.astype(words.dtype)


@converter("QEmbedLayerNormalization", domain=_DOMAIN)
def quantized_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    """The parameters are the scales of the five inputs from `words` to `beta`, and then their zero points."""
    if words is None or positions is None or gamma is None or beta is None or len(parameters) != 10:
        raise ModelError("it needs word and position embeddings, a gamma and a beta, with scales and zero points")

    def real(x: Value, slot: int) -> Value:
        if (scale := parameters[slot]) is None:
            raise ModelError("each quantised input needs a scale")
        return dequantized(x, scale, parameters[5 + slot])

    rows = _looked_up(ids, None, segment_ids, words, positions, segments)
    total = _sum([real(part, slot) for slot, part in enumerate(rows)])
    return layer_norm(total, real(gamma, 3), real(beta, 4), epsilon), _lengths(ids, mask)


def _looked_up(
    ids: Value,
    position_ids: Value | None,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
) -> list[Value]:
    """The tokens' rows of each table."""
    _, length = ids.shape
    rows = [ops.gather(words, ids), ops.gather(positions, ops.iota(length) if position_ids is None else position_ids)]
    if segments is not None and segment_ids is not None:
        rows.append(ops.gather(segments, segment_ids))
    elif segments is not None or segment_ids is not None:
        raise ModelError("segment ids and their embeddings must be given together")
    return rows


def _sum(rows: Sequence[Value]) -> Value:
    total = ops.widened(rows[0])
    return sum((ops.conform(part, total.shape).astype(total.dtype) for part in rows[1:]), total)


def _lengths(ids: Value, mask: Value | None) -> Value:
    if mask is None:
        return ops.full(ids.shape[:1], 0, INT32)
    return ops.reduce("sum", ops.equal(mask, 1).astype(INT32), 1)

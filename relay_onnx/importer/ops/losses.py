"""Classification losses."""

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.registry import converter


@converter("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value, target: Value, weight: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> Value:
    if x.rank < 2 or target.rank != x.rank - 1:
        raise ModelError(f"the targets {target.type} must have the shape of {x.type} without its classes")
    scores = ops.moveaxis(x, 1, -1)
    classes = x.shape[1]
    target = ops.with_shape(target, scores.shape[:-1], "the targets and the scores").astype(dtypes.INT64)
    is_ignored = ops.constant(False) if ignore_index is None else ops.equal(target, ignore_index)
    label = ops.position(ops.where(is_ignored, 0, target), classes)
    picked = ops.index(scores, ops.positions_along(label[..., None], -1)).reshape(*target.shape)
    if weight is None:
        weights = ops.full(target.shape, 1, x.dtype)
    else:
        weights = ops.take(ops.with_dim(weight, 0, classes, "the numbers of weights and of classes"), label)
    losses = ops.where(is_ignored, 0, -picked * weights)
    if one_of(reduction, "reduction", "none", "sum", "mean") == "none":
        return losses
    total = ops.reduce("sum", losses)
    return total if reduction == "sum" else total / ops.reduce("sum", ops.where(is_ignored, 0, weights))


@converter("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Value, labels: Value, weights: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> tuple[Value, Value]:
    log_prob = ops.log_softmax(scores, axis=ops.axis_of(1, scores.rank))
    return negative_log_likelihood(log_prob, labels, weights, reduction=reduction, ignore_index=ignore_index), log_prob

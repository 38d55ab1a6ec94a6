"""Normalisations. Statistics are taken in float32 or wider, whatever `stash_type` allows."""

from collections.abc import Iterable

from relay_onnx.core import Value, dims, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.ops.geometry import per_channel
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of


def _moments(x: Value, axes: Iterable[int]) -> tuple[Value, Value]:
    """The mean and the variance. Centring first keeps a large mean from cancelling the variance."""
    axes = tuple(axes)
    centre = ops.mean(x, axes, keepdims=True)
    return centre, ops.mean((x - centre) ** 2, axes, keepdims=True)


def _rows(x: Value, axis: int) -> Value:
    """The axes from `axis` on as one."""
    return x.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))


def _is_per_channel(vector: Value, x: Value) -> bool:
    """For an open dim, only its name can tell."""
    return list(map(str, vector.shape)) == list(map(str, x.shape[1:2]))


def _standardized(rows: Value, epsilon: float) -> Value:
    ones, zeros = (ops.full(rows.shape[-1:], fill, rows.dtype) for fill in (1, 0))
    return ops.layer_norm(rows, ones, zeros, epsilon=epsilon)


@converter("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    node: NodeInfo,
    is_test: int = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    is_per_element = not spatial and not _is_per_channel(scale, x)
    data = _rows(x, 1) if x.rank == 1 or is_per_element else x

    def vectors(*values: Value) -> list[Value]:
        return [per_channel(value, data, "each statistic").reshape(data.shape[1]).astype(x.dtype) for value in values]

    # Before opset 14, a node is in training mode if it has outputs for the statistics.
    is_training = training_mode if node.opset >= 14 else any(node.outputs[1:]) and not is_test
    used = _moments(data, [0, *range(2, data.rank)]) if is_training else (mean, variance)
    y = ops.batch_norm(data, *vectors(scale, bias, *used), epsilon=epsilon).reshape(*x.shape)
    if not is_training:
        return [y]
    current = [statistic.reshape(*mean.shape).astype(mean.dtype) for statistic in used]
    return [
        y,
        mean * momentum + current[0] * (1 - momentum),
        variance * momentum + current[1] * (1 - momentum),
        *current,
    ]


@converter("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int, node: NodeInfo
) -> list[Value]:
    axis = ops.axis_of(axis, x.rank)
    rows = _rows(x, axis)
    affine = [ops.conform(v.astype(x.dtype), x.shape) for v in (scale, ops.constant(0) if bias is None else bias)]
    if all(size == 1 for value in affine for size in value.shape[: axis - x.rank]):
        vectors = (ops.broadcast_to(v.reshape(*v.shape[axis - x.rank :]), x.shape[axis:]) for v in affine)
        y = ops.layer_norm(rows, *(_rows(vector, 0) for vector in vectors), epsilon=epsilon).reshape(*x.shape)
    else:
        y = _standardized(rows, epsilon).reshape(*x.shape) * affine[0] + affine[1]
    if not any(node.outputs[1:]):
        return [y]
    centre, variance = _moments(x, range(axis, x.rank))
    return [y, *(statistic.astype(dtype_of(stash_type)) for statistic in (centre, 1 / ops.sqrt(variance + epsilon)))]


@converter("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    centre, variance = _moments(x, range(2, x.rank))
    gain = per_channel(scale, x, "the scale") / ops.sqrt(variance + epsilon)
    return (x - centre) * gain + per_channel(bias, x, "the bias")


@converter("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int, node: NodeInfo, stash_type: int = 1
) -> Value:
    if num_groups < 1 or dims.differ(x.shape[1] % num_groups, 0):
        raise ModelError(f"{x.shape[1]} channels cannot be split into {num_groups} groups")
    channels = x.shape[1] // num_groups
    ops.require_equal(channels * num_groups, x.shape[1], "the channels in all groups and in the input")
    groups = x.reshape(x.shape[0], num_groups, channels * dims.product(x.shape[2:]))
    centre, variance = _moments(groups, [2])
    y = (groups - centre) * (1 / ops.sqrt(variance + epsilon))
    # Opset 18 has a scale for each group, though some of its exporters already wrote one for each channel.
    if node.opset >= 21 or _is_per_channel(scale, x):
        y = y.reshape(*x.shape)
    return (y * per_channel(scale, y, "the scale") + per_channel(bias, y, "the bias")).reshape(*x.shape)


@converter("RMSNormalization")
def rms_normalization(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    squares = ops.mean(x * x, range(ops.axis_of(axis, x.rank), x.rank), keepdims=True)
    return (x / ops.sqrt(squares + epsilon)).astype(scale.dtype) * ops.conform(scale, x.shape)


@converter("LpNormalization")
def lp_normalization(x: Value, *, axis: int, p: int) -> Value:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, but is {p}")
    total = ops.reduce("sum", abs(x) if p == 1 else x * x, axis, keepdims=True)
    return ops.where(ops.equal(total, 0), 0, x / (total if p == 1 else ops.sqrt(total)))


@converter("LRN")
def local_response_normalization(x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Value:
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], dims.product(x.shape[2:]))
    nearby = ops.avg_pool(squares, [size, 1], [1, 1], [((size - 1) // 2, size // 2), (0, 0)], [1, 1], count_pads=True)
    return x * (bias + alpha * nearby.reshape(*x.shape)) ** -beta


@converter("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: list[int], epsilon: float = 1e-9, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """The last two attributes are from before opset 9, when the operator was experimental."""
    centre, variance = _moments(x, axes if axes and not across_channels else range(x.rank))
    return (x - centre) / (ops.sqrt(variance) + epsilon) if normalize_variance else x - centre

"""Operators of Caffe2 and of ONNX's first releases that never became standard."""

from typing import Any

from relay_onnx.core import Value, dims, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.activations import softplus
from relay_onnx.importer.ops.geometry import per_channel
from relay_onnx.importer.ops.normalization import batch_normalization
from relay_onnx.importer.registry import converter


@converter("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


@converter("Scale")
def scale(x: Value, *, scale: float = 1.0) -> Value:
    return scale * x


@converter("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * ops.tanh(beta * x)


@converter("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * softplus(beta * x)


@converter("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: list[float] | None = None) -> Value:
    return scale * x + per_channel(ops.constant(bias, x.dtype), x, "the bias") if bias else scale * x


@converter("Crop", widen=False)
def crop(x: Value, *, border: list[int], scale: list[int] | None = None) -> Value:
    """`border` is the left, top, right and bottom margins. `scale` is a height and a width, replacing the last two."""
    if x.rank != 4 or len(border) != 4 or min(border) < 0:
        raise ModelError(f"it needs a batch of images and four margins, not {x.type} and {border}")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, size in ((2, top, height), (3, left, width)):
        ops.require(dims.less(start + size, x.shape[axis] + 1), "the crop must lie within the image")
        x = ops.window(x, axis, start, ops.as_size(size, "the size of the crop"))
    return x


@converter("FC")
def fully_connected(x: Value, w: Value, b: Value | None = None, *, axis: int = 1, axis_w: int = 1) -> Value:
    """The axes from `axis` on are the features, and those of the weights from `axis_w` on."""
    rows = x.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))
    y = rows @ w.reshape(dims.product(w.shape[:axis_w]), dims.product(w.shape[axis_w:])).T
    return y if b is None else y + ops.conform(b, y.shape)


@converter("SpatialBN")
def spatial_batch_norm(
    *operands: Value,
    node: NodeInfo,
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    order: str = "NCHW",
    spatial: int = 1,
) -> list[Value]:
    axis = 1 if one_of(order, "order", "NCHW", "NHWC") == "NCHW" else -1
    x, *statistics = operands
    options: dict[str, Any] = {"epsilon": epsilon, "is_test": is_test, "momentum": momentum, "spatial": spatial}
    y, *rest = batch_normalization(ops.moveaxis(x, axis, 1), *statistics, node=node, **options)
    return [ops.moveaxis(y, 1, axis), *rest]

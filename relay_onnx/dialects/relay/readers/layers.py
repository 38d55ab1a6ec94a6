"""Readers of products, windows and QNN's operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.core import Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, DType
from relay_onnx.dialects.relay.readers.movement import relaid
from relay_onnx.dialects.relay.readers.table import READERS, ints, reads

_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
_TRANSFORMS = ("half_pixel", "asymmetric", "align_corners")


def _summed(attrs: Any, product: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    dtype = np.dtype(str(attrs.out_dtype)) if attrs.out_dtype else a.dtype
    wide = FLOAT32 if dtype.name == "float16" else dtype
    return ops.narrowed(product(a.astype(wide), b.astype(wide)), dtype)


@reads("nn.dense")
def _dense(attrs: Any, x: Value, w: Value) -> Value:
    return _summed(attrs, ops.matmul, x, w.T)


@reads("nn.batch_matmul")
def _batch_matmul(attrs: Any, a: Value, b: Value) -> Value:
    """Relay has one batch axis. The axes that were flattened into it come back, since attention is read along them."""
    a = a.T if attrs.transpose_a else a
    b = b.T if attrs.transpose_b else b
    count = ops.broadcast_shapes(a.shape[:1], b.shape[:1])
    sources = (view.inputs[0].shape for x in (a, b) if x.shape[:1] == count and (view := _flattening(x)))
    batch = next(sources, (*count, 0, 0))[:-2]
    a, b = (x.reshape(*batch, *x.shape[1:]) if x.shape[:1] == count else x for x in (a, b))
    product = _summed(attrs, ops.matmul, a, b)
    return ops.retyped(product, (*count, *product.shape[-2:]))


def _flattening(x: Value) -> Any:
    """The last dim may go by another formula, as that of a softmax over a mask that is cut to fit does."""
    view = x.made_by("reshape")
    source = view.inputs[0].shape if view else ()
    return view if source[-2:-1] == x.shape[1:2] and dims.product(source[:-2]) == x.shape[0] else None


@reads("nn.bias_add")
def _bias_add(attrs: Any, x: Value, bias: Value) -> Value:
    return x + ops.along(bias, attrs.axis % x.rank, x.rank)


def _geometry(attrs: Any, spatial: int) -> dict[str, Any]:
    padding = ints(attrs.padding)
    padding *= 2 * spatial // len(padding)
    pads = tuple(zip(padding[:spatial], padding[spatial:], strict=True))
    return {"strides": ints(attrs.strides), "pads": pads, "dilations": ints(attrs.dilation)}


def _in_layout(attrs: Any, x: Value, compute: Callable[[Value], Value | None]) -> Value | None:
    """`compute` takes and gives channels first."""
    source = str(attrs.data_layout if hasattr(attrs, "data_layout") else attrs.layout)
    usual = "NC" + "DHW"[5 - x.rank :]
    image = relaid(x, source, usual)
    result = None if image is None else compute(image)
    return None if result is None else relaid(result, usual, str(getattr(attrs, "out_layout", "")) or source)


def _filters(attrs: Any, w: Value, leading: str) -> Value | None:
    return relaid(w, str(attrs.kernel_layout), leading + "DHW"[5 - w.rank :])


@reads("nn.conv1d", "nn.conv2d", "nn.conv3d")
def _conv(attrs: Any, x: Value, w: Value) -> Value | None:
    filters = _filters(attrs, w, "OI")
    if filters is None:
        return None
    convolve = partial(ops.conv, groups=attrs.groups, **_geometry(attrs, x.rank - 2))
    return _in_layout(attrs, x, lambda image: _summed(attrs, convolve, image, filters))


@reads("nn.conv1d_transpose", "nn.conv2d_transpose", "nn.conv3d_transpose")
def _conv_transpose(attrs: Any, x: Value, w: Value) -> Value | None:
    filters = _filters(attrs, w, "IO")
    if filters is None:
        return None
    geometry = _geometry(attrs, x.rank - 2)
    extras = zip(geometry["pads"], ints(attrs.output_padding), strict=True)
    geometry["pads"] = tuple((before, after - extra) for (before, after), extra in extras)
    convolve = partial(ops.conv_transpose, groups=attrs.groups, **geometry)
    return _in_layout(attrs, x, lambda image: _summed(attrs, convolve, image, filters))


def _pool(pool: Callable[..., Value], attrs: Any, x: Value) -> Value | None:
    params = _geometry(attrs, x.rank - 2) | {"kernel": ints(attrs.pool_size)}
    if pool is ops.avg_pool:
        params["count_pads"] = bool(attrs.count_include_pad)
    if attrs.ceil_mode:
        return None
    return _in_layout(attrs, x, lambda image: ops.narrowed(pool(ops.widened(image), **params), x.dtype))


for _rank in (1, 2, 3):
    READERS[f"nn.max_pool{_rank}d"] = partial(_pool, ops.max_pool)
    READERS[f"nn.avg_pool{_rank}d"] = partial(_pool, ops.avg_pool)


@reads("nn.global_avg_pool2d")
def _global_avg_pool(attrs: Any, x: Value) -> Value | None:
    return _in_layout(attrs, x, lambda image: ops.mean(image, (2, 3), keepdims=True))


@reads("image.resize2d")
def _resize(attrs: Any, x: Value) -> Value | None:
    mode = {"linear": "linear", "nearest_neighbor": "nearest"}.get(attrs.method)
    transform = str(attrs.coordinate_transformation_mode)
    rounding = "floor" if mode == "linear" else str(attrs.rounding_method)
    if mode is None or transform not in _TRANSFORMS or rounding not in _ROUNDINGS or x.dtype != FLOAT32:
        return None

    def resized(image: Value) -> Value | None:
        if not all(isinstance(size, int) for size in image.shape[2:]):
            return None
        return ops.resize2d(image, size=ints(attrs.size), mode=mode, transform=transform, rounding=rounding)

    return _in_layout(attrs, x, resized)


def _zero_point(zero: Value, dtype: DType) -> Value | None:
    """QNN's are int32."""
    fits = ops.is_byte(dtype) and zero.const is not None and np.array_equal(zero.const.astype(dtype), zero.const)
    return zero.astype(dtype) if fits else None


def _scaling(composite: Callable[..., Value], attrs: Any, x: Value, scale: Value, zero: Value | None) -> Value | None:
    if zero is None or scale.shape != zero.shape:
        return None
    return composite(x, scale, zero, axis=attrs.axis % x.rank if scale.rank else 0)


@reads("qnn.quantize")
def _quantize(attrs: Any, x: Value, scale: Value, zero: Value) -> Value | None:
    return _scaling(ops.quantize, attrs, x, scale, _zero_point(zero, np.dtype(str(attrs.out_dtype))))


@reads("qnn.dequantize")
def _dequantize(attrs: Any, x: Value, scale: Value, zero: Value) -> Value | None:
    is_plain = getattr(attrs, "out_dtype", "float32") == "float32"
    return _scaling(ops.dequantize, attrs, x, scale, _zero_point(zero, x.dtype)) if is_plain else None


@reads("qnn.dense")
def _integer_dense(_attrs: Any, x: Value, w: Value, *parameters: Value) -> Value | None:
    x_zero, w_zero = map(_zero_point, parameters, (x.dtype, w.dtype))
    return None if x_zero is None or w_zero is None else ops.integer_matmul(x, w.T, x_zero, w_zero)


@reads("qnn.conv2d")
def _integer_conv(attrs: Any, x: Value, w: Value, *parameters: Value) -> Value | None:
    x_zero, w_zero = map(_zero_point, parameters, (x.dtype, w.dtype))
    filters = _filters(attrs, w, "OI")
    if x_zero is None or w_zero is None or filters is None:
        return None
    geometry = _geometry(attrs, 2) | {"groups": attrs.groups}
    return _in_layout(attrs, x, lambda image: ops.integer_conv(image, filters, x_zero, w_zero, **geometry))

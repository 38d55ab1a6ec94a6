"""Matrix products, convolutions, pools and normalisations, as the operators that vendors' partitioners match."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relay

from relay_onnx.core import Value, dims
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT32
from relay_onnx.dialects.relay import elementwise
from relay_onnx.dialects.relay.expressions import Expr, constant, unfused
from relay_onnx.dialects.relay.rules import Site, emits, is_static

Ints = Sequence[int]
Pads = Sequence[Sequence[int]]


def _is_real(x: Value) -> bool:
    return x.dtype in (FLOAT32, FLOAT64)


def transposed(site: Site, matrix: Value) -> Expr:
    """The last two axes swapped, with no operator where that can be helped."""
    if matrix.const is not None:
        return constant(matrix.const.swapaxes(-1, -2), matrix.dtype)
    axes = (*range(matrix.rank - 2), matrix.rank - 1, matrix.rank - 2)
    if (node := site.maker(matrix, "transpose")) and node.params["axes"] == axes:
        return site.read(node.inputs[0])
    return relay.transpose(site.read(matrix), axes)


@emits("matmul")
def _matmul(site: Site, a: Value, b: Value) -> Expr:
    """`lowering` has left two matrices, the second of them static, or two batches of them."""
    if b.rank == 2:
        return relay.nn.dense(site.read(a), transposed(site, b), b.shape[1])
    if site.config.use_nt_batch_matmul:
        product = relay.nn.batch_matmul(site.read(a), transposed(site, b))
    else:
        product = relay.nn.batch_matmul(site.read(a), site.read(b), transpose_b=False)
    return product if is_static(a, b) else unfused(product)  # TVM loses track of open dims in what it fuses with this


@emits("add")
def _add(site: Site, a: Value, b: Value) -> Expr:
    for product, bias in ((a, b), (b, a)):
        is_layer = product.made_by("conv", "conv_transpose") or (product.made_by("matmul") and product.rank == 2)
        if is_layer and product.shape == site.shape and (vector := _along_channels(site, bias)) is not None:
            return relay.nn.bias_add(site.read(product), vector, axis=1)
    return elementwise.binary(site, a, b)


def _along_channels(site: Site, bias: Value) -> Expr | None:
    """The bias as a vector, if it varies along axis 1 of the result and no other."""
    channels = site.shape[1]
    per_channel = (channels, *[1] * (len(site.shape) - 2))
    if bias.shape not in (per_channel, (1, *per_channel)) or not isinstance(channels, int):
        return None
    if bias.const is not None:
        return constant(bias.const.reshape(channels), bias.dtype)
    if node := site.maker(bias, "reshape"):
        bias = node.inputs[0]
    return site.sizes.reshape(site.read(bias), bias.shape, (channels,))


def _padding(pads: Pads) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in pads]


def has_fixed_windows(x: Value, pads: Pads) -> bool:
    """TVM's schedules need every dim but the batch."""
    return 3 <= x.rank <= 5 and dims.is_static(x.shape[1:]) and all(map(dims.is_static, pads))


def conv_attributes(w: Value, *, groups: int, strides: Ints, pads: Pads, dilations: Ints) -> dict[str, Any]:
    shapes = {"channels": w.shape[0], "kernel_size": w.shape[2:]}
    return {"strides": strides, "padding": _padding(pads), "dilation": dilations, "groups": groups, **shapes}


def _is_plain_conv(x: Value, w: Value, *, groups: int, pads: Pads, **_: Any) -> bool:
    if not (_is_real(x) or x.dtype == INT32) or not is_static(w) or not has_fixed_windows(x, pads):
        return False
    # Only nn.conv2d has a shape function for an open batch, and nn.conv3d has no schedule for groups.
    return x.rank == 4 or (is_static(x) and (groups == 1 or x.rank == 3))


@emits("conv", when=_is_plain_conv)
def _conv(site: Site, x: Value, w: Value, **geometry: Any) -> Expr:
    return getattr(relay.nn, f"conv{x.rank - 2}d")(site.read(x), site.read(w), **conv_attributes(w, **geometry))


def _is_plain_transpose(x: Value, w: Value, *, groups: int, strides: Ints, pads: Pads, dilations: Ints) -> bool:
    if not (_is_real(x) and is_static(x, w) and has_fixed_windows(x, pads)) or groups != 1 or set(dilations) != {1}:
        return False
    axes = zip(pads, strides, w.shape[2:], strict=True)
    return all(0 <= before < taps and -stride < after < taps for (before, after), stride, taps in axes)  # type: ignore[operator]


@emits("conv_transpose", when=_is_plain_transpose)
def _conv_transpose(site: Site, x: Value, w: Value, *, pads: Pads, **geometry: Any) -> Expr:
    attributes = conv_attributes(w, pads=[(before, max(after, 0)) for before, after in pads], **geometry)
    attributes |= {"channels": w.shape[1], "output_padding": [max(-after, 0) for _, after in pads]}
    attributes["kernel_layout"] = "IO" + "DHW"[5 - x.rank :]
    return getattr(relay.nn, f"conv{x.rank - 2}d_transpose")(site.read(x), site.read(w), **attributes)


def _is_plain_pool(x: Value, *, kernel: Ints, pads: Pads, dilations: Ints, count_pads: bool = True, **_: Any) -> bool:
    has_shape_function = x.rank == 4 and set(dilations) == {1}  # TVM's ignores a dilation
    if not has_fixed_windows(x, pads) or not (has_shape_function or is_static(x)):
        return False
    # TVM counts the elements of a window as if it were dense, and had at least one.
    return count_pads or (
        set(dilations) == {1} and all(max(pair) < taps for pair, taps in zip(pads, kernel, strict=True))
    )


@emits("max_pool", when=lambda x, **params: (_is_real(x) or x.dtype.kind in "iu") and _is_plain_pool(x, **params))
def _max_pool(site: Site, x: Value, *, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints) -> Expr:
    return getattr(relay.nn, f"max_pool{x.rank - 2}d")(site.read(x), kernel, strides, dilations, _padding(pads))


@emits("avg_pool", when=lambda x, **params: _is_real(x) and _is_plain_pool(x, **params))
def _avg_pool(
    site: Site, x: Value, *, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints, count_pads: bool
) -> Expr:
    pool = getattr(relay.nn, f"avg_pool{x.rank - 2}d")
    return pool(site.read(x), kernel, strides, dilations, _padding(pads), count_include_pad=bool(count_pads))


@emits("softmax", "log_softmax", when=lambda x, axis: _is_real(x))
def _softmax(site: Site, x: Value, *, axis: int) -> Expr:
    return getattr(relay.nn, site.node.op.name)(site.read(x), axis)


def _is_plain_norm(x: Value, *vectors: Value, epsilon: float) -> bool:
    """Relay rounds epsilon to float32."""
    return _is_real(x) and is_static(*vectors) and (x.dtype == FLOAT32 or float(np.float32(epsilon)) == epsilon)


@emits("layer_norm", when=_is_plain_norm)
def _layer_norm(site: Site, *operands: Value, epsilon: float) -> Expr:
    return relay.nn.layer_norm(*map(site.read, operands), axis=-1, epsilon=epsilon)


@emits("batch_norm", when=_is_plain_norm)
def _batch_norm(site: Site, *operands: Value, epsilon: float) -> Expr:
    return relay.nn.batch_norm(*map(site.read, operands), axis=1, epsilon=epsilon)[0]


def _is_plain_resize(x: Value, *, size: tuple[int, int], mode: str, transform: str, rounding: str) -> bool:
    """Relay computes coordinates in another order, so it is used only where none can be near a tie."""
    if not isinstance(x.shape[1], int):
        return False
    axes = list(zip(x.shape[2:], size, strict=True))
    if mode == "linear":  # blending an unchanged axis would spread infinities along it
        return all(target not in (1, length) for length, target in axes)
    has_no_ties = (transform, rounding) == ("asymmetric", "floor") or (
        transform == "half_pixel" and "prefer" in rounding
    )
    return has_no_ties and all(target % length == 0 for length, target in axes)


@emits("resize2d", when=_is_plain_resize)
def _resize(site: Site, x: Value, *, size: tuple[int, int], mode: str, transform: str, rounding: str) -> Expr:
    method, rounding = ("linear", "") if mode == "linear" else ("nearest_neighbor", rounding)
    return relay.image.resize2d(
        site.read(x), size, method=method, coordinate_transformation_mode=transform, rounding_method=rounding
    )

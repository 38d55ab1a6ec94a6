"""Reading images at coordinates that the data gives, for GridSample, DeformConv and the region operators."""

from collections.abc import Sequence
from typing import NamedTuple

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import INT64

_FAR = 2.0**31


class Taps(NamedTuple):
    """The neighbours of each point along one image axis. The last axis of both tensors runs over them."""

    coordinates: Value
    """Whole numbers, as floats. Those outside the image read zero."""
    weights: Value


def bounded(coordinates: Value) -> Value:
    """Coordinates that convert to integers safely. Huge ones stay outside any image, and NaN joins them."""
    return ops.where(coordinates > -_FAR, ops.minimum(coordinates, _FAR), -_FAR)


def linear_taps(coordinates: Value) -> Taps:
    return Taps(*ops.Filter("linear").neighbours(bounded(coordinates)))


def channels_last(x: Value) -> Value:
    return ops.moveaxis(x, 1, -1)


def weighted_pixels(images: Value, image: Value, taps: Sequence[Taps]) -> Value:
    """Each neighbour of each point times its weight, as [*points, neighbours, channels].

    `images` has its channels last. `image` says which one each point is in, and broadcasts with the points.
    """
    positions = [image.reshape(*image.shape, *[1] * len(taps))]
    weight = ops.constant(1, images.dtype)
    is_inside = ops.constant(True)
    for axis, (coordinates, weights) in enumerate(taps):
        own: list[Dim] = [coordinates.shape[-1] if other == axis else 1 for other in range(len(taps))]
        position = coordinates.astype(INT64).reshape(*coordinates.shape[:-1], *own)
        positions.append(position)
        is_inside &= (position >= 0) & (position < images.shape[1 + axis])
        weight *= weights.astype(images.dtype).reshape(*weights.shape[:-1], *own)
    pixels = ops.where(is_inside[..., None], ops.index(images, positions), 0) * weight[..., None]
    *points, channels = pixels.shape
    return pixels.reshape(*points[: -len(taps)], dims.product(points[-len(taps) :]), channels)


def interpolate(images: Value, image: Value, taps: Sequence[Taps]) -> Value:
    """The value at each point, as [*points, channels]."""
    return ops.reduce("sum", weighted_pixels(images, image, taps), -2)

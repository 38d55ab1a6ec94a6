"""Resampling along axes: where each output element lies in the input, and how its neighbours there are blended."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim, Shape
from relay_onnx.core.dtypes import FLOAT32, INT64
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.checks import as_size
from relay_onnx.core.ops.elementwise import ceil, floor, minimum, where
from relay_onnx.core.ops.reductions import reduce
from relay_onnx.core.ops.shape import as_value, iota, take
from relay_onnx.core.primitive import composite

_UNROLLED_TAPS = 4
"""Up to this many neighbours are added one by one, which fuses better than a reduction."""


def source_coordinates(
    transform: str, length: Dim, size: Dim, scale: Value, region: tuple[Value, Value] | None = None
) -> Value:
    """The input coordinate of each of `size` outputs, in the dtype of `scale`, by a transformation of ONNX's Resize.

    The order of operations is onnxruntime's, so that a coordinate near a tie rounds to the same neighbour.
    """
    index = iota(size).astype(scale.dtype)
    has_several = as_value(size, INT64) > 1
    intervals = dims.maximum(size - 1, 1)
    centred = (index + 0.5) / scale
    match transform, region:
        case "half_pixel", _:
            return centred - 0.5
        case "pytorch_half_pixel", _:
            return where(has_several, centred - 0.5, 0)
        case "half_pixel_symmetric", _:
            return (1 - size / (scale * length)) * length / 2 + centred - 0.5
        case "tf_half_pixel_for_nn", _:
            return centred
        case "asymmetric", _:
            return index / scale
        case "align_corners", _:
            return index * (length - 1) / intervals
        case "tf_crop_and_resize", (start, end):
            spread = start * (length - 1) + index * (end - start) * (length - 1) / intervals
            return where(has_several, spread, 0.5 * (start + end) * (length - 1))
    raise ValueError(f"unknown coordinate transformation {transform!r}")


def nearest_position(coordinates: Value, rounding: str) -> Value:
    if rounding in ("floor", "ceil"):
        return (floor if rounding == "floor" else ceil)(coordinates).astype(INT64)
    is_tie_up = rounding == "round_prefer_ceil"
    return (floor(coordinates + 0.5) if is_tie_up else ceil(coordinates - 0.5)).astype(INT64)


@dataclass(frozen=True)
class Filter:
    """Linear or cubic interpolation."""

    mode: str
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def neighbours(self, coordinates: Value, squeeze: Value | None = None) -> tuple[Value, Value]:
        """The whole coordinates around each coordinate and their weights, along a new last axis.

        A `squeeze` below 1 widens the filter by its reciprocal.
        """
        radius: Dim = 1 if self.mode == "linear" else 2
        if squeeze is not None:
            radius = as_size(ceil(radius / squeeze), "the radius of an antialiasing filter")
        below = floor(coordinates)
        offsets = (iota(2 * radius) - (radius - 1)).astype(coordinates.dtype)
        distance = abs(offsets - (coordinates - below)[..., None])  # exact even where `below + 1` is not
        if squeeze is not None:
            distance = minimum(distance * squeeze, 1 if self.mode == "linear" else 2)
        return below[..., None] + offsets, 1 - distance if self.mode == "linear" else self._cubic(distance)

    def _cubic(self, t: Value) -> Value:
        """Keys' kernel, factored so that it is exactly zero at 1 and 2."""
        a = self.cubic_coefficient
        return (t - 1) * where(t <= 1, ((a + 2) * t - 1) * t - 1, a * (t - 2) * (t - 2))

    def resample(self, x: Value, axis: int, coordinates: Value, scale: Value) -> Value:
        """Interpolate one axis. Beyond its ends the edge repeats, unless `exclude_outside` is set."""
        around, weights = self.neighbours(coordinates, minimum(scale, 1) if self.antialias else None)
        if self.exclude_outside:
            weights = where((around >= 0) & (around < x.shape[axis]), weights, 0)
        if self.exclude_outside or self.antialias:
            weights = weights / reduce("sum", weights, 1, keepdims=True)
        positions = around.astype(INT64).T
        taps = around.shape[1]
        weights = weights.astype(x.dtype).T.reshape(taps, around.shape[0], *[1] * (x.rank - axis - 1))
        if not isinstance(taps, int) or taps > _UNROLLED_TAPS:
            return reduce("sum", take(x, positions, axis) * weights, axis)
        first, *others = (take(x, positions[tap], axis) * weights[tap] for tap in range(taps))
        return sum(others, first)


def resizing_order(shape: Shape, sizes: Mapping[int, Dim]) -> list[int]:
    """The last axis is read an element at a time, so it goes while the others are at their smallest."""

    def shrinks(axis: int) -> bool:
        """A picture of any size that gets a fixed one is presumed to."""
        return dims.le(sizes[axis], shape[axis]) or (isinstance(sizes[axis], int) and not isinstance(shape[axis], int))

    return sorted(sizes, key=lambda axis: (0, axis) if shrinks(axis) else (1, -axis))


def _resize2d_type(x: Value, *, size: tuple[int, int], **_: Any) -> TensorType:
    return TensorType((*x.shape[:2], *size), x.dtype)


@composite(_resize2d_type)
def resize2d(x: Value, *, size: tuple[int, int], mode: str, transform: str, rounding: str) -> Value:
    """Resize a float32 NCHW image whose height and width are static and positive, by the scales `size / x.shape[2:]`.

    `mode` is nearest or linear, and `transform` is half_pixel, asymmetric or align_corners. `rounding` matters only
    to nearest: floor, ceil, round_prefer_floor or round_prefer_ceil.
    """
    for axis in resizing_order(x.shape, {2: size[0], 3: size[1]}):
        target = size[axis - 2]
        if target != x.shape[axis]:
            scale = as_value(target, FLOAT32) / x.shape[axis]
            coordinates = source_coordinates(transform, x.shape[axis], target, scale)
            if mode == "nearest":
                x = take(x, nearest_position(coordinates, rounding), axis)
            else:
                x = Filter(mode).resample(x, axis, coordinates, scale)
    return x

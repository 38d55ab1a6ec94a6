"""Resize and its predecessor, Upsample."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relay_onnx.core import Dim, Value, dims, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64
from relay_onnx.errors import ModelError
from relay_onnx.importer import operands
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.registry import converter

_COMMON_TRANSFORMS = ("half_pixel", "asymmetric", "align_corners")
_RARE_TRANSFORMS = ("pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_REPEATING = (
    ("asymmetric", "floor"),
    ("asymmetric", "by_direction"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
)
"""With these, the nearest element of a whole scale is a quotient."""

_SIMPLE_DENOMINATOR = 256
"""A scale that is a fraction this simple multiplies an open dim symbolically."""


class _Target(NamedTuple):
    """What becomes of one axis."""

    axis: int
    size: Dim
    scale: Value
    region: tuple[Value, Value] | None


def _scalars(vector: Value, count: int, what: str) -> list[Value]:
    """The elements of a float vector. Those that a Concat took from constants stay constants."""
    ops.require_equal(vector.size, count, f"the length of {what} and what the resized axes need")
    if (node := vector.made_by("concat")) and vector.shape == (count,):
        return [scalar for part in node.inputs for scalar in part]
    return list(vector.reshape(count))


def _is_constant(value: Value, number: float) -> bool:
    return value.const is not None and bool((value.const == number).all())


def _scaled_size(length: Dim, scale: Value) -> Dim:
    """floor(length * scale), where the product is a float32: ten elements scaled by 0.7 are seven."""
    if scale.const is not None and (ratio := Fraction(scale.const.item())).denominator <= _SIMPLE_DENOMINATOR:
        return ops.as_size(length * ratio.numerator // ratio.denominator, "a resized dim")
    return ops.as_size(ops.floor(scale * length), "a resized dim")


def _ratio(size: Dim, length: Dim) -> Value:
    whole = size // length if length != 0 else 1
    if isinstance(whole, int) and whole > 0 and whole * length == size:
        return ops.constant(whole, FLOAT64)
    return ops.as_value(dims.maximum(size, 1), FLOAT64) / dims.maximum(length, 1)


def _fitted(lengths: Sequence[Dim], sizes: Sequence[Dim], policy: str) -> tuple[Sequence[Dim], list[Value]]:
    """The sizes and scales that a `keep_aspect_ratio_policy` makes of the requested sizes."""
    ratios = [_ratio(size, length) for size, length in zip(sizes, lengths, strict=True)]
    if one_of(policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller") == "stretch":
        return sizes, ratios
    scale = functools.reduce(ops.minimum if policy == "not_larger" else ops.maximum, ratios)
    rounded = [ops.as_size(ops.floor(scale.astype(FLOAT32) * length + 0.5), "a resized dim") for length in lengths]
    return rounded, [scale] * len(lengths)


def _targets(
    x: Value, axes: list[int], roi: Value | None, scales: Value | None, sizes: Value | None, policy: str
) -> list[_Target]:
    """The axes that may change."""
    lengths = [x.shape[axis] for axis in axes]
    count = len(axes)
    bounds = None if roi is None else _scalars(roi, 2 * count, "roi")
    regions = [(bounds[at], bounds[count + at]) if bounds else None for at in range(count)]
    results: Sequence[Dim]
    if scales is not None and sizes is None:
        factors = _scalars(scales.astype(FLOAT32), count, "scales")
        ops.check((scales > 0) & (scales < np.inf), "scales must be positive and finite")
        results = [
            _scaled_size(length, factor * (region[1] - region[0]).astype(FLOAT32) if region else factor)
            for length, factor, region in zip(lengths, factors, regions, strict=True)
        ]
    elif sizes is not None and scales is None:
        ops.require_equal(sizes.size, count, "the length of sizes and the number of resized axes")
        results, factors = _fitted(lengths, operands.sizes(sizes.reshape(count), "sizes"), policy)
        for length, size in zip(lengths, results, strict=True):
            ops.require(dims.maximum(dims.less(0, length), dims.equal(size, 0)), "an empty axis cannot be enlarged")
    else:
        raise ModelError("exactly one of scales and sizes must be given")
    return [target for target in map(_Target, axes, results, factors, regions) if not _is_constant(_keeps(target), 1)]


def _keeps(target: _Target) -> Value:
    """Whether the axis stays as it is."""
    keeps = ops.equal(target.scale, 1)
    return keeps & ops.equal(target.region[0], 0) & ops.equal(target.region[1], 1) if target.region else keeps


def _as_image(x: Value, targets: list[_Target], mode: str, transform: str, rounding: str) -> Value | None:
    """The same as one `resize2d`, if it is one."""
    size = tuple(next((t.size for t in targets if t.axis == axis), x.shape[axis]) for axis in range(x.rank))[2:]
    if x.rank != 4 or x.dtype != FLOAT32 or not targets or not dims.is_static(size + x.shape[2:]) or 0 in size:
        return None
    if transform == "pytorch_half_pixel" and 1 not in size:
        transform = "half_pixel"
    is_implied = all(
        axis >= 2 and _is_constant(ops.equal(scale.astype(FLOAT32), _ratio(size, x.shape[axis]).astype(FLOAT32)), 1)
        for axis, size, scale, _ in targets
    )
    if is_implied and mode != "cubic" and transform in _COMMON_TRANSFORMS:
        return ops.resize2d(x, size=size, mode=mode, transform=transform, rounding=rounding)
    return None


def _whole_scale(target: _Target) -> int | None:
    scale = target.scale.const
    return int(scale) if scale is not None and scale == int(scale) else None


def _resampled(
    x: Value, targets: list[_Target], blend: ops.Filter | None, transform: str, rounding: str, fill: float
) -> Value:
    """One axis after another, by the nearest element or a blend of several."""
    y = x if blend is None or x.dtype.kind == "f" else x.astype(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)
    real = FLOAT32 if blend is None else y.dtype
    outside = ops.constant(False)
    order = ops.resizing_order(x.shape, {target.axis: target.size for target in targets})
    for target in sorted(targets, key=lambda target: order.index(target.axis)):
        axis = target.axis
        size = target.size
        scale = target.scale.astype(real)
        region = target.region and (target.region[0].astype(real), target.region[1].astype(real))
        coordinates = ops.source_coordinates(transform, x.shape[axis], size, scale, region)
        # An axis that turns out at run time to keep its size, as the channels do, must not mix in a NaN beside it.
        keeps = _keeps(target)
        coordinates = ops.where(keeps, ops.iota(size).astype(real), coordinates)
        if region:
            is_inside = (coordinates >= 0) & (coordinates <= x.shape[axis] - 1)
            outside |= ~is_inside.reshape(size, *[1] * (x.rank - axis - 1))
        if blend:
            y = ops.where(keeps, ops.take(y, ops.iota(size), axis), blend.resample(y, axis, coordinates, scale))
        elif (transform, rounding) in _REPEATING and (count := _whole_scale(target)):
            y = ops.take(y, ops.iota(size) / count, axis)
        elif rounding == "by_direction":
            y = ops.take(y, ops.where(scale < 1, ops.ceil(coordinates), ops.floor(coordinates)), axis)
        else:
            y = ops.take(y, ops.nearest_position(coordinates, rounding), axis)
    if y.dtype != x.dtype:
        least, greatest = (float(bound) for bound in dtypes.extremes(x.dtype))
        greatest = float(np.nextafter(greatest, 0)) if x.dtype.itemsize == 8 else greatest  # it was rounded up
        y = ops.clip(ops.rint(y), low=least, high=greatest).astype(x.dtype)
    return y if _is_constant(outside, 0) else ops.where(outside, fill, y)


def _given(operand: Value | None) -> Value | None:
    """Opset 11 has empty tensors in place of omitted inputs, and exporters still write them."""
    return None if operand is None or operand.size == 0 else operand


@converter("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    mode: str,
    nearest_mode: str,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    one_of(mode, "mode", "nearest", "linear", "cubic")
    rounding = one_of(nearest_mode, "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    transform = coordinate_transformation_mode
    one_of(transform, "coordinate_transformation_mode", *_COMMON_TRANSFORMS, *_RARE_TRANSFORMS)
    axes = [ops.axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    if len(set(axes)) < len(axes):
        raise ModelError(f"the axes {axes} repeat")
    if transform != "tf_crop_and_resize":
        roi = None
    elif _given(roi) is None:
        roi = ops.constant([0] * len(axes) + [1] * len(axes), FLOAT32)
    targets = _targets(x, axes, roi, _given(scales), _given(sizes), keep_aspect_ratio_policy)
    if not antialias and (image := _as_image(x, targets, mode, transform, rounding)) is not None:
        return image
    blend = None if mode == "nearest" else ops.Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    return _resampled(x, targets, blend, transform, rounding, extrapolation_value)


@converter("Resize", until=11)
@converter("Upsample", since=7)
def upsample(x: Value, scales: Value, *, mode: str) -> Value:
    """These leave the nearest element unspecified. Runtimes round down when enlarging, and up when shrinking."""
    mode = one_of(mode, "mode", "nearest", "linear", "bilinear").removeprefix("bi")
    targets = _targets(x, list(range(x.rank)), None, scales, None, "stretch")
    enlarges = all(_is_constant(target.scale >= 1, 1) for target in targets)
    if enlarges and (image := _as_image(x, targets, mode, "asymmetric", "floor")) is not None:
        return image
    return _resampled(x, targets, None if mode == "nearest" else ops.Filter(mode), "asymmetric", "by_direction", 0)


@converter("Upsample", until=7)
def upsample_image(x: Value, *, mode: str, height_scale: float, width_scale: float) -> Value:
    return upsample(x, ops.constant([1, 1, height_scale, width_scale], FLOAT32), mode=mode)

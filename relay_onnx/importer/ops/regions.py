"""Pooling over regions of interest."""

from collections.abc import Callable

from relay_onnx.core import Dim, Value, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.geometry import per_axis
from relay_onnx.importer.ops.interpolation import Taps, bounded, channels_last, linear_taps, weighted_pixels
from relay_onnx.importer.registry import converter


def _checked(x: Value, rois: Value, columns: int, bins: list[int]) -> Value:
    if x.rank != 4 or rois.rank != 2:
        raise ModelError(
            f"the input must be a batch of images and rois a matrix, but they are {x.type} and {rois.type}"
        )
    if min(bins) < 1:
        raise ModelError(f"the output's height and width must be positive, but are {bins}")
    return ops.with_dim(rois, 1, columns, f"the columns of rois and {columns}")


def _image_indices(indices: Value, x: Value) -> Value:
    indices = indices.astype(INT64)
    ops.check((indices >= 0) & (indices < x.shape[0]), "a region's batch index is out of range")
    return indices


def _one_by_one(pool: Callable[[Value], Value], count: Dim) -> Value:
    """Stack `pool(region)`. A loop lets each region read as many points as it needs, not as many as the largest."""
    _, (pooled,) = ops.scan([], count, lambda region: ([], [pool(region)]))
    return pooled


def _bin_samples(start: Value, extent: Value, bins: int, sampling_ratio: int) -> tuple[Value, Value]:
    """Evenly spaced coordinates as [regions, bins, samples], and whether the regions have any."""
    step = (extent / bins)[:, None, None]
    wanted = ops.constant(sampling_ratio, step.dtype) if sampling_ratio > 0 else ops.ceil(step)
    count = ops.as_size(ops.maximum(bounded(wanted), 1), "the number of samples in a bin")
    within = (ops.iota(count).astype(step.dtype) + 0.5) * step / count
    return start[:, None, None] + ops.iota(bins, 1, 3).astype(step.dtype) * step + within, wanted > 0


@converter("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    one_of(mode, "mode", "avg", "max")
    one_of(coordinate_transformation_mode, "coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    is_centred = coordinate_transformation_mode == "half_pixel"
    bins = [output_height, output_width]
    corners = _checked(x, rois, 4, bins) * spatial_scale - (0.5 if is_centred else 0)
    images = channels_last(x)
    indices = _image_indices(batch_indices.reshape(rois.shape[0]), x)

    def pool(corners: Value, indices: Value) -> Value:
        """The points are [regions, rows, columns, samples down, samples across]."""
        taps = []
        for axis, size in enumerate(x.shape[2:]):
            start = corners[:, 1 - axis]
            extent = corners[:, 3 - axis] - start
            points, exists = _bin_samples(
                start, extent if is_centred else ops.maximum(extent, 1), bins[axis], sampling_ratio
            )
            around, weights = linear_taps(ops.minimum(ops.maximum(points, 0), size - 1))
            is_near = exists & (points >= -1) & (points <= size)
            around = ops.where(is_near[..., None], ops.minimum(around, size - 1), -1)
            taps.append(Taps(*(ops.expand_dims(v, [2 - axis, 4 - axis]) for v in (around, weights))))
        pixels = weighted_pixels(images, indices[:, None, None, None, None], taps)
        if mode == "max":  # of the weighted neighbours, not of their sums, as the standard's test data has it
            return ops.reduce("max", pixels, [3, 4, 5])
        return ops.reduce("sum", pixels, [3, 4, 5]) / (pixels.shape[3] * pixels.shape[4])

    if sampling_ratio > 0:
        return ops.moveaxis(pool(corners, indices), -1, 1)
    pooled = _one_by_one(lambda at: pool(ops.take(corners, at[None]), ops.take(indices, at[None]))[0], rois.shape[0])
    return ops.moveaxis(pooled, -1, 1)


def _bin_members(first: Value, last: Value, bins: int, size: Dim) -> tuple[Value, Value]:
    """The pixels of each bin as [bins, members], where a short bin repeats its last, and which bins are empty."""
    step = ops.maximum(last - first + 1, 1) / bins
    edges = ops.iota(bins + 1).astype(step.dtype) * step
    start, stop = (
        ops.minimum(ops.maximum(edge + first, 0), size).astype(INT64)[:, None]
        for edge in (ops.floor(edges[:-1]), ops.ceil(edges[1:]))
    )
    members = ops.as_size(ops.maximum(ops.reduce("max", stop - start), 1))
    return ops.minimum(start + ops.iota(members), stop - 1), (stop <= start)[:, 0]


@converter("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float) -> Value:
    bins = per_axis(pooled_shape, 1, 2, "pooled_shape")
    scaled = bounded(_checked(x, rois, 5, bins)[:, 1:] * spatial_scale)
    corners = ops.where(scaled < 0, ops.ceil(scaled - 0.5), ops.floor(scaled + 0.5))
    images = channels_last(x)
    indices = _image_indices(rois[:, 0], x)

    def pool(region: Value) -> Value:
        left, top, right, bottom = ops.take(corners, region)
        rows, no_rows = _bin_members(top, bottom, bins[0], x.shape[2])
        columns, no_columns = _bin_members(left, right, bins[1], x.shape[3])
        pixels = ops.index(images, [ops.take(indices, region), rows[:, None, :, None], columns[:, None]])
        return ops.where((no_rows[:, None] | no_columns)[..., None], 0, ops.reduce("max", pixels, [2, 3]))

    return ops.moveaxis(_one_by_one(pool, rois.shape[0]), -1, 1)

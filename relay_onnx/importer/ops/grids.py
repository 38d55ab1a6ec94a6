"""Sampling grids."""

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64
from relay_onnx.errors import ModelError
from relay_onnx.importer import operands
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.geometry import spatial_sizes
from relay_onnx.importer.ops.interpolation import Taps, bounded, channels_last, interpolate
from relay_onnx.importer.registry import converter


def _reflected(coordinates: Value, size: Dim, align_corners: int) -> Value:
    """Mirrored into the image, about the centres of its outermost pixels or about their outer edges."""
    margin, period = (0, dims.maximum(2 * size - 2, 1)) if align_corners else (0.5, 2 * size)
    phase = ops.rem(abs(coordinates + margin), period)
    return ops.minimum(phase, period - phase) - margin


def _taps(normalized: Value, size: Dim, mode: str, padding_mode: str, align_corners: int) -> Taps:
    shifted = ops.where(ops.isnan(normalized), -1, normalized) + 1
    coordinates = bounded(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2)
    if mode == "nearest":
        around = ops.rint(coordinates)[..., None]
        weights = ops.constant([1], coordinates.dtype)
    else:
        around, weights = ops.Filter(mode).neighbours(coordinates)
    if padding_mode == "reflection":
        around = _reflected(around, size, align_corners)
    return Taps(around if padding_mode == "zeros" else ops.minimum(ops.maximum(around, 0), size - 1), weights)


@converter("GridSample")
def grid_sample(x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str) -> Value:
    mode = one_of(mode, "mode", "nearest", "linear", "cubic", "bilinear", "bicubic").removeprefix("bi")
    one_of(padding_mode, "padding_mode", "zeros", "border", "reflection")
    sizes = spatial_sizes(x)
    if grid.rank != x.rank:
        raise ModelError(f"the grid {grid.type} must have the rank of the input {x.type}")
    grid = ops.with_dim(grid, 0, x.shape[0], "the batch sizes of the grid and of the input")
    grid = ops.with_dim(grid, -1, len(sizes), "the last dim of the grid and the number of spatial axes")
    taps = [_taps(grid[..., -1 - axis], size, mode, padding_mode, align_corners) for axis, size in enumerate(sizes)]
    is_exact = x.dtype.kind == "f" or (mode == "nearest" and x.dtype.kind != "b")
    images = channels_last(x if is_exact else x.astype(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64))
    return ops.moveaxis(interpolate(images, ops.iota(x.shape[0], 0, x.rank - 1), taps), -1, 1).astype(x.dtype)


@converter("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int) -> Value:
    batch, _channels, *lengths = operands.sizes(size, "size")
    rank = len(lengths)
    theta = ops.with_shape(theta, (batch, rank, rank + 1), "theta and what size implies")
    columns = theta.reshape(batch, *[1] * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, length in enumerate(lengths):
        doubled = (2 * ops.iota(length, 1 + axis, rank + 2) + (0 if align_corners else 1)).astype(theta.dtype)
        steps = doubled / (dims.maximum(length - 1, 1) if align_corners else length) - 1
        grid += columns[..., rank - 1 - axis] * steps
    return grid

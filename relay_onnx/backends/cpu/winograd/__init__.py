"""3x3 convolutions by Winograd's minimal filtering, F(4x4, 3x3) and F(2x2, 3x3).

Tiles of the image are transformed, multiplied by the transformed weights in one matrix product for each position of a
tile, and transformed back. That takes a quarter, or four ninths, of the multiplications.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu.gemm import gemm
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import Planner
from relay_onnx.backends.cpu.tiles import as_words, pack, paired_rows
from relay_onnx.backends.cpu.winograd.kernels import FROM_TILES, IN_BLOCKS, TO_TILES, Tiling
from relay_onnx.core import Shape, Value, dims, ops
from relay_onnx.core.dtypes import UINT16
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.fusion import estimate

_MIN_CHANNELS = 32
"""With fewer, the transforms cost more than the product saves."""

_MIN_TILES = 16
"""With fewer, reading the larger weights takes longer than the multiplications that they save."""

_MANY_TILES = 96
"""From so many on, threads can share out blocks of tiles, and transformed images would not stay in the cache."""

_MIN_CHANNELS_IN_BLOCKS = 16
_BLOCK_TILES = 12
_LEAST_BLOCK_TILES = 9
"""With fewer, each block would wait for the weights."""

_MOST_BLOCK_BYTES = 384 << 10
"""On the stack."""

_MOST_BLOCK_WEIGHTS = 1 << 20

_LEAST_ROUNDED_CHANNELS = 64
_MOST_ROUNDED_TILES = 256

_STAGES_KNOBS = {"order", "blocks", "prefetch"}
"""A tuning record that sets one of these asks for the stages apart."""

_MOST_PRODUCTS = 7
"""For each pixel, where the direct kernel has 9. Tiles that are mostly outside the image take more."""

_MOST_OPEN_DILATION = 6
"""With more, an image of open size may well be smaller than one set of interleaved tiles."""

_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def _typical(shape: Shape) -> tuple[int, ...]:
    """An image of open size is taken to be some hundreds of pixels across, and alone in its batch."""
    batch = shape[0] if isinstance(shape[0], int) else 1
    return (batch, *(length if isinstance(length, int) else 4 * estimate(length) for length in shape[1:3]))


def _typical_tiles(shape: Shape, size: int, dilations: Sequence[int]) -> int:
    return estimate(dims.product(Tiling(_typical(shape), size, dilations).grid))


def _has_many_tiles(shape: Shape) -> bool:
    return _typical_tiles(shape, 4, (1, 1)) >= _MANY_TILES


def gains_by_bfloat16(w: Value, shape: Shape) -> bool:
    """In float32, the larger tiles save nearly as much, and on a large image their blocks stay in the cache."""
    is_deep = dims.le(_LEAST_ROUNDED_CHANNELS, dims.minimum(*w.shape[:2]))
    return not _has_many_tiles(shape) or (is_deep and _typical_tiles(shape, 4, (1, 1)) <= _MOST_ROUNDED_TILES)


def tile_size(w: Value, shape: Shape, knobs: Knobs, *, strides: Any, dilations: Any, **_: Any) -> int:
    """The edge of an output tile, or 0 for the direct kernel."""
    if w.const is None or w.shape[2:] != (3, 3) or set(strides) != {1}:
        return 0

    def gains(size: int) -> bool:
        tiles = _typical_tiles(shape, size, dilations)
        return tiles >= _MIN_TILES and tiles * (size + 2) ** 2 < _MOST_PRODUCTS * math.prod(_typical(shape))

    has_channels = min(w.const.shape[:2]) >= (_MIN_CHANNELS_IN_BLOCKS if _has_many_tiles(shape) else _MIN_CHANNELS)
    is_predictable = dims.is_static(shape[1:3]) or max(dilations) <= _MOST_OPEN_DILATION
    usual = next(filter(gains, (4, 2)), 0) if has_channels and is_predictable else 0
    return knobs.choose("winograd", usual, (4, 2, 0))


def convolve(
    x: Value, w: Value, shape: Shape, planner: Planner, size: int, *, dilations: Any, pads: Any, **_: Any
) -> Value:
    """x and `shape` are channels-last."""
    tiling = Tiling(shape, size, dilations, pads)
    weights = _transformed_weights(w, size)
    (positions, channels, outputs) = weights.shape
    tile = planner.tile(dims.product(tiling.grid), outputs)
    tile_bytes = 4 * positions * (channels + tile.columns)
    blocks = (math.ceil(_BLOCK_TILES / tile.rows) * tile.rows, tile.rows)
    block = next((tiles for tiles in blocks if dims.le(tiles * tile_bytes, _MOST_BLOCK_BYTES)), 0)
    gains = _has_many_tiles(shape) and block >= _LEAST_BLOCK_TILES and dims.le(weights.size, _MOST_BLOCK_WEIGHTS)
    if not (block and planner.knobs.switch("in_blocks", gains and _STAGES_KNOBS.isdisjoint(planner.knobs.wanted))):
        return _in_stages(x, tiling, lambda tiles: gemm(tiles, weights, planner))
    with folding_everything():
        panels = pack(weights, planner.storage.panel_width(tile, weights))
    return IN_BLOCKS(x, panels, shape=shape, tile=tile, block=block, **tiling.params)


def _transformed_weights(w: Value, size: int) -> Value:
    """[position in a tile, channels, outputs]"""
    assert w.const is not None
    (outputs, channels) = w.const.shape[:2]
    both_axes = np.kron(_WEIGHT_TRANSFORMS[size], _WEIGHT_TRANSFORMS[size]).astype(w.dtype)
    return ops.constant((both_axes @ w.const.transpose(2, 3, 1, 0).reshape(9, -1)).reshape(-1, channels, outputs))


def convolve_bfloat16(
    x: Value, w: Value, shape: Shape, planner: Planner, *, dilations: Any, pads: Any, **_: Any
) -> Value:
    """Both are bfloat16s, with an even number of channels. Only the smaller tiles bear the rounding."""
    with folding_everything():
        weights = paired_rows(ops.to_bfloat16(_transformed_weights(ops.from_half(w), 2)))

    def multiply(tiles: Value) -> Value:
        rounded = ops.to_bfloat16(tiles.transpose(1, 0, 2))
        return gemm(as_words(rounded, -1, UINT16).transpose(1, 0, 2), weights, planner, Factors.BFLOAT16)

    return _in_stages(x, Tiling(shape, 2, dilations, pads), multiply)


def _in_stages(x: Value, tiling: Tiling, multiply: Callable[[Value], Value]) -> Value:
    """`multiply` takes [position in a tile, tiles, channels]."""
    places = (*tiling.grid, tiling.edge, tiling.edge)
    tiles = TO_TILES(x, shape=(*places, x.shape[-1]), **tiling.params)
    products = multiply(tiles.reshape(dims.product(tiling.grid), tiling.edge**2, x.shape[-1]).transpose(1, 0, 2))
    products = products.transpose(1, 0, 2).reshape(*places, tiling.shape[-1])
    return FROM_TILES(products, shape=tiling.shape, **tiling.params)

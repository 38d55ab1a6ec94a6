"""Quantisation in each of the forms that quantisers write."""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tests.fuzz.draft import require
from tests.fuzz.motifs import windows


class _Grid(NamedTuple):
    scale: np.ndarray
    zero: np.ndarray


def _grid(g, peak, dtype):
    """One that holds most of the range. The peak is rounded, so that its last bits do not decide the graph."""
    scale = 2.0 ** math.ceil(math.log2(peak)) / g.rng.uniform(100, 300)
    return _Grid(np.float32(scale), dtype(g.pick([0, 0, -20, 9]) + (128 if dtype is np.uint8 else 0)))


def _quantised(g, x, dtypes=(np.uint8, np.int8)):
    require(x.dtype == np.float32)
    grid = _grid(g, x.peak, g.pick(dtypes))
    return g.op("QuantizeLinear", x, *grid), grid


def _weights(g, shape, depth, dtype, channels=()):
    """Signed ones have seven bits, because with eight onnxruntime saturates on AVX2."""
    require(math.prod(shape) <= g.largest_size)
    integers = g.rng.integers(*((0, 256) if dtype is np.uint8 else (-64, 64)), shape).astype(dtype)
    scale = np.float32(g.rng.uniform(0.5, 1.5, channels) / (50 * math.sqrt(depth)))
    return integers, _Grid(scale, np.full(channels, g.between(120, 135) if dtype is np.uint8 else 0, dtype))


def _filters(g, x, dtype, is_per_channel=False):
    """Weights, their grid, and the attributes of their convolution."""
    attributes = windows.geometry(g, x)
    attributes["group"] = g.pick([1, 1, 1, x.fixed(1), *[2] * (x.fixed(1) % 2 == 0)])
    outputs = g.width(x, 1) if attributes["group"] == 1 else x.fixed(1)
    shape = (outputs, x.fixed(1) // attributes["group"], *attributes["kernel_shape"])
    return *_weights(g, shape, math.prod(shape[1:]), dtype, shape[:is_per_channel]), attributes


def _matrix(g, x, dtype, is_per_channel=False):
    depth = x.fixed(-1)
    width = g.width(x, -1)
    require(x.rank >= 2 and depth <= 30_000)  # a deeper sum could overflow
    return _weights(g, (depth, width), depth, dtype, (width,)[:is_per_channel])


def round_trip(g, x):
    stored, grid = _quantised(g, x)
    if x.rank == 4 and g.chance(0.3):
        stored = g.op("MaxPool", stored, **windows.geometry(g, x, is_pool=True))
    elif g.chance(0.3):
        stored = g.op("Transpose", stored, perm=g.shuffled(*range(x.rank)))
    return g.op("DequantizeLinear", stored, *grid)


def round_trip_per_channel(g, x):
    require(x.dtype == np.float32)
    axis = g.between(0, x.rank - 1)
    scale, zero = _grid(g, x.peak, g.pick([np.uint8, np.int8]))
    grid = np.float32(scale * g.rng.uniform(1, 2, x.fixed(axis))), np.full(x.fixed(axis), zero)
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *grid, axis=axis), *grid, axis=axis)


def dequantised_product(g, x):
    real = round_trip(g, x)
    dtype = g.pick([np.uint8, np.int8])
    if x.rank >= 3 and g.chance(0.6):
        w, grid, attributes = _filters(g, real, dtype, g.chance(0.5))
        return g.op("Conv", real, g.op("DequantizeLinear", w, *grid, axis=0), g.normal(len(w)), **attributes)
    w, grid = _matrix(g, real, dtype, g.chance(0.5))
    return g.op("MatMul", real, g.op("DequantizeLinear", w, *grid, axis=1))


def integer_product(g, x):
    """As dynamic quantisation writes it, or with a grid that is known."""
    require(x.dtype == np.float32)
    if g.chance(0.6):
        stored, scale, zero = g.op("DynamicQuantizeLinear", x, results=3)
    else:
        stored, (scale, zero) = _quantised(g, x, [np.uint8])
    if x.rank >= 3 and g.chance(0.5):
        w, grid, attributes = _filters(g, x, np.uint8)
        product = g.op("ConvInteger", stored, w, zero, grid.zero, **attributes)
    else:
        w, grid = _matrix(g, x, g.pick([np.uint8, np.int8]), g.chance(0.3))
        product = g.op("MatMulInteger", stored, w, zero, grid.zero)
    return g.op("Mul", g.op("Cast", product, to=TensorProto.FLOAT), g.op("Mul", scale, grid.scale))


def linear_operator(g, x):
    stored, grid = _quantised(g, x)
    dtype = type(grid.zero)
    weight_type = g.pick([dtype, np.int8])
    result = _grid(g, x.peak, dtype)
    if x.rank >= 3 and g.chance(0.6):
        w, w_grid, attributes = _filters(g, x, weight_type, g.chance(0.5))
        bias = g.rng.integers(-2000, 2000, len(w)).astype(np.int32)
        y = g.op("QLinearConv", stored, *grid, w, *w_grid, *result, bias, **attributes)
    else:
        w, w_grid = _matrix(g, x, weight_type)
        y = g.op("QLinearMatMul", stored, *grid, w, *w_grid, *result)
    return g.op("DequantizeLinear", y, *result)


SHARE = 0.6
MOTIFS = {round_trip: 3, round_trip_per_channel: 1, dequantised_product: 4, integer_product: 5, linear_operator: 3}

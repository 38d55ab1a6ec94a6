"""Random numbers without state: each is a hash of a key and of its own position."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import ml_dtypes
import numpy as np

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, UINT64, DType
from relay_onnx.core.graph import Value
from relay_onnx.core.ops.control import ENTROPY
from relay_onnx.core.ops.elementwise import cos, log, sqrt
from relay_onnx.core.ops.shape import constant, iota

_iterations: ContextVar[tuple[Value, ...]] = ContextVar("iterations", default=())


@contextlib.contextmanager
def iterating(count: Value) -> Iterator[None]:
    """Make the keys that are built within depend on a loop's counter, so that each iteration draws anew."""
    token = _iterations.set((*_iterations.get(), count))
    try:
        yield
    finally:
        _iterations.reset(token)


def _draw(key: Value, positions: Value) -> Value:
    """The numbers at the given positions of the SplitMix64 sequence that starts from the key."""
    bits = key + (positions.astype(UINT64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def new_key(seed: float | None) -> Value:
    """Equal seeds give equal keys. Without a seed, every key is different."""
    key = ENTROPY() if seed is None else _draw(constant(np.float64(seed).view(UINT64)), constant(0))
    for count in _iterations.get():
        key = _draw(key, count)
    return key


def uniform(key: Value, shape: Sequence[Dim], dtype: DType) -> Value:
    """Numbers in [0, 1) that `dtype` holds exactly, so that none rounds up to 1. A half type gives float32."""
    digits = int(ml_dtypes.finfo(dtype).nmant) + 1
    whole = _draw(key, iota(dims.product(shape))) >> (64 - digits)
    return (whole.astype(FLOAT64 if dtype == FLOAT64 else FLOAT32) * 2.0**-digits).reshape(*shape)


def normal(key: Value, shape: Sequence[Dim], dtype: DType) -> Value:
    """Standard normal numbers, by the Box-Muller transform. A half type gives float32."""
    radius, angle = uniform(key, (2, *shape), FLOAT64 if dtype == FLOAT64 else FLOAT32)
    return sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle)

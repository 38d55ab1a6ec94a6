"""Random numbers without state: each is a hash of a key and of its own position.

Words of 32 bits are held in int64 and multiplied by less than 2**31, because TVM promises LLVM that wide arithmetic
never overflows, even if it is unsigned.
"""

import contextlib
import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import ml_dtypes

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64, DType
from relay_onnx.core.graph import Value
from relay_onnx.core.ops.control import ENTROPY
from relay_onnx.core.ops.elementwise import cos, log, sqrt
from relay_onnx.core.ops.shape import constant, iota

Words = TypeVar("Words", bound=Any)

_WORD = 2**32 - 1

_FAR = 0x9E3779B9
"""Its multiples are far apart as words, which keeps the counters of nested loops from cancelling."""

_iterations: ContextVar[tuple[Value, ...]] = ContextVar("iterations", default=())


@contextlib.contextmanager
def iterating(count: Value) -> Iterator[None]:
    """Make the keys that are built within depend on a loop's counter, so that each iteration draws anew."""
    token = _iterations.set((*_iterations.get(), count))
    try:
        yield
    finally:
        _iterations.reset(token)


class Key(NamedTuple):
    """Two scalar words."""

    inner: Value
    outer: Value


def mix(word: Words) -> Words:
    """A permutation of the words in which each bit of the result depends on all the bits given."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    mixed: Words = word ^ (word >> 15)
    return mixed


def _words(key: Key, count: Dim) -> Value:
    positions = iota(count)
    return mix(mix((positions & _WORD) ^ key.inner) ^ (positions >> 32) ^ key.outer)


def new_key(seed: float | None) -> Key:
    """Equal seeds give equal keys. Without a seed, every key is different."""
    if seed is None:
        bits = ENTROPY()
    else:
        bits = constant(int.from_bytes(hashlib.sha256(struct.pack("<d", seed)).digest()[:8], "little"), UINT64)
    inner, outer = ((word & _WORD).astype(INT64) for word in (bits, bits ^ (bits >> 32)))
    for depth, count in enumerate(_iterations.get()):
        outer ^= mix((count + depth * _FAR) & _WORD)
    return Key(inner, outer)


def uniform(key: Key, shape: Sequence[Dim], dtype: DType) -> Value:
    """Numbers in [0, 1) that `dtype` holds exactly, so that none rounds up to 1. A half type gives float32."""
    digits = int(ml_dtypes.finfo(dtype).nmant) + 1
    count = dims.product(shape)
    if dtype == FLOAT64:
        pairs = _words(key, 2 * count).reshape(count, 2)
        whole = (pairs[:, 0] << (digits - 32) | pairs[:, 1] >> (64 - digits)).astype(FLOAT64)
    else:
        whole = (_words(key, count) >> (32 - digits)).astype(FLOAT32)
    return (whole * 2.0**-digits).reshape(*shape)


def normal(key: Key, shape: Sequence[Dim], dtype: DType) -> Value:
    """Standard normal numbers, by the Box-Muller transform. A half type gives float32."""
    radius, angle = uniform(key, (2, *shape), FLOAT64 if dtype == FLOAT64 else FLOAT32)
    return sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle)

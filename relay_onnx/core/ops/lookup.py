"""Finding numbers and strings among constant keys, by a perfect hash that is made when compiling."""

import functools
import itertools
from typing import Any

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import FLOAT64, INT32, INT64, STRING, Array
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import bitcast, equal, isnan, where
from relay_onnx.core.ops.random import mix
from relay_onnx.core.ops.shape import constant, full, take
from relay_onnx.core.ops.strings import WORD_BYTES, Integers, as_strings, fold_words, length_of, word_at
from relay_onnx.core.primitive import composite, known
from relay_onnx.errors import ModelError

_HALF = 2**32 - 1


def hash_step(state: Integers, word: Any) -> Integers:
    """The factors have 30 bits, so nothing overflows."""
    both = state ^ word
    total = (both & _HALF) * 0x2C1B3C6D + ((both >> 32) & _HALF) * 0x297A2D39
    result: Integers = total ^ (total >> 31)
    return result


@composite(lambda data, spans, seed: TensorType(spans.shape, INT64))
def hash_spans(data: Value, spans: Value, *, seed: int) -> Value:
    """For each of a vector of strings, `hash_step` over the seed, its length and its words."""
    initial = hash_step(length_of(spans), seed)
    return fold_words(spans, initial, lambda state, place: hash_step(state, word_at(data, spans, place)))


def _hash_of(key: bytes, seed: int) -> int:
    words = (int.from_bytes(key[place : place + WORD_BYTES], "little") for place in range(0, len(key), WORD_BYTES))
    return functools.reduce(hash_step, words, hash_step(len(key), seed))


def place_among(x: Value, keys: Array) -> Value:
    """For each element, the last place at which a vector of keys has it, or -1. NaN finds NaN."""
    if (x.dtype == STRING) != (keys.dtype == STRING):
        raise ModelError(f"its keys are {'strings' if keys.dtype == STRING else 'numbers'}, and its input is {x.type}")
    if keys.size == 0:
        return full(x.shape, -1, INT64)
    table = known(keys, keys.dtype)
    if x.dtype == STRING:
        return _place_among_strings(x, table)
    if dtypes.is_float(x.dtype) or dtypes.is_float(keys.dtype):
        x = _canonical_bits(x)
        table = _canonical_bits(table)
    x = x.astype(INT64)
    table = table.astype(INT64)
    assert table.const is not None
    place = _only_candidate(x, table.const)
    return where(equal(take(table, place), x), place, -1)


def _canonical_bits(x: Value) -> Value:
    x = x.astype(FLOAT64)
    return where(isnan(x), -1, where(equal(x, 0), 0, bitcast(x, INT64)))


def _place_among_strings(x: Value, table: Value) -> Value:
    assert table.const is not None
    if x.const is not None:
        places = {key: place for place, key in enumerate(table.const)}
        return constant(np.array([places.get(text, -1) for text in x.const.flat], INT64).reshape(x.const.shape))
    encoded = [key.encode() for key in table.const]
    for seed in map(mix, itertools.count(1)):
        hashes = [_hash_of(key, seed) for key in encoded]
        if len(set(hashes)) == len(set(encoded)):
            break
    x = as_strings(x)
    place = _only_candidate(hash_spans(x.data, x.spans.reshape(x.size), seed=seed), np.array(hashes, INT64))
    return where(equal(take(table, place), x.reshape(x.size)), place, -1).reshape(*x.shape)


def _slot(key: Integers, seed: Any, count: int) -> Integers:
    slot: Integers = mix(mix((key & _HALF) ^ seed) ^ ((key >> 32) & _HALF)) & (count - 1)
    return slot


def _only_candidate(x: Value, keys: Array) -> Value:
    """The last place of each element that is a key, and any place for the others.

    A first hash picks a bucket of about one key. Each bucket has a seed, with which a second one never collides.
    """
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    seeds = np.zeros(1 << (len(distinct) - 1).bit_length(), INT32)
    owners = np.full(2 * len(seeds), -1)
    buckets = _slot(distinct, 0, len(seeds))
    waiting = np.arange(len(distinct))
    random = np.random.default_rng(0)
    while waiting.size:
        seed = int(random.integers(2**31))
        slots = _slot(distinct[waiting], seed, len(owners))
        _, sharing, counts = np.unique(slots, return_inverse=True, return_counts=True)
        collides = (counts[sharing] > 1) | (owners[slots] >= 0)
        is_placed = ~np.isin(buckets[waiting], buckets[waiting[collides]])
        owners[slots[is_placed]] = waiting[is_placed]
        seeds[buckets[waiting[is_placed]]] = seed
        waiting = waiting[~is_placed]
    places = (len(keys) - 1 - from_end[owners]).astype(INT32)
    own_seed = take(constant(seeds), _slot(x, 0, len(seeds))).astype(INT64)
    return take(constant(places), _slot(x, own_seed, len(places))).astype(INT64)

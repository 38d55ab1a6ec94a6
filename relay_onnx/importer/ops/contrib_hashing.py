"""MurmurHash3's 32-bit variant, by which scikit-learn's FeatureHasher picks its columns."""

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import INT32, INT64, STRING, UINT32, UINT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import converter


def _rotated(x: Value, bits: int) -> Value:
    return x << bits | x >> (32 - bits)


def _scrambled(word: Value) -> Value:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def _absorbed(state: Value, word: Value) -> Value:
    return _rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64


def _of_numbers(x: Value, state: Value) -> Value:
    if x.dtype.itemsize not in (4, 8):
        raise ModelError(f"it hashes strings, and numbers of 32 or 64 bits, not {x.dtype.name}")
    bits = ops.bitcast(x, UINT32 if x.dtype.itemsize == 4 else UINT64)
    for shift in range(0, 8 * x.dtype.itemsize, 32):
        state = _absorbed(state, (bits >> shift).astype(UINT32))
    return state ^ x.dtype.itemsize


def _of_strings(x: ops.Strings, state: Value) -> Value:
    def step(index: Value, state: Value) -> tuple[bool, list[Value], list[Value]]:
        places = 4 * index + ops.iota(4, 0, 1 + x.rank)
        present = ops.where(places < x.lengths, ops.take(x.data, x.starts + places).astype(INT64), 0)
        word = ops.reduce("sum", present << 8 * ops.iota(4, 0, 1 + x.rank), 0).astype(UINT32)
        # Past a string's end the word is 0, which changes nothing.
        return True, [ops.where(4 * index + 4 <= x.lengths, _absorbed(state, word), state ^ _scrambled(word))], []

    (state,), _ = ops.loop((ops.greatest(x.lengths) + 3) / 4, [state], step)
    return state ^ x.lengths.astype(UINT32)


@converter("MurmurHash3", domain="com.microsoft", widen=False)
def murmur_hash(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    state = ops.full(x.shape, seed % 2**32, UINT32)
    state = _of_strings(ops.as_strings(x), state) if x.dtype == STRING else _of_numbers(x, state)
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    state ^= state >> 16
    return state if positive else state.astype(INT32)

"""Pack and Unpack: small codes laid end to end in bytes or words."""

import math

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import UINT8, UINT32, UINT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of


def _to_digits(numbers: Value, base: int, length: int) -> Value:
    """Each number along the last axis as `length` digits, least significant first."""
    if length == 1:
        return numbers
    if base.bit_count() == 1:
        digits = (numbers[..., None] >> ops.iota(length).astype(UINT64) * (base.bit_length() - 1)) & (base - 1)
    else:
        digits = ops.rem(numbers[..., None] / _powers(base, length), base)
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * length)


def _from_digits(digits: Value, base: int, length: int, count: Dim) -> Value:
    """`count` numbers of `length` digits each. Missing digits are zero, and spare ones are dropped."""
    groups = ops.shifted(digits, digits.rank - 1, 0, count * length).reshape(*digits.shape[:-1], count, length)
    return ops.reduce("sum", groups * _powers(base, length), -1)


def _powers(base: int, length: int) -> Value:
    return ops.constant([base**place for place in range(length)], UINT64)


def _regrouped(fields: Value, old_bits: int, new_bits: int, count: Dim) -> Value:
    """The same stream of bits, cut into `count` fields of another width."""
    unit = math.gcd(old_bits, new_bits)
    return _from_digits(_to_digits(fields, 2**unit, old_bits // unit), 2**unit, new_bits // unit, count)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and 1 <= bits <= 8 and radix is None and group_size is None:
        return 2**bits, 1, bits
    if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size * math.log2(radix) < 63:
        return radix, group_size, (radix**group_size - 1).bit_length()
    raise ModelError("give either bits from 1 to 8, or a radix from 2 to 256 and a group_size whose power fits int64")


@converter("Pack")
def pack(
    x: Value,
    *,
    axis: int,
    output_type: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    word = dtype_of(output_type)
    if x.dtype != UINT8 or word not in (UINT8, UINT32):
        raise ModelError(f"uint8 can be packed into uint8 or uint32, but not {x.dtype.name} into {word.name}")
    codes = ops.moveaxis(x, axis, -1).astype(UINT64)
    groups = _from_digits(codes, radix, group_size, dims.ceildiv(codes.shape[-1], group_size))
    words = _regrouped(groups, width, 8 * word.itemsize, dims.ceildiv(groups.shape[-1] * width, 8 * word.itemsize))
    return ops.moveaxis(words.astype(word), -1, axis)


@converter("Unpack")
def unpack(
    x: Value,
    count: Value,
    *,
    axis: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    if x.dtype not in (UINT8, UINT32):
        raise ModelError(f"packed words are uint8 or uint32, not {x.dtype.name}")
    length = ops.as_size(count, "the count")
    word_bits = 8 * x.dtype.itemsize
    group_count = dims.ceildiv(length, group_size)
    words = ops.moveaxis(x, axis, -1).astype(UINT64)
    ops.require_equal(words.shape[-1], dims.ceildiv(group_count * width, word_bits), "the words given and needed")
    codes = _to_digits(_regrouped(words, word_bits, width, group_count), radix, group_size)
    return ops.moveaxis(ops.window(codes, -1, 0, length).astype(UINT8), -1, axis)

"""Tensors of strings, which are plain tensors of bytes and of spans as soon as they are not constant.

A span is an int64 with the place of a string's first byte in its upper half, and its length in the lower. So what
only moves elements moves the spans, and leaves the bytes alone. 0 is an empty string.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from relay_onnx import strings
from relay_onnx.core import dims
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import BOOL, INT64, STRING, UINT8
from relay_onnx.core.graph import Operand, TensorType, Value
from relay_onnx.core.ops.checks import as_size, check, require
from relay_onnx.core.ops.control import cond
from relay_onnx.core.ops.elementwise import CAST, ELEMENTWISE, WHERE, equal, maximum, minimum, where
from relay_onnx.core.ops.indexing import SCATTER, index_update
from relay_onnx.core.ops.loops import loop, scan
from relay_onnx.core.ops.reductions import ARGSORT, argsort, cumulative, reduce
from relay_onnx.core.ops.shape import (
    BROADCAST,
    CONCAT,
    PAD,
    RESHAPE,
    SLICE,
    TAKE,
    TRANSPOSE,
    as_value,
    broadcast_shapes,
    broadcast_to,
    concat,
    constant,
    full,
    iota,
    pad,
    take,
    window,
)
from relay_onnx.core.primitive import Primitive, composite, known, once
from relay_onnx.errors import ModelError

Integers = TypeVar("Integers", bound=Any)
"""Numbers, arrays, values or a kernel's terms."""

_MOVING = (RESHAPE, BROADCAST, TRANSPOSE, SLICE, CONCAT, TAKE, PAD, WHERE)
_BYTES_PER_KEY = 7

WORD_BYTES = 8


@dataclass(eq=False, repr=False)
class Strings(Value):
    """It belongs to no graph: only its parts do."""

    spans: Value = field(kw_only=True)
    data: Value = field(kw_only=True)
    """Valid UTF-8."""
    is_packed: bool = field(default=False, kw_only=True)
    """The data is just these strings in order, each with a NUL after it."""

    @staticmethod
    def over(data: Value, spans: Value, is_packed: bool = False) -> "Strings":
        return Strings(TensorType(spans.shape, STRING), spans=spans, data=data, is_packed=is_packed)

    @property
    def starts(self) -> Value:
        return start_of(self.spans)

    @property
    def lengths(self) -> Value:
        return length_of(self.spans)


def span_of(start: Integers, length: Any) -> Integers:
    span: Integers = (start << 32) | length
    return span


def start_of(span: Integers) -> Integers:
    start: Integers = span >> 32
    return start


def length_of(span: Integers) -> Integers:
    length: Integers = span & dims.MAX_SIZE
    return length


def text_constant(texts: str | Sequence[str]) -> Value:
    return known(np.array(texts, STRING), STRING)


def as_strings(x: Value) -> Strings:
    if isinstance(x, Strings):
        return x
    if x.dtype != STRING:
        raise ModelError(f"it takes strings, not {x.type}")
    if x.const is None:
        raise ModelError("it is not defined for strings")
    texts = x.const

    def encoded() -> Strings:
        offsets, data = strings.encode([text or "" for text in texts.flat])  # what pads any tensor is 0
        spans = span_of(offsets, np.diff(offsets, append=data.size) - 1)
        return Strings.over(constant(data), constant(spans.reshape(texts.shape)), is_packed=True)

    return once((as_strings, x), encoded)


def greatest(counts: Value) -> Value:
    """0 if there are none."""
    return reduce("max", concat([constant([0]), counts.reshape(counts.size)]))


def bounds_of(sizes: Value) -> Value:
    """Where each of a vector of pieces starts, and then where the last one ends."""
    return concat([constant([0]), cumulative("sum", sizes, 0)])


def from_offsets(offsets: Value, data: Value) -> Strings:
    """The inverse of `to_offsets`. Wrong offsets still give spans within the data, since checks may come later."""
    starts = minimum(maximum(offsets.reshape(offsets.size), 0), data.size)
    ends = window(concat([starts, constant([data.size])]), 0, 1, starts.size)
    return Strings.over(data, span_of(starts, maximum(ends - starts - 1, 0)).reshape(*offsets.shape), is_packed=True)


def to_offsets(x: Value) -> tuple[Value, Value]:
    """The offsets and the bytes, as a port has them."""
    x = packed(x)
    return x.starts, x.data


def check_offsets(offsets: Value, data: Value, what: str) -> None:
    """Require that tensors from outside are what `to_offsets` could have made."""
    bounds = concat([constant([0]), offsets.reshape(offsets.size), constant([data.size])])
    before = window(bounds, 0, 0, offsets.size + 1)
    after = window(bounds, 0, 1, offsets.size + 1)
    framed = concat([constant([0, 0, 0, 0], UINT8), data])
    is_ended = (before < after) & equal(take(framed, minimum(after, data.size) + 3), 0)
    is_first = equal(iota(offsets.size + 1), 0)
    is_right = (is_first & equal(after, 0)) | (~is_first & is_ended)
    check(is_right, f"{what} must be strings end to end, each with a NUL after it, and where each starts")
    # One of the zeros is checked too, since TVM's own kernels leave a reduction over nothing unwritten.
    check(_is_utf8(*(window(framed, 0, 3 - back, data.size + 1) for back in range(4))), f"{what} is not valid UTF-8")


def _is_utf8(byte: Value, one_back: Value, two_back: Value, three_back: Value) -> Value:
    must_continue = (one_back >= 0xC0) | (two_back >= 0xE0) | (three_back >= 0xF0)
    is_unused = equal(byte & 0xFE, 0xC0) | (byte > 0xF4)
    is_overlong = (equal(one_back, 0xE0) & (byte < 0xA0)) | (equal(one_back, 0xF0) & (byte < 0x90))
    is_no_character = (equal(one_back, 0xED) & (byte >= 0xA0)) | (equal(one_back, 0xF4) & (byte >= 0x90))
    return ~((must_continue ^ equal(byte & 0xC0, 0x80)) | is_unused | is_overlong | is_no_character)


def character_at(data: Value, places: Value) -> tuple[Value, Value]:
    """The code points that start at these places, and how many bytes each has."""
    first = take(data, places).astype(INT64)
    width = sum(((first >= least).astype(INT64) for least in (0xC0, 0xE0, 0xF0)), constant(1))
    code_point = where(width > 1, first & (constant(0x7F) >> width), first)
    for later in range(1, 4):
        bits = take(data, places + later).astype(INT64) & 0x3F
        code_point = where(width > later, (code_point << 6) | bits, code_point)
    return code_point, width


@composite(lambda data, spans, offsets, size: TensorType((size,), UINT8))
def join_spans(data: Value, spans: Value, offsets: Value, *, size: Dim) -> Value:
    """At each offset, the bytes of one row of spans and then a NUL. The rows fill the result."""
    count, width = spans.shape
    pieces = concat([spans, full((count, 1), span_of(as_value(data.size, INT64), 1), INT64)], 1)
    lengths = length_of(pieces)
    places = (offsets[:, None] + cumulative("sum", lengths, 1) - lengths).reshape(count * (width + 1))
    owners = cumulative("sum", index_update(full([size], 0, INT64), [places], constant(1), "add"), 0) - 1
    shifts = start_of(pieces).reshape(places.size) - places
    return take(concat([data, constant([0], UINT8)]), take(shifts, owners) + iota(size))


def joined(pieces: Value) -> Strings:
    """The strings along the last axis, made into one."""
    pieces = as_strings(pieces)
    *shape, width = pieces.shape
    spans = pieces.spans.reshape(dims.product(shape), width)
    lengths = reduce("sum", length_of(spans), 1)
    bounds = bounds_of(lengths + 1)
    offsets = bounds[:-1]
    data = join_spans(pieces.data, spans, offsets, size=as_size(bounds[-1], "the bytes in a tensor of strings"))
    return Strings.over(data, span_of(offsets, lengths).reshape(*shape), is_packed=True)


def packed(x: Value) -> Strings:
    x = as_strings(x)
    return x if x.is_packed else once((packed, x), lambda: joined(x[..., None]))


def fold_words(spans: Value, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
    """`state = step(state, place)` at the place of each word, for each of a vector of strings."""
    lengths = length_of(spans)

    def advance(number: Value, state: Value) -> tuple[bool, list[Value], list[Value]]:
        place = number * WORD_BYTES
        return True, [where(place < lengths, step(state, place), state)], []

    return loop((greatest(lengths) + (WORD_BYTES - 1)) / WORD_BYTES, [initial], advance)[0][0]


def word_at(data: Value, spans: Value, place: Value) -> Value:
    """Some bytes of each of a vector of strings as an int64, with the first lowest, and zeros past the end."""
    places = place + iota(WORD_BYTES)
    spans = spans[:, None]
    parts = where(places < length_of(spans), take(data, start_of(spans) + places), 0)
    return reduce("sum", parts.astype(INT64) << (iota(WORD_BYTES) * 8), 1)


@composite(lambda a_data, a_spans, b_data, b_spans: TensorType(a_spans.shape, BOOL))
def equal_spans(a_data: Value, a_spans: Value, b_data: Value, b_spans: Value) -> Value:
    """For two vectors of spans, which pairs hold the same bytes."""

    def step(is_equal: Value, place: Value) -> Value:
        return is_equal & equal(word_at(a_data, a_spans, place), word_at(b_data, b_spans, place))

    return fold_words(a_spans, equal(length_of(a_spans), length_of(b_spans)), step)


def _equal_strings(a: Strings, b: Strings) -> Value:
    shape = broadcast_shapes(a.shape, b.shape)
    a_spans, b_spans = (broadcast_to(x.spans, shape).reshape(dims.product(shape)) for x in (a, b))
    return equal_spans(a.data, a_spans, b.data, b_spans).reshape(*shape)


def _sorting_order(x: Strings) -> Value:
    """Of a vector: by length, and then stably by a few bytes at a time, from the last ones."""
    rounds = (greatest(x.lengths) + (_BYTES_PER_KEY - 1)) / _BYTES_PER_KEY
    weights = constant(256 ** np.arange(_BYTES_PER_KEY)[::-1])

    def by_key(done: Value, order: Value) -> tuple[list[Value], list[Value]]:
        spans = take(x.spans, order)[:, None]
        places = (rounds - 1 - done) * _BYTES_PER_KEY + iota(_BYTES_PER_KEY)
        digits = where(places < length_of(spans), take(x.data, start_of(spans) + places).astype(INT64), 0)
        return [take(order, argsort(reduce("sum", digits * weights, 1)))], []

    return scan([argsort(x.lengths)], as_size(rounds), by_key)[0][0]


def _shifted(spans: Value, distance: Operand) -> Value:
    return spans + (as_value(distance, INT64) << 32)


def stored(x: Value, store: Value, used: Value) -> tuple[Value, Value, Value]:
    """Add the bytes of x to the part of a growing store that is used. Gives their spans, the store and its use."""
    x = packed(x)
    size = x.data.size
    check(used + size <= dims.MAX_SIZE // 2, f"a loop may collect at most {dims.MAX_SIZE // 2} bytes of strings")
    (room,) = cond(used + size > store.size, lambda: [pad(store, [(0, store.size + size)])], lambda: [store])
    return _shifted(x.spans, used), index_update(room, [used + iota(size)], x.data), used + size


def apply_to_strings(primitive: Primitive, inputs: Sequence[Value], params: dict[str, Any]) -> Value:
    """What a primitive does in place of making a node, if some of its operands are strings."""
    texts = {x: as_strings(x) for x in inputs if x.dtype == STRING}
    first = next(iter(texts.values()))
    if primitive is ELEMENTWISE["equal"]:
        return _equal_strings(*(texts[x] for x in inputs))
    if primitive is ARGSORT and first.rank == 1:
        return _sorting_order(first)
    if primitive is CAST and params["dtype"] == BOOL:
        return first.lengths > 0
    if primitive not in _MOVING and not (primitive is SCATTER and params["op"] == "set"):
        raise ModelError(f"{params.get('op', primitive.name)} is not defined for strings")
    sources = list(dict.fromkeys(x.data for x in texts.values()))
    data = concat(sources)
    require(dims.less(data.size, dims.MAX_SIZE + 1), f"a tensor of strings may have at most {dims.MAX_SIZE} bytes")
    places = dict(zip(sources, itertools.accumulate((source.size for source in sources), initial=0), strict=False))
    operands = [_shifted(texts[x].spans, places[texts[x].data]) if x in texts else x for x in inputs]
    return Strings.over(data, primitive(*operands, **params), is_packed=primitive is RESHAPE and first.is_packed)

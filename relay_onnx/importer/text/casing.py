"""Changing the case of strings, a character at a time as the C library does."""

import functools
import re
import string
from typing import Literal, TypeAlias

import numpy as np

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import UINT8
from relay_onnx.importer.text import characters

Case: TypeAlias = Literal["lower", "upper"]

_ASCII: dict[Case, dict[int, str]] = {
    "lower": dict(zip(map(ord, string.ascii_uppercase), string.ascii_lowercase, strict=True)),
    "upper": dict(zip(map(ord, string.ascii_lowercase), string.ascii_uppercase, strict=True)),
}
_TURKIC: dict[Case, dict[int, str]] = {
    "lower": {ord("I"): "\N{LATIN SMALL LETTER DOTLESS I}"},
    "upper": {ord("i"): "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"},
}


@functools.cache
def case_table(case: Case, locale: str) -> dict[int, str]:
    """For `str.translate`."""
    if locale in ("C", "POSIX"):
        return _ASCII[case]
    change = characters.lower if case == "lower" else characters.upper
    letters = (
        letter for letter in map(chr, range(characters.CASED_BELOW)) if letter.swapcase() != letter or letter.istitle()
    )
    table = {ord(letter): change(letter) for letter in letters if change(letter) != letter}
    return table | _TURKIC[case] if re.match(r"(tr|az)(?![a-z])", locale) else table


def in_case(x: Value, case: Case, locale: str) -> Value:
    table = case_table(case, locale)
    offsets, data = ops.to_offsets(x)

    def as_ascii() -> list[Value]:
        is_changed = (data >= min(_ASCII[case])) & (data <= max(_ASCII[case]))
        return [offsets, data ^ (is_changed.astype(UINT8) << 5)]

    if table == _ASCII[case]:
        return ops.from_offsets(*as_ascii())
    is_ascii = ops.reduce("max", data) < 0x80 if _ASCII[case].items() <= table.items() else ops.constant(False)
    return ops.from_offsets(*ops.cond(is_ascii, as_ascii, lambda: _translated(offsets, data, table)))


def _translated(offsets: Value, data: Value, table: dict[int, str]) -> list[Value]:
    """Each first byte of a character becomes that character or its replacement, and any other byte nothing."""
    numbers = np.zeros(max(table) + 2, np.int16)
    numbers[list(table)] = range(1, len(table) + 1)
    places = ops.iota(data.size)
    code_points, widths = ops.character_at(data, places)
    is_first = ~ops.equal(data & 0xC0, 0x80)
    number = ops.where(is_first, ops.take(ops.constant(numbers), code_points), 0)
    kept = ops.Strings.over(data, ops.where(is_first, ops.span_of(places, widths), 0))
    pieces = ops.as_strings(ops.where(number > 0, ops.take(ops.text_constant(["", *table.values()]), number), kept))
    ends = ops.cumulative("sum", pieces.lengths, 0)
    return [ops.where(offsets > 0, ops.take(ends, offsets - 1), 0), ops.joined(pieces).data[:-1]]

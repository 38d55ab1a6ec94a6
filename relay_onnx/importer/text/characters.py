"""Sets of characters, as integers with a bit for each code point."""

import functools
import string
import sys
import unicodedata
from collections.abc import Iterable

import numpy as np

from relay_onnx.core.dtypes import Array
from relay_onnx.errors import UnsupportedError

CASED_BELOW = 0x20000
"""Only the first two planes have letters with case."""


def between(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


def set_of(characters: Iterable[str]) -> int:
    return sum(1 << ord(character) for character in set(characters))


def members(characters: int) -> Array:
    packed = np.frombuffer(characters.to_bytes(characters.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


ALL = between(0, sys.maxunicode)
NEWLINE = set_of("\n")
WORD = set_of(string.ascii_letters + string.digits + "_")

PERL_CLASSES = {"d": set_of(string.digits), "s": set_of("\t\n\f\r "), "w": WORD}
POSIX_CLASSES = {
    "alnum": set_of(string.ascii_letters + string.digits),
    "alpha": set_of(string.ascii_letters),
    "ascii": between(0, 127),
    "blank": set_of("\t "),
    "cntrl": between(0, 31) | 1 << 127,
    "digit": set_of(string.digits),
    "graph": between(33, 126),
    "lower": set_of(string.ascii_lowercase),
    "print": between(32, 126),
    "punct": set_of(string.punctuation),
    "space": set_of(string.whitespace),
    "upper": set_of(string.ascii_uppercase),
    "word": WORD,
    "xdigit": set_of(string.hexdigits),
}


@functools.cache
def _categories() -> Array:
    return np.array([unicodedata.category(chr(point)) for point in range(sys.maxunicode + 1)])


def unicode_class(name: str) -> int:
    """A general category such as L or Lu. As in RE2, none holds what is unassigned."""
    if name == "Any":
        return ALL
    is_member = (_categories().astype(f"U{len(name)}") == name) & (_categories() != "Cn")
    if not is_member.any():
        raise UnsupportedError(f"the class \\p{{{name}}} is not supported; general categories such as \\p{{Lu}} are")
    return int.from_bytes(np.packbits(is_member, bitorder="little").tobytes(), "little")


def lower(character: str) -> str:
    """Unicode's simple mapping, which gives one character and ignores those around it."""
    return character.lower()[0]


def upper(character: str) -> str:
    return next(mapped for mapped in (character.upper(), character.title(), character) if len(mapped) == 1)


@functools.cache
def _case_groups() -> list[int]:
    groups: dict[str, set[str]] = {}
    for character in map(chr, range(CASED_BELOW)):
        if character.casefold() != character or character.upper() != character:
            groups.setdefault(character.casefold(), set()).add(character)
    return [set_of(group) for group in groups.values() if len(group) > 1]


@functools.lru_cache(maxsize=1024)
def in_any_case(characters: int) -> int:
    return characters | sum(group for group in _case_groups() if group & characters)

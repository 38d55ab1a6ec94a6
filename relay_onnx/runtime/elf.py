"""As much of ELF as it takes to see that a shared library is whole, and to find a note, without loading it."""

import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

_LITTLE_ENDIAN_64 = b"\x02\x01"
_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_SEGMENT = struct.Struct("<I4xQQ8xQ8xQ")
_NOTE = struct.Struct("<III")
_LOAD = 1
_DYNAMIC = 2
_NOTES = 4


class Damaged(Exception):
    """The file is not all there."""


class ProgramHeader(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int
    alignment: int


class Note(NamedTuple):
    owner: bytes
    kind: int
    contents: bytes
    address: int
    """Of the contents, in the loaded library."""


def segments(image: mmap) -> list[ProgramHeader]:
    """The program headers of a whole file, which unlike its sections survive every `strip`.

    The system's loader would crash on a file that is not whole.
    """
    if image[4:6] != _LITTLE_ENDIAN_64:
        return []
    try:
        table, section_table, entry_size, count, section_size, section_count = _HEADER.unpack_from(image)
        found = [
            ProgramHeader(*_SEGMENT.unpack_from(image, table + position * entry_size)) for position in range(count)
        ]
    except (struct.error, OverflowError):
        raise Damaged from None
    ends = [section_table + section_size * section_count, *(part.offset + part.size for part in found if part.size)]
    # The dynamic section comes late in the file, so it is blank where a download reserved space and then stopped.
    is_blank = any(part.kind == _DYNAMIC and not any(image[part.offset : part.offset + 8]) for part in found)
    if max(ends) > len(image) or is_blank:
        raise Damaged
    return found


def notes(image: mmap) -> Iterator[Note]:
    for segment in segments(image):
        position = segment.offset
        end = segment.offset + segment.size
        alignment = max(segment.alignment, 4)
        while segment.kind == _NOTES and position + _NOTE.size <= end:
            owner_size, size, kind = _NOTE.unpack_from(image, position)
            owner_end = position + _NOTE.size + owner_size
            start = owner_end + -owner_end % alignment
            if start + size > end:
                raise Damaged
            owner = image[position + _NOTE.size : owner_end].rstrip(b"\0")
            yield Note(owner, kind, image[start : start + size], segment.address + start - segment.offset)
            position = start + size + -size % alignment


def file_offset(image: mmap, address: int) -> int:
    """Where in the file the byte is that the loader would put at an address, or -1."""
    for segment in segments(image):
        if segment.kind == _LOAD and segment.address <= address < segment.address + segment.size:
            return segment.offset + address - segment.address
    return -1

"""The ELF note that describes a library of format 1."""

import struct
from mmap import mmap

from relay_onnx.runtime import elf
from relay_onnx.runtime.header import Contents

OWNER = b"relay_onnx"

WEIGHTS_DISTANCE = struct.Struct("<q")
"""It starts the note, and counts from its own address. The description follows."""


def find(image: mmap) -> Contents | None:
    note = next((note for note in elf.notes(image) if note.owner == OWNER and note.kind == 1), None)
    if note is None:
        return None
    (distance,) = WEIGHTS_DISTANCE.unpack_from(note.contents)
    return Contents(1, note.contents[WEIGHTS_DISTANCE.size :], elf.file_offset(image, note.address + distance))

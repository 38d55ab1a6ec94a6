"""A library's code in a file that nobody else can touch.

The system's loader maps the file that it is given, and knows it by its name. So loading a user's own file would
crash once that is written over, and would go on giving the old code once it is replaced.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import IO, TypeAlias

from relay_onnx.errors import LibraryError

Pieces: TypeAlias = Iterable[tuple[int, bytes]]
"""Parts of a file, each with its offset."""

HIDDEN = "the library's functions are hidden; link it again, without the options that hide symbols"

_load_numbers = itertools.count(1)


@contextlib.contextmanager
def private_copy(pieces: Pieces, what: str) -> Iterator[str]:
    """Gives a path to load within. Any failure there becomes a LibraryError."""
    try:
        with _anonymous_file() as file:
            for offset, piece in pieces:
                file.seek(offset)
                file.write(piece)
            file.flush()
            with _passing_name(file) as path:
                yield path
    except Exception as error:  # the type differs between versions of TVM
        raise LibraryError(f"cannot load {what}: {str(error).strip().splitlines()[-1]}") from error


def _anonymous_file() -> IO[bytes]:
    try:
        return open(os.memfd_create("relay_onnx"), "wb")
    except (AttributeError, OSError):  # some builds of Python lack it, and some sandboxes forbid it
        import tempfile

        return tempfile.TemporaryFile()


@contextlib.contextmanager
def _passing_name(file: IO[bytes]) -> Iterator[str]:
    """Descriptors are reused, so each load spells the path in its own way, and it leads nowhere afterwards.

    TVM's backtraces reopen libraries by name, and crash on another file there.
    """
    detour = "".join("./" if digit == "1" else "/" for digit in f"{next(_load_numbers):b}")
    descriptors = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptors}/{detour}{file.fileno()}"
    finally:
        os.close(descriptors)

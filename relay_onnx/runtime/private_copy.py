"""A library's code in a file that nobody else can touch.

The system's loader maps the file that it is given, and knows it by its name. So loading a user's own file would
crash once that is written over, and would go on giving the old code once it is replaced.
"""

import contextlib
import ctypes
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import IO, TypeAlias

from relay_onnx.errors import LibraryError

Pieces: TypeAlias = Iterable[tuple[int, bytes | memoryview]]
"""Parts of a file, each with its offset."""

HIDDEN = "the library's functions are hidden; link it again, without the options that hide symbols"

_SECONDS_TO_LOAD = 60

_load_numbers = itertools.count(1)


@contextlib.contextmanager
def private_copy(pieces: Pieces, what: str) -> Iterator[str]:
    """Gives a path to load within. Any failure there becomes a LibraryError."""
    try:
        with (_in_memory if sys.platform == "linux" else _in_temporary_folder)(pieces) as path:
            yield path
    except Exception as error:  # the type differs between versions of TVM
        raise LibraryError(f"cannot load {what}: {str(error).strip().splitlines()[-1]}") from error


def unload(library: ctypes.CDLL) -> None:
    """One that was loaded from a private copy."""
    handle = ctypes.c_void_p(library._handle)
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").FreeLibrary(handle)
        _remove(library._name)
    else:
        ctypes.CDLL(None).dlclose(handle)


def _write(file: IO[bytes], pieces: Pieces) -> None:
    for offset, piece in pieces:
        file.seek(offset)
        file.write(piece)
    file.flush()


@contextlib.contextmanager
def _in_temporary_folder(pieces: Pieces) -> Iterator[str]:
    """Windows keeps a file while it is loaded, so each load removes the copies of processes that have ended."""
    import glob
    import tempfile
    import time

    for earlier in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), "relay_onnx-*.code")):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(earlier) > _SECONDS_TO_LOAD:
                os.remove(earlier)
    descriptor, path = tempfile.mkstemp(".code", "relay_onnx-")
    try:
        with open(descriptor, "wb") as file:
            _write(file, pieces)
        yield path
    finally:
        _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


@contextlib.contextmanager
def _in_memory(pieces: Pieces) -> Iterator[str]:
    with _anonymous_file() as file:
        _write(file, pieces)
        with _passing_name(file) as path:
            yield path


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

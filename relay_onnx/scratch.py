"""Temporary folders, and the error for one that is full."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from relay_onnx.errors import LibraryError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise no_room(os.strerror(error.errno)) from error
        raise


def check_room(said: str) -> None:
    """Raise if what a failed program has said is that it could not write its files."""
    for reason in (*map(os.strerror, _NO_ROOM), "File size limit exceeded"):
        if reason in said:
            raise no_room(reason)


def no_room(reason: str) -> LibraryError:
    return LibraryError(
        f"cannot write temporary files in {tempfile.gettempdir()}: {reason}; make room, or set TMPDIR to another folder"
    )

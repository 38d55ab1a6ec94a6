"""Hashes of values and files. BLAKE3 reads a model several times as fast as onnxruntime parses it."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

try:
    from blake3 import blake3 as new_hasher
except ImportError:  # its extension needs a DLL that Wine 8 lacks
    from hashlib import sha256 as new_hasher  # type: ignore[assignment]

LARGE_BYTES = 1 << 20
"""Hashing a smaller file costs about as much as looking its hash up."""

_SETTLED_SECONDS = 2
"""The coarsest clock of a file system. A file that is younger may change again, and keep its times."""

_MOST_REMEMBERED = 4096
_BLOCK_BYTES = 1 << 18
_DIGEST_DIGITS = 40


def digest(data: bytes) -> str:
    return new_hasher(data).hexdigest()[:_DIGEST_DIGITS]


def key_of(*parts: object) -> str:
    """For parts that their `repr` tells apart."""
    return digest(ascii(parts).encode())


def digest_of_value(value: Any) -> str:
    """Of an array, a list of arrays or None."""
    if isinstance(value, list | tuple):
        return key_of(*map(digest_of_value, value))
    array = np.asarray(value)
    return key_of(
        str(array.dtype), array.shape, array.tolist() if array.dtype.kind in "OT" else digest(array.tobytes())
    )


def package_digest() -> str:
    """Installations from git share a version's number, so the version is the code itself."""
    hasher = new_hasher()
    for path in _sources(os.path.dirname(os.path.dirname(__file__))):
        with open(path, "rb", buffering=0) as file:
            hasher.update(file.read())
    return hasher.hexdigest()[:_DIGEST_DIGITS]


def _sources(folder: str) -> Iterator[str]:
    for item in sorted(os.scandir(folder), key=lambda item: item.name):
        if item.name.endswith((".py", ".c", ".h", ".cu", ".cuh")):
            yield item.path
        elif item.is_dir() and item.name != "__pycache__":
            yield from _sources(item.path)


def write_record(path: Path, record: Any) -> None:
    """As JSON, after a checksum that also covers its name."""
    text = json.dumps(record).encode()
    path.write_bytes(_checksum(path, text) + b"\n" + text)


def read_record(path: Path) -> Any:
    """None if it is missing, unfinished or damaged."""
    try:
        checksum, _, text = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(text) if checksum == _checksum(path, text) else None


def _checksum(path: Path, text: bytes) -> bytes:
    return digest(os.fsencode(f"{path.parent.name}/{path.name}") + text).encode()


class FileDigests:
    """A large file is read again only once its size, its times or its inode have changed."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, nothing is remembered."""
        self._folder = folder

    def of(self, path: Path) -> str:
        with path.open("rb", buffering=0) as file:
            memo = self._memo(path, os.fstat(file.fileno()))
            if memo and (remembered := read_record(memo)):
                return str(remembered)
            hasher = new_hasher()
            while block := file.read(_BLOCK_BYTES):
                hasher.update(block)
        found = hasher.hexdigest()[:_DIGEST_DIGITS]
        if memo:
            with contextlib.suppress(OSError):
                memo.parent.mkdir(0o700, exist_ok=True)
                write_record(memo, found)
        return found

    def forget(self, keep: int = _MOST_REMEMBERED) -> None:
        """All but the latest."""
        if self._folder:
            with contextlib.suppress(OSError):
                for memo in sorted(self._folder.iterdir(), key=os.path.getmtime, reverse=True)[keep:]:
                    memo.unlink()

    def _memo(self, path: Path, status: os.stat_result) -> Path | None:
        is_settled = max(status.st_mtime, status.st_ctime) < time.time() - _SETTLED_SECONDS
        if self._folder is None or status.st_size < LARGE_BYTES or not is_settled:
            return None
        return self._folder / key_of(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

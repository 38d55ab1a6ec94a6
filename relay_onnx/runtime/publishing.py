"""Putting a library in place. A reader of its path sees the old library or the new one, whatever goes wrong."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from relay_onnx.errors import LibraryError
from relay_onnx.runtime.library import Library

Blocks: TypeAlias = Iterable[bytes | memoryview]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        check_destination(path)
        yield
    except OSError as error:
        raise LibraryError(f"cannot write {path}: {error.strerror or error}") from error


def check_destination(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise LibraryError(f"cannot write {path}: the folder {path.parent} does not exist")
    if os.path.exists(path) and not os.path.isfile(path):
        raise LibraryError(f"cannot write {path}: it is not a file; give the library's name, such as model.so")


def publish(path: Path, library: Blocks, weights_name: str | None = None, weights: Blocks = ()) -> None:
    """The weights go first, and renaming the library is the moment at which the new model takes over."""
    with writing(path):
        path = Path(os.path.realpath(path))
        ours_to_remove = set()
        old_name = _weights_used_by(path)
        if old_name and re.fullmatch(re.escape(path.name) + r"\.[0-9a-f]{16}\.weights", old_name):
            ours_to_remove.add(old_name)
        if weights_name and not path.with_name(weights_name).exists():
            ours_to_remove.add(weights_name)
        try:
            if weights_name:
                _replace(path.with_name(weights_name), weights, 0o666)
            _replace(path, library, 0o777)
        finally:
            for name in ours_to_remove:
                if name != _weights_used_by(path):
                    path.with_name(name).unlink(missing_ok=True)


def _weights_used_by(path: Path) -> str | None:
    try:
        return Library(path).description.weights.file
    except LibraryError:
        return None


def _replace(path: Path, blocks: Blocks, mode: int) -> None:
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)

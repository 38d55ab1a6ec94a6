"""Putting a library in place. A reader of its path sees the old library or the new one, whatever goes wrong."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from relay_onnx.errors import InputError, LibraryError
from relay_onnx.runtime.library import Library
from relay_onnx.runtime.platforms import ARCHIVE, SYSTEMS, Platform

Blocks: TypeAlias = Iterable[bytes | memoryview]

_BLOCK_BYTES = 1 << 24

_TARGETS_BY_SUFFIX = {
    ".so": "llvm -mtriple=x86_64-linux-gnu",
    ".dll": "llvm -mtriple=x86_64-windows-gnu",
    ".dylib": "llvm -mtriple=aarch64-apple-macos",
    ".wasm": "wasm32",
}
_OTHER_KINDS = (ARCHIVE.suffix, ".lib", ".exe", ".o", ".obj", ".pyd", ".tar", ".js", ".mjs")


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


def check_suffix(path: Path, platform: Platform, *, may_be_archive: bool = False) -> None:
    """A suffix that promises another kind of file is an error. One that promises nothing is not."""
    suffix = path.suffix.lower()
    suffixes = [platform.suffix, *[ARCHIVE.suffix] * (may_be_archive and platform.system != "wasm")]
    if suffix not in suffixes and suffix in (*_TARGETS_BY_SUFFIX, *_OTHER_KINDS):
        title = SYSTEMS[platform.system].title
        other = (
            f", or compile for a target such as {_TARGETS_BY_SUFFIX[suffix]!r}" if suffix in _TARGETS_BY_SUFFIX else ""
        )
        raise InputError(
            f"cannot write {path}: the model is for {title}, so end its name in {' or '.join(suffixes)}{other}"
        )


def blocks_of(path: Path) -> Blocks:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _BLOCK_BYTES), b"")


def publish(path: Path, library: Blocks, weights_name: str | None = None, weights: Blocks = ()) -> None:
    """The weights go first, and renaming the library is the moment at which the new model takes over."""
    with writing(path):
        if path.suffix == ".so" and (module := path.with_suffix(".py")).exists():
            warnings.warn(f"Python will import {path} in place of {module.name}; rename one of them", stacklevel=4)
        path = Path(os.path.realpath(path))
        ours_to_remove = set()
        old_name = _weights_used_by(path)
        if old_name and re.fullmatch(re.escape(path.name) + r"\.[0-9a-f]{16}\.weights", old_name):
            ours_to_remove.add(old_name)
        if weights_name and not path.with_name(weights_name).exists():
            ours_to_remove.add(weights_name)
        try:
            if weights_name:
                replace(path.with_name(weights_name), weights)
            replace(path, library, 0o777)
        finally:
            for name in ours_to_remove:
                if name != _weights_used_by(path):
                    path.with_name(name).unlink(missing_ok=True)


def _weights_used_by(path: Path) -> str | None:
    try:
        return Library(path).description.weights.file
    except LibraryError:
        return None


def replace(path: Path, blocks: Blocks, mode: int = 0o666) -> None:
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)

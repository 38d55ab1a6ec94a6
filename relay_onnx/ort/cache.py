"""The user's cache of compiled libraries.

An entry is a folder with a record, and perhaps a library. The record is written last and holds the hashes of the other
files, so what is unfinished or damaged is no entry. Reading takes no lock. Writing and removing take the entry's.
"""

import contextlib
import os
import re
import shutil
import stat
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from relay_onnx.display import progress
from relay_onnx.errors import Error, InputError, LibraryError
from relay_onnx.ort.digests import FileDigests, read_record, write_record
from relay_onnx.runtime import Model, load
from relay_onnx.runtime.model import start, with_threads
from relay_onnx.runtime.platforms import host_platform

_DEFAULT_LIMIT = "20GB"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

_RECORD = "record"
_LIBRARY = f"model{host_platform().suffix}"
_KEY = re.compile("[0-9a-f]{40}")


class Label(NamedTuple):
    """What an entry is listed as."""

    model: str
    target: str


class Entry(NamedTuple):
    key: str
    size: int
    last_used: float
    label: Label | None
    """None for what is unfinished or damaged."""
    library: Path | None


class Cache:
    def __init__(self) -> None:
        named = os.environ.get("RELAY_ONNX_CACHE")
        root = os.path.expanduser(named) if named else platformdirs.user_cache_dir("relay-onnx", appauthor=False)
        self.folder = Path(os.path.abspath(root), "libraries")
        self.limit = _byte_count(os.environ.get("RELAY_ONNX_CACHE_SIZE") or _DEFAULT_LIMIT)
        self.digests = FileDigests(None)
        self._is_open = False

    def open(self) -> None:
        """Until this has found the folder to be private, nothing is read from it or kept in it."""
        try:
            if not self.folder.is_dir():
                self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.folder.mkdir(0o700, exist_ok=True)
            _check_private(self.folder)
        except OSError as error:
            self._warn(error)
        else:
            self.digests = FileDigests(self.folder / "digests")
            self._is_open = True

    def fetch(self, key: str | None, label: Label, make: Callable[[], Any], threads: int | None = None) -> Any:
        """What `make` gives or has given: a Model, or a dict for JSON. Without a key it is not kept."""
        key = key if self._is_open else None
        found = self._read(key, threads) if key else None
        if found is None:
            with progress(f"Compiling {os.path.basename(label.model)}"):
                found = self._make_once(key, label, make, threads) if key else _started(make(), threads)
        return found

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        entries = []
        for name in os.listdir(self.folder) if self.folder.is_dir() else ():
            if _KEY.fullmatch(name):
                with contextlib.suppress(OSError):  # another process has just removed it
                    entries.append(self._entry(name))
        return sorted(entries, key=lambda entry: entry.last_used, reverse=True)

    def clear(self) -> list[Entry]:
        """Gives what it has removed, which is all that can be."""
        FileDigests(self.folder / "digests").forget(keep=0)
        return [entry for entry in self.entries() if self._remove(entry.key)]

    def _entry(self, key: str) -> Entry:
        folder = self.folder / key
        record = read_record(folder / _RECORD)
        size = sum(file.stat().st_size for file in folder.iterdir())
        label = Label(*record["label"]) if record else None
        return Entry(
            key, size, folder.stat().st_mtime, label, folder / _LIBRARY if record and record["files"] else None
        )

    def _read(self, key: str, threads: int | None) -> Any:
        folder = self.folder / key
        if (record := read_record(folder / _RECORD)) is None:
            return None
        with contextlib.suppress(OSError):  # a cache that cannot be written can still be read
            os.utime(folder)
        try:
            if any(self.digests.of(folder / name) != expected for name, expected in record["files"].items()):
                return None
            return load(folder / _LIBRARY, threads) if record["files"] else record["value"]
        except (LibraryError, OSError):
            return None

    def _make_once(self, key: str, label: Label, make: Callable[[], Any], threads: int | None) -> Any:
        """Of processes that start together, one compiles and the others wait."""
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(self._lock(key))
            except OSError as error:
                self._warn(error)
                return _started(make(), threads)
            if (found := self._read(key, threads)) is not None:
                return found
            made = make()
            try:
                self._write(key, label, made)
            except (Error, OSError) as error:
                shutil.rmtree(self.folder / key, ignore_errors=True)
                self._warn(error)
            found = self._read(key, threads)
        with contextlib.suppress(OSError):
            self._trim()
        return _started(made, threads) if found is None else found

    def _write(self, key: str, label: Label, made: Any) -> None:
        folder = self.folder / key
        shutil.rmtree(folder, ignore_errors=True)
        folder.unlink(missing_ok=True)
        folder.mkdir(0o700)
        if isinstance(made, Model):
            made.export(folder / _LIBRARY)
        if (size := sum(file.stat().st_size for file in folder.iterdir())) > self.limit:
            raise LibraryError(f"the library has {size:,} bytes, and RELAY_ONNX_CACHE_SIZE allows {self.limit:,}")
        files = {file.name: self.digests.of(file) for file in folder.iterdir()}
        write_record(folder / _RECORD, {"label": label, "files": files, "value": None if files else made})

    def _trim(self) -> None:
        """Remove what killed processes have left, and what has gone unused for longest."""
        self.digests.forget()
        total = 0
        for entry in self.entries():
            total += entry.size if entry.label else 0
            if entry.label is None or total > self.limit:
                self._remove(entry.key, unless_whole=entry.label is None)

    def _remove(self, key: str, *, unless_whole: bool = False) -> bool:
        try:
            with self._lock(key, timeout=0), contextlib.suppress(FileNotFoundError):
                if not (unless_whole and self._entry(key).label):  # its writer may have finished since it was listed
                    shutil.rmtree(self.folder / key)
        except OSError:  # a process is writing it or, on Windows, has it loaded
            return False
        return True

    def _lock(self, key: str, timeout: float = -1) -> contextlib.AbstractContextManager[object]:
        """The system frees it if its holder is killed. Keys share 256 locks, so that their files do not pile up."""
        import filelock  # slow to import, and a warm start needs none

        return filelock.FileLock(self.folder / "locks" / key[:2], timeout)

    def _warn(self, error: Exception) -> None:
        self._is_open = False
        cause = getattr(error, "strerror", None) or error
        warnings.warn(
            f"cannot use the cache in {self.folder}, so the model is compiled at each start: {cause}; "
            "RELAY_ONNX_CACHE names another folder",
            stacklevel=1,
        )


def _started(made: Any, threads: int | None) -> Any:
    if isinstance(made, Model):
        made = with_threads(made, threads)
        start(made)
    return made


def _check_private(folder: Path) -> None:
    """Loading a library runs its code. Windows has no such modes, and keeps a user's own folders private."""
    if os.name != "posix":
        return
    own = folder.stat()
    if own.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if own.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users may write to it")
    above = folder.parent.stat()
    is_open_to_all = above.st_mode & stat.S_IWOTH and not above.st_mode & stat.S_ISVTX
    if is_open_to_all or above.st_uid not in (0, own.st_uid):
        raise PermissionError("other users may replace it")


def _byte_count(text: str) -> int:
    size = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([kmgt]i?|)b?\s*", text.lower())
    if not size:
        raise InputError(f"RELAY_ONNX_CACHE_SIZE must be a size such as 500MB or 20GB, not {text!r}")
    return int(float(size[1]) * _UNITS[size[2]])

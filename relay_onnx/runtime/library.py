"""Reading a library. Nothing in it runs until all that can be checked has been."""

import fcntl
import hashlib
import itertools
import mmap
import os
import stat
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from relay_onnx.errors import InputError, LibraryError
from relay_onnx.runtime import cpu, elf
from relay_onnx.runtime.artifact import ALIGNMENT, Artifact, Dialect
from relay_onnx.runtime.description import FORMAT, NOTE_OWNER, Description
from relay_onnx.runtime.engine import engine_module, installed_dialect

_WEIGHTS_DISTANCE = struct.Struct("<q")
_TVM_OF = {"relax": "Relax (TVM 0.20 and later)", "relay": "Relay (TVM 0.19 and earlier)"}
_load_numbers = itertools.count(1)


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"the path of a library must be a str or a Path, not {path!r:.40}")
    return Path(os.path.expanduser(os.fsdecode(path)))


class Library:
    """A library's file, mapped and described, but not loaded."""

    def __init__(self, path: Any) -> None:
        self.path = as_path(path)
        self.image = _map(self.path)
        if self.image[:4] != elf.MAGIC:
            raise LibraryError(
                f"{self.path} is not a compiled model; make one from an ONNX model with `relay-onnx compile`"
            )
        try:
            note = self._note()
            self.description = Description.decode(note.contents[_WEIGHTS_DISTANCE.size :])
            size = 0 if self.description.weights.file else self.description.weights.size
            (distance,) = _WEIGHTS_DISTANCE.unpack_from(note.contents)
            start = elf.file_offset(self.image, note.address + distance, size) if size else 0
        except (elf.Damaged, KeyError, TypeError, ValueError, struct.error):
            raise self._damaged() from None
        self._embedded = slice(start, start + size)
        self._separate: mmap.mmap | None = None

    def load(self) -> Artifact:
        """Check that the library can run here, then load its code and map its weights."""
        description = self.description
        self._check_tvm()
        cpu.require(description.cpu, str(self.path))
        stored = self.weights()
        try:
            weights = [np.ndarray(x.shape, x.dtype, stored, x.offset) for x in description.weights.tensors]
        except (TypeError, ValueError):
            raise self._damaged() from None
        if any(array.size and array.ctypes.data % ALIGNMENT for array in weights):
            raise self._damaged()
        start, end = self._embedded.start, self._embedded.stop
        code = [(0, self.image[:start]), (end, self.image[end:])]
        module = load_code(code, description.dialect, str(self.path))
        return Artifact(
            description.dialect, module, description.signature, description.target, weights, description.details
        )

    def verify(self) -> None:
        if not self.description.weights_sha256:
            cause = "TVM stores those of Relay" if self.description.dialect == "relay" else "compile it again"
            raise LibraryError(f"{self.path} has no checksum of its weights; {cause}")
        if hashlib.sha256(self.weights()).hexdigest() != self.description.weights_sha256:
            raise LibraryError(f"the weights of {self.path} are damaged; copy or export it again")

    def weights(self) -> memoryview:
        name, size = self.description.weights.file, self.description.weights.size
        if name is None:
            return memoryview(self.image)[self._embedded]
        if self._separate is None:
            path = self.path.resolve().parent / Path(name).name
            if not path.exists():
                raise LibraryError(f"{self.path} keeps its weights in {path}, which is missing; copy it there too")
            separate = _map(path)
            if len(separate) != size:
                raise LibraryError(f"{path} has {len(separate)} bytes instead of {size}; copy or export it again")
            self._separate = separate
        return memoryview(self._separate)

    def _note(self) -> elf.Note:
        note = next((note for note in elf.notes(self.image) if note.owner == NOTE_OWNER), None)
        if note is None:
            raise LibraryError(f"{self.path} is a binary that relay_onnx did not make")
        if note.kind != FORMAT:
            raise LibraryError(
                f"{self.path} has format version {note.kind}, and this relay_onnx reads version {FORMAT}; upgrade it"
            )
        return note

    def _check_tvm(self) -> None:
        dialect, version, installed = self.description.dialect, self.description.tvm_version, installed_dialect()
        if dialect != installed:
            raise LibraryError(
                f"{self.path} was built with {_TVM_OF.get(dialect, dialect)}, but the installed TVM has "
                f"{_TVM_OF[installed]}; compile the model again here, or load it with TVM {version}"
            )
        ours = engine_module(dialect).tvm_version()
        if ours.split(".")[:2] != version.split(".")[:2]:
            raise LibraryError(
                f"{self.path} was built with TVM {version}, whose libraries TVM {ours} cannot run; "
                "compile the model again here"
            )

    def _damaged(self) -> LibraryError:
        return LibraryError(f"{self.path} is truncated or damaged; copy or export it again")


def _map(path: Path) -> mmap.mmap:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
            raise LibraryError(f"{path} is {'empty' if stat.S_ISREG(status.st_mode) else 'not a file'}")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise LibraryError(f"cannot read {path}: {error.strerror}") from None


def load_code(pieces: Iterable[tuple[int, bytes]], dialect: Dialect, what: str) -> Any:
    """The TVM module in a shared library, given as pieces with their offsets.

    What is loaded is a private copy. So it is the code that was checked, it has a thread pool of its own, and it
    does not crash the process when someone overwrites the file.
    """
    engine = engine_module(dialect)
    try:
        with _anonymous_file() as file:
            for offset, piece in pieces:
                file.seek(offset)
                file.write(piece)
            file.flush()
            with _seldom_reused(file) as alias:
                return engine.load_module(_unique_name(alias.fileno()))
    except Exception as error:  # the type differs between versions of TVM
        raise LibraryError(f"cannot load {what}: {str(error).strip().splitlines()[-1]}") from error


def _anonymous_file() -> IO[bytes]:
    try:
        return open(os.memfd_create("relay_onnx"), "wb")
    except (AttributeError, OSError):  # some builds of Python lack it, and some sandboxes forbid it
        return tempfile.TemporaryFile()


def _seldom_reused(file: IO[bytes]) -> IO[bytes]:
    """The file under a high descriptor. TVM's backtraces reopen libraries by name, and crash on another file there."""
    lowest = min(os.sysconf("SC_OPEN_MAX"), 1 << 14) * 7 // 8
    return open(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, lowest), "rb")


def _unique_name(descriptor: int) -> str:
    """dlopen knows libraries by name, and descriptors are reused, so each load spells the path in its own way."""
    detour = "".join("./" if digit == "1" else "/" for digit in f"{next(_load_numbers):b}")
    return f"/proc/self/fd/{detour}{descriptor}"

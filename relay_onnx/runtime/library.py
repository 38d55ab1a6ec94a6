"""A library's file."""

import mmap
import stat
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

from relay_onnx.errors import LibraryError
from relay_onnx.runtime import elf, header, platforms
from relay_onnx.runtime.description import Description
from relay_onnx.runtime.format1 import note
from relay_onnx.runtime.paths import as_path
from relay_onnx.runtime.private_copy import Pieces


class Library:
    """It is mapped and described, but not loaded."""

    def __init__(self, path: Any) -> None:
        self.path = as_path(path)
        self.image = _map(self.path)
        self.kind = platforms.kind_of(self.image[:8])
        if self.kind is None:
            raise LibraryError(
                f"{self.path} is not a compiled model; make one from an ONNX model with `relay-onnx compile`"
            )
        try:
            contents = self._contents()
            self.description = Description.decode(contents.description)
            size = 0 if self.description.weights.file else self.description.weights.size
            start = contents.weights_start if size else 0
            is_mapped = self.kind not in (platforms.ARCHIVE, platforms.SYSTEMS["wasm"])
            if (is_mapped and start % header.ALIGNMENT) or not 0 <= start <= start + size <= len(self.image):
                raise elf.Damaged
        except (elf.Damaged, KeyError, TypeError, ValueError, struct.error):
            raise self.damaged() from None
        self.format = contents.format
        self._embedded = slice(start, start + size)
        self._separate: mmap.mmap | None = None

    def code(self) -> Pieces:
        """All but the weights, except where a signature covers those too."""
        if self.kind == platforms.SYSTEMS["macos"]:
            return [(0, memoryview(self.image))]
        return [(0, self.image[: self._embedded.start]), (self._embedded.stop, self.image[self._embedded.stop :])]

    def require_loadable(self) -> None:
        if self.kind == platforms.ARCHIVE:
            raise LibraryError(f"{self.path} is a static archive; link it into a program, or export a shared library")
        platforms.require(self.platform, str(self.path))

    @property
    def platform(self) -> platforms.Platform:
        """A target need not name the system on which it was compiled, nor therefore its C library."""
        if platforms.host_target(self.description.target).get("mtriple"):
            named = platforms.Platform.of(self.description.target)
            return replace(named, architecture=self.description.cpu.architecture)
        here = platforms.host_platform()
        return platforms.Platform(self.description.cpu.architecture, "linux", here.abi * (here.system == "linux"))

    def verify(self) -> None:
        import hashlib

        if not self.description.weights_sha256:
            cause = "compile it again" if self.description.weights.size else "TVM has built it, and stores them"
            raise LibraryError(f"{self.path} has no checksum of its weights; {cause}")
        if hashlib.sha256(self.weights()).hexdigest() != self.description.weights_sha256:
            raise LibraryError(f"the weights of {self.path} are damaged; copy or export it again")

    def weights(self) -> memoryview:
        stored = self.description.weights
        if stored.file is None:
            return memoryview(self.image)[self._embedded]
        if self._separate is None:
            path = self.path.resolve().parent / Path(stored.file).name
            if not path.exists():
                raise LibraryError(f"{self.path} keeps its weights in {path}, which is missing; copy it there too")
            separate = _map(path)
            if len(separate) != stored.size:
                raise LibraryError(
                    f"{path} has {len(separate)} bytes instead of {stored.size}; copy or export it again"
                )
            self._separate = separate
        return memoryview(self._separate)

    def damaged(self) -> LibraryError:
        return LibraryError(f"{self.path} is truncated or damaged; copy or export it again")

    def _contents(self) -> header.Contents:
        is_elf = self.kind == platforms.SYSTEMS["linux"]
        contents = (note.find(self.image) if is_elf else None) or header.find(self.image)
        if contents is None:
            raise LibraryError(f"{self.path} is a binary that relay_onnx did not make")
        if contents.format > header.FORMAT:
            raise LibraryError(
                f"{self.path} has format version {contents.format}, and this relay_onnx reads up to version "
                f"{header.FORMAT}; upgrade it"
            )
        return contents


def _map(path: Path) -> mmap.mmap:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
            raise LibraryError(f"{path} is {'empty' if stat.S_ISREG(status.st_mode) else 'not a file'}")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise LibraryError(f"cannot read {path}: {error.strerror}") from None

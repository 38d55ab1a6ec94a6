"""The architecture, the operating system and the C library that a library is for."""

from __future__ import annotations

import functools
import platform
import re
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from relay_onnx.errors import LibraryError, UnsupportedError


class System(NamedTuple):
    title: str
    suffix: str
    """Of a library."""
    magic: bytes
    """What a library starts with."""


SYSTEMS = {
    "linux": System("Linux", ".so", b"\x7fELF"),
    "windows": System("Windows", ".dll", b"MZ"),
    "macos": System("macOS", ".dylib", b"\xcf\xfa\xed\xfe"),
    "wasm": System("WebAssembly", ".wasm", b"\0asm"),
}

ARCHIVE = System("static linking", ".a", b"!<arch>\n")

_SPELLINGS = {
    "linux": r"linux(?:-(?P<abi>[a-z]+)\.?(?P<version>\d+(?:\.\d+)*)?)?",
    "windows": r"(?:mingw32|windows(?:-(?P<abi>[a-z]+))?)",
    "macos": r"(?:darwin[\d.]*|macosx?\.?(?P<version>\d+(?:\.\d+)*)?)",
}
"""What may follow the architecture and any vendor in a triple."""

_USUAL_ABIS = {"linux": "gnu", "windows": "gnu"}

EXAMPLES = "x86_64-linux-gnu.2.17, aarch64-linux-musl, x86_64-windows-gnu or aarch64-apple-macos"


@dataclass(frozen=True)
class Platform:
    architecture: str
    system: str
    abi: str = ""
    version: str = ""
    """The oldest glibc or macOS that it has to run on."""

    @staticmethod
    def named(triple: str) -> Platform:
        architecture = architecture_of(triple)
        if architecture == "wasm32":
            return Platform(architecture, "wasm")
        for system, spelling in _SPELLINGS.items():
            if found := re.fullmatch(rf"\w+(?:-\w+)?-{spelling}", triple):
                parts = found.groupdict()
                abi = parts.get("abi") or _USUAL_ABIS.get(system, "")
                return Platform(architecture, system, abi, parts.get("version") or "")
        raise UnsupportedError(f"-mtriple={triple} is not supported; use one like {EXAMPLES}")

    @staticmethod
    def of(target: Mapping[str, Any]) -> Platform:
        triple = host_target(target).get("mtriple")
        return Platform.named(triple) if triple else host_platform()

    @property
    def suffix(self) -> str:
        return SYSTEMS[self.system].suffix

    def __str__(self) -> str:
        """As zig spells it."""
        if self.system == "wasm":
            return self.architecture
        triple = "-".join(filter(None, (self.architecture, self.system, self.abi)))
        return f"{triple}.{self.version}" if self.version else triple


def architecture_of(triple: str) -> str:
    name = triple.partition("-")[0].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


@functools.cache
def host_platform() -> Platform:
    system = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
    if system == "windows":  # `platform` would start a process
        return Platform(architecture_of(sysconfig.get_platform().removeprefix("win-")), system, "gnu")
    abi = "" if system == "macos" else "gnu" if platform.libc_ver()[0] == "glibc" else "musl"
    return Platform(architecture_of(platform.machine()), system, abi)


def host_target(target: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a target that says for which CPU to compile."""
    return target if target["kind"] == "llvm" else target.get("host") or {}


def kind_of(start: bytes) -> System | None:
    """What a file is for, by its first bytes."""
    return next((kind for kind in (*SYSTEMS.values(), ARCHIVE) if start.startswith(kind.magic)), None)


def require(wanted: Platform, what: str) -> None:
    here = host_platform()
    if wanted.system == "wasm":
        raise LibraryError(f"{what} was compiled for WebAssembly; run it in Node or a browser")
    if wanted.architecture != here.architecture:
        raise LibraryError(f"{what} was compiled for {wanted.architecture}, and this machine is {here.architecture}")
    if replace(wanted, version="") != here:
        raise LibraryError(f"{what} was compiled for {wanted}, and this machine is {here}")

"""The C compiler for a platform: the machine's own, a cross compiler, or zig."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relay_onnx.errors import ToolchainError
from relay_onnx.runtime.platforms import Platform, host_platform, host_target
from relay_onnx.scratch import check_room

_ZIG_ADVICE = "run `pip install ziglang`, which the extra `cross` brings"


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    """With any options of its own."""
    platform: Platform

    @property
    def is_zig(self) -> bool:
        return "cc" in self.command and any(Path(word).stem in ("zig", "ziglang") for word in self.command)

    def run(self, arguments: Sequence[str], folder: Path) -> Path:
        """The last argument names the output."""
        _run([*self._driver(), *arguments], folder)
        if not (folder / arguments[-1]).is_file():
            raise ToolchainError(f"{self.command[0]} wrote no output; is it a C compiler?")
        return folder / arguments[-1]

    def archive(self, objects: Sequence[str], folder: Path) -> Path:
        if self.is_zig:
            archiver = [*self.command[: self.command.index("cc")], "ar"]
        else:
            archiver = [_run([*self.command, "-print-prog-name=ar"], folder).strip()]
        _run([*archiver, "rcs", "out.a", *objects], folder)
        return folder / "out.a"

    def _driver(self) -> Sequence[str]:
        return self.command


class ZigForWindows(Compiler):
    """Only the clang and the linker within zig.

    `zig cc` would first spend minutes on building MinGW's libraries, and under Wine 8 it cannot lock its cache.
    """

    def _driver(self) -> Sequence[str]:
        zig = self.command[0]
        headers = (Path(zig).parent / "lib" / name for name in ("include", "libc/include/any-windows-any"))
        library = ["-D__MSVCRT_VERSION__=0xE00", "-D__USE_MINGW_ANSI_STDIO=0"]  # the universal one, with its printf
        options = ["--target=x86_64-w64-windows-gnu", "-mno-incremental-linker-compatible", "-Qunused-arguments"]
        return [zig, "clang", *options, *library, "-nostdinc", *(f"-isystem{folder}" for folder in headers)]

    def link_dll(self, objects: Sequence[str], imports: Iterable[Path], folder: Path, name: str) -> Path:
        """Each of the `imports` is a .def file with functions of one of the system's DLLs."""
        zig = self.command[0]
        inputs = list(objects)
        for definitions in imports:
            inputs.append(f"{definitions.stem}.lib")
            _run([zig, "dlltool", "-m", "i386:x86-64", "-d", str(definitions), "-l", inputs[-1]], folder)
        _run([zig, "lld-link", "-lldmingw", "-dll", "-noentry", "-timestamp:0", *inputs, f"-out:{name}"], folder)
        return folder / name


def find_compiler(target: Mapping[str, Any], cc: str | os.PathLike[str] | None = None) -> Compiler:
    """The one that was asked for, or else the usual one for the target."""
    platform = Platform.of(target)
    if cc is None and platform == host_platform():
        cc = os.environ.get("CC") or None
    if cc is not None:
        name = os.fspath(cc)
        words = [name] if shutil.which(name) else _words(name)
        if not words or not (program := shutil.which(words[0])):
            raise ToolchainError(f"making a library needs a C compiler, and {name!r} was not found; check its name")
        return Compiler((os.path.abspath(program), *words[1:]), platform)
    names = list(_usual_names(platform, host_target(target).get("mtriple", "")))
    for program in filter(None, map(shutil.which, names)):
        return Compiler((os.path.abspath(program),), platform)
    is_for_zig = platform.abi in ("", "gnu", "musl")
    if is_for_zig and (zig := _zig()):
        kind = ZigForWindows if platform.system == "windows" else Compiler
        return kind((zig, "cc", *_zig_options(platform)), platform)
    ways = [_ZIG_ADVICE] * is_for_zig + [f"install {name}" for name in names[-1:]] + ["name one with --cc"]
    raise ToolchainError(f"making a library for {platform} needs a C compiler for it; {', or '.join(ways)}")


def _usual_names(platform: Platform, triple: str) -> Iterator[str]:
    """Only zig can link with a C library that is older than its own."""
    if platform.system == "windows" or platform.system == "wasm" or platform.version:
        return
    if platform == host_platform():
        yield from ("cc", "clang", "gcc")
    elif platform.system == "linux":
        yield from (f"{triple}-gcc", f"{platform}-gcc")


def _zig() -> str | None:
    package = importlib.util.find_spec("ziglang")
    return shutil.which("zig", path=os.path.dirname(package.origin)) if package and package.origin else None


def _zig_options(platform: Platform) -> list[str]:
    """By default it would add debugging information and a sanitiser."""
    target = ["wasm32-wasi", "-msimd128"] if platform.system == "wasm" else [str(platform)]
    return ["-target", *target, "-g0", "-fno-sanitize=undefined"]


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\", "/") if sys.platform == "win32" else command)
    except ValueError:
        return []


def _run(command: Sequence[str], folder: Path) -> str:
    settings = {
        "LC_ALL": "C",  # its words tell a full disk from other faults
        "ZIG_LOCAL_CACHE_DIR": str(folder / "zig-cache"),  # or zig would keep every model's weights
        "ZERO_AR_DATE": "1",
    }
    try:
        result = subprocess.run(
            command, cwd=folder, env=os.environ | settings, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode != 0:
        said = result.stderr.decode(errors="replace").strip().splitlines()[-10:]
        check_room("\n".join(said))
        raise ToolchainError("\n  ".join([f"{command[0]} failed with status {result.returncode}", *said]))
    return os.fsdecode(result.stdout)

"""From object files to a shared library, with the system's C compiler."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from relay_onnx.errors import Error, ToolchainError, UnsupportedError
from relay_onnx.runtime import cpu
from relay_onnx.scratch import check_room, scratch_folder

NATIVE = Path(__file__).parents[1] / "runtime" / "native"

_DEVICE_SOURCES = {"llvm": "cpu.c", "cuda": "cuda.c"}
_SYSTEM_LIBRARIES = ("-Wl,--as-needed", "-lm", "-ldl", "-pthread")

Compiler = tuple[str, ...]
"""A command, with any options of its own."""

_runtimes: dict[tuple[Compiler, str], bytes] = {}
_compiling = threading.Lock()
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


def find_compiler(target: Mapping[str, Any], cc: str | os.PathLike[str] | None = None) -> Compiler:
    """The one that was asked for, or else the usual one for the target."""
    triple = cpu.host_target(target).get("mtriple", "")
    if "linux" not in (triple or sys.platform):
        raise UnsupportedError(f"libraries can be made only for Linux, not for {triple or sys.platform}")
    architecture = cpu.architecture_of(triple or cpu.host_architecture())
    if cc is not None:
        candidates = [os.fspath(cc)]
        advice = "check its name"
    elif architecture == cpu.host_architecture():
        candidates = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
        advice = "install gcc, or name a C compiler with --cc or CC"
    else:
        candidates = list(dict.fromkeys([f"{triple}-gcc", f"{architecture}-linux-gnu-gcc"]))
        advice = (
            f"install a cross compiler (Debian: gcc-{architecture.replace('_', '-')}-linux-gnu), or name one with --cc"
        )
    for candidate in candidates:
        words = [candidate] if shutil.which(candidate) else _words(candidate)
        if words and (program := shutil.which(words[0])):
            return (os.path.abspath(program), *words[1:])
    raise ToolchainError(f"making a library needs a C compiler, and {candidates[0]!r} was not found; {advice}")


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []


def link(compiler: Compiler, folder: Path, files: Mapping[str, bytes], *present: str) -> Path:
    """Make a library in a scratch folder, from objects and assembly, and from objects that are there already."""
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    _run(
        compiler, ["-shared", "-fPIC", "-Wl,-z,noexecstack", *files, *present, *_SYSTEM_LIBRARIES, "-o", "out"], folder
    )
    return folder / "out"


def assemble(compiler: Compiler, folder: Path, assembly: str) -> str:
    """Gives the object's name."""
    (folder / "data.s").write_text(assembly)
    _run(compiler, ["-c", "data.s", "-o", "data.o"], folder)
    return "data.o"


def runtime_source(kind: str) -> str:
    """All that a library has besides its model, for a kind of target."""
    parts = ("heap.c", "journal.c", "model.c", "state.c", "tvm_entry.c", _DEVICE_SOURCES[kind])
    return "#define _GNU_SOURCE\n" + "".join(f'#include "{part}"\n' for part in parts)


def runtime_object(compiler: Compiler, kind: str) -> bytes:
    with _compiling:
        if (compiler, kind) not in _runtimes:
            with scratch_folder() as folder:
                (folder / "runtime.c").write_text(runtime_source(kind))
                options = ["-std=c11", "-O1", "-fPIC", f"-I{NATIVE / 'library'}"]
                _run(compiler, [*options, "-c", "runtime.c", "-o", "runtime.o"], folder)
                _runtimes[compiler, kind] = (folder / "runtime.o").read_bytes()
        return _runtimes[compiler, kind]


def prepare_runtime(target: Mapping[str, Any]) -> None:
    """Compile the runtime while TVM compiles the model. What goes wrong is reported when it is needed."""

    def prepare(compiler: Compiler) -> None:
        with contextlib.suppress(Error, OSError):
            runtime_object(compiler, target["kind"])

    with contextlib.suppress(Error):
        compiler = find_compiler(target)
        if (compiler, target["kind"]) not in _runtimes:
            threading.Thread(target=prepare, args=[compiler]).start()


def _run(compiler: Compiler, arguments: Sequence[str], folder: Path) -> None:
    try:
        result = subprocess.run(
            [*compiler, *arguments],
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},  # its words tell a full disk from other faults
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {compiler[0]}: {error.strerror}") from None
    if result.returncode != 0:
        said = result.stderr.decode(errors="replace").strip().splitlines()[-10:]
        check_room("\n".join(said))
        raise ToolchainError("\n  ".join([f"{compiler[0]} failed with status {result.returncode}", *said]))
    if not (folder / arguments[-1]).is_file():
        raise ToolchainError(f"{compiler[0]} wrote no output; is it a C compiler?")

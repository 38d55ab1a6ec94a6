"""From a compiled module to a shared library, with the system's C compiler."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from relay_onnx.errors import ToolchainError, UnsupportedError
from relay_onnx.runtime import cpu
from relay_onnx.runtime.artifact import Artifact
from relay_onnx.scratch import check_room, scratch_folder

NATIVE = Path(__file__).parent / "native"

_FATBIN_ASSEMBLY = b"""
    .section .nv_fatbin, "a", %progbits
    .balign 16
    .globl device_fatbin
    .hidden device_fatbin
device_fatbin:
    .incbin "kernels.fatbin"
"""

Compiler = tuple[str, ...]
"""A command, with any options of its own."""


def find_compiler(target: Mapping[str, Any], cc: str | os.PathLike[str] | None = None) -> Compiler:
    """The one that was asked for, or else the usual one for the target."""
    triple = cpu.host_target(target).get("mtriple", "")
    if "linux" not in (triple or sys.platform):
        raise UnsupportedError(f"libraries can be made only for Linux, not for {triple or sys.platform}")
    architecture = cpu.architecture_of(triple or cpu.host_architecture())
    if cc is not None:
        candidates, advice = [os.fspath(cc)], "check its name"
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


def link(artifact: Artifact, compiler: Compiler, folder: Path, extra: Sequence[str] = ()) -> Path:
    """Make a library in a scratch folder, from the module and the `extra` files that are already there."""
    objects = dict(artifact.objects)
    if artifact.fatbin:
        (folder / "kernels.fatbin").write_bytes(artifact.fatbin)
        objects |= {"cuda.o": _native_object(compiler, "cuda.c"), "fatbin.s": _FATBIN_ASSEMBLY}
        extra = [*extra, "-ldl", "-Wl,-z,nodelete"]  # tensors on the GPU are released by the library's code
    elif artifact.dialect == "relax":
        objects["pool.o"] = _native_object(compiler, "pool.c")
    for name, contents in objects.items():
        (folder / name).write_bytes(contents)
    _run(compiler, ["-shared", "-fPIC", "-Wl,-z,noexecstack", *objects, *extra, "-lm", "-pthread", "-o", "out"], folder)
    return folder / "out"


def linked(artifact: Artifact, compiler: Compiler) -> bytes:
    """A library of the code alone, to be loaded and not kept."""
    with scratch_folder() as folder:
        return link(artifact, compiler, folder).read_bytes()


def ffi_include_folders() -> list[str]:
    from tvm_ffi import libinfo

    return [libinfo.find_include_path(), libinfo.find_dlpack_include_path()]


@functools.cache
def _native_object(compiler: Compiler, source: str) -> bytes:
    options = ["-std=c11", "-O2", "-fPIC", *(f"-I{folder}" for folder in ffi_include_folders())]
    with scratch_folder() as folder:
        _run(compiler, [*options, "-c", str(NATIVE / source), "-o", "native.o"], folder)
        return (folder / "native.o").read_bytes()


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

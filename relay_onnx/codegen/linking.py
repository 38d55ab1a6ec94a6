"""From object files to a shared library, or to a module for WebAssembly."""

import contextlib
import mmap
import os
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from relay_onnx.codegen.toolchain import Compiler, ZigForWindows, find_compiler
from relay_onnx.errors import Error, ToolchainError
from relay_onnx.runtime import header
from relay_onnx.runtime.platforms import SYSTEMS, Platform, kind_of
from relay_onnx.scratch import scratch_folder

NATIVE = Path(__file__).parents[1] / "runtime" / "native"

_COMMON_PARTS = ("heap.c", "journal.c", "levels.c", "model.c", "state.c")

_FOR_JAVASCRIPT = ("malloc", "aligned_alloc", "free", "relay_onnx_header", "relay_onnx_entry", "relay_onnx_state_entry")
"""Besides the C interface."""

_LINK_OPTIONS = {
    "linux": ("-shared", "-fPIC", "-Wl,-z,noexecstack", "-Wl,--as-needed", "-lm", "-ldl", "-pthread"),
    "windows": ("-shared",),
    "macos": ("-shared",),
    "wasm": ("-mexec-model=reactor", "-Os", "-s", "-Wl,-z,stack-size=2097152"),
}

_objects: dict[tuple[Compiler, tuple[str, ...]], bytes] = {}
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def link(compiler: Compiler, folder: Path, files: Mapping[str, bytes], *present: str, name: str = "model") -> Path:
    """Make a library in a scratch folder, from objects and assembly, and from objects that are there already."""
    platform = compiler.platform
    for file_name, contents in files.items():
        (folder / file_name).write_bytes(contents)
    inputs = [*files, *present]
    output = f"{name}{platform.suffix}"
    if isinstance(compiler, ZigForWindows):
        (folder / "missing.o").write_bytes(compiled(compiler, ["../windows/missing.c"]))
        objects = [_assembled(compiler, folder, file) if file.endswith(".s") else file for file in inputs]
        return compiler.link_dll([*objects, "missing.o"], sorted(NATIVE.glob("windows/*.def")), folder, output)
    options = list(_LINK_OPTIONS[platform.system])
    if platform.system == "wasm":
        interface = re.findall(r"(relay_onnx_\w+)\(", (NATIVE / "bundle" / "running.h").read_text("utf-8"))
        options += [f"-Wl,--export={symbol}" for symbol in dict.fromkeys([*interface, *_FOR_JAVASCRIPT])]
    library = compiler.run([*inputs, *options, "-o", output], folder)
    _check_platform(compiler, library)
    return library


def _check_platform(compiler: Compiler, library: Path) -> None:
    """A compiler that the user has named may be for another C library, and link without complaint."""
    platform = compiler.platform
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        is_right = kind_of(image[:8]) == SYSTEMS[platform.system]
        code = image[: image.find(header.MAGIC)] if platform.abi == "musl" or platform.version else b""
    needed = [tuple(map(int, version)) for version in re.findall(rb"\0GLIBC_(\d+)\.(\d+)", code)]
    newest = tuple(map(int, platform.version.split("."))) if platform.abi == "gnu" and platform.version else ()
    if not is_right or any(version > newest for version in needed):
        raise ToolchainError(f"{compiler.command[0]} does not link for {platform}; name another compiler, or none")


def assemble(compiler: Compiler, folder: Path, assembly: str) -> str:
    """Gives the object's name."""
    (folder / "data.s").write_text(assembly)
    return _assembled(compiler, folder, "data.s")


def _assembled(compiler: Compiler, folder: Path, file: str) -> str:
    return compiler.run(["-c", file, "-o", f"{file.removesuffix('.s')}.o"], folder).name


def runtime_parts(platform: Platform, kind: str, *, for_tvm: bool = True) -> tuple[str, ...]:
    """All that a library has besides its model, for a kind of target."""
    if platform.system == "wasm":
        return (*_COMMON_PARTS, "wasm.c")
    device = "cuda.c" if kind == "cuda" else "cpu.c"
    return (*_COMMON_PARTS, device, *["tvm_entry.c"] * (for_tvm and platform.system != "windows"))


INTERFACE_PARTS = ("../bundle/running.h",)
"""The C interface, for what is not loaded from a file."""


def compiled(compiler: Compiler, parts: Sequence[str]) -> bytes:
    """An object with these files of the runtime."""
    key = compiler, tuple(parts)
    with _compiling:
        if key not in _objects:
            source = "#define _GNU_SOURCE\n" + "".join(f'#include "{part}"\n' for part in parts)
            _objects[key] = compile_source(compiler, source)
        return _objects[key]


def compile_source(compiler: Compiler, source: str) -> bytes:
    """As machine code, whatever the compiler's own options say."""
    options = ["-std=c11", "-O1", "-fno-lto", f"-I{NATIVE}", f"-I{NATIVE / 'library'}"]
    options += ["-fPIC"] if compiler.platform.system in ("linux", "macos") else []
    with scratch_folder() as folder:
        (folder / "part.c").write_text(source)
        return compiler.run([*options, "-c", "part.c", "-o", "part.o"], folder).read_bytes()


def prepare_runtime(target: Mapping[str, Any]) -> None:
    """Compile the runtime while TVM compiles the model. What goes wrong is reported when it is needed."""

    def prepare(compiler: Compiler, parts: Sequence[str]) -> None:
        with contextlib.suppress(Error, OSError):
            compiled(compiler, parts)

    with contextlib.suppress(Error):
        compiler = find_compiler(target)
        parts = runtime_parts(compiler.platform, target["kind"])
        if (compiler, parts) not in _objects:
            threading.Thread(target=prepare, args=[compiler, parts]).start()

"""A folder with everything that a program in C, or one in JavaScript, needs to run a model."""

import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relay_onnx.codegen.artifact import Artifact
from relay_onnx.codegen.linking import NATIVE
from relay_onnx.codegen.toolchain import Compiler, find_compiler
from relay_onnx.errors import InputError, LibraryError, UnsupportedError
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.model import Model, executable_of, signature_of
from relay_onnx.runtime.platforms import host_platform

_EDITABLE = ("example.c", "example.mjs", "index.html")


class Bundle:
    """Making one checks all that it can, so that a mistake shows before the model is compiled."""

    def __init__(self, folder: Path, target: Mapping[str, Any], cc: str | None) -> None:
        self.folder = folder
        self._cc = cc
        compiler = find_compiler(target, cc)
        self._library = f"model{compiler.platform.suffix}"
        self._is_for_c = compiler.platform.system != "wasm"
        sources = (
            [*NATIVE.glob("*.h"), *(NATIVE / "bundle").iterdir()] if self._is_for_c else (NATIVE / "web").iterdir()
        )
        self._files = {source.name: source.read_text("utf-8") for source in sources}
        is_ours = (folder / ("relay_onnx.h" if self._is_for_c else "relay_onnx.mjs")).exists()
        for name in list(self._files):
            if (folder / name).exists() and not is_ours:
                raise InputError(f"the bundle would overwrite {folder / name}; choose an empty folder")
            if (folder / name).exists() and name in _EDITABLE:
                del self._files[name]
        settings = _build_settings(compiler, is_named=cc is not None) | {"LIBRARY": self._library}
        for name in self._files.keys() & {"Makefile", "CMakeLists.txt"}:
            self._files[name] = re.sub("@([A-Z]+)@", lambda found: settings[found[1]], self._files[name])

    def write(self, model: Model) -> None:
        if installed_dialect() == "relay" and not isinstance(executable_of(model), Artifact):
            raise UnsupportedError("on Relay, a bundle needs our own kernels")
        files = self._files | ({"example_sizes.h": _example_sizes(model)} if self._is_for_c else {})
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            model.export(self.folder / self._library, cc=self._cc)
            for name, text in files.items():
                (self.folder / name).unlink(missing_ok=True)  # it may be a link to something else
                (self.folder / name).write_bytes(text.encode())
        except OSError as error:
            raise LibraryError(f"cannot write the bundle {self.folder}: {error.strerror}") from error


def _build_settings(compiler: Compiler, is_named: bool) -> dict[str, str]:
    platform = compiler.platform
    is_usual = platform == host_platform() and not is_named and not compiler.is_zig
    libraries = ["-ldl"] if platform.system == "linux" else []  # it is a part of the C library from glibc 2.34 on
    if platform.abi == "musl" and compiler.is_zig:
        libraries.append("-dynamic")  # zig would link statically, and such a program can load nothing
    return {
        "CC": "cc" if is_usual else shlex.join(_portable(compiler)).replace("$", "$$").replace("#", r"\#"),
        "LDLIBS": " ".join(libraries),
        "EXE": ".exe" if platform.system == "windows" else "",
    }


def _example_sizes(model: Model) -> str:
    def literal(text: str) -> str:
        """A dim's name may be any text."""
        return "".join(
            chr(byte) if re.fullmatch(rb"[\w =\[\].]", bytes([byte])) else f"\\{byte:03o}" for byte in text.encode()
        )

    settings = "".join(f'"{literal(name)}={size}", ' for name, size in signature_of(model).example_sizes)
    comment = "/* Sizes that the model accepts, for the open dims that cannot be 1. */"
    return f"{comment}\nstatic const char *const EXAMPLE_SIZES[] = {{{settings}NULL}};\n"


def _portable(compiler: Compiler) -> list[str]:
    """The command without its folder, where PATH finds it anyway."""
    program, *options = compiler.command
    name = Path(program).name
    return [name if shutil.which(name) == program else program, *options]

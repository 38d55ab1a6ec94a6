"""A folder with everything that a C program needs to run a model."""

import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relay_onnx.codegen import linking
from relay_onnx.codegen.artifact import Artifact
from relay_onnx.errors import InputError, LibraryError, UnsupportedError
from relay_onnx.runtime import cpu
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.model import Model, executable_of, signature_of


class Bundle:
    """Making one checks all that it can, so that a mistake shows before the model is compiled."""

    def __init__(self, folder: Path, target: Mapping[str, Any], cc: str | None) -> None:
        self.folder = folder
        self._cc = cc
        sources = [*linking.NATIVE.glob("*.h"), *(linking.NATIVE / "bundle").iterdir()]
        if not (folder / "relay_onnx.h").exists():
            for source in sources:
                if (folder / source.name).exists():
                    raise InputError(f"the bundle would overwrite {folder / source.name}; choose an empty folder")
        compiler = linking.find_compiler(target, cc)
        is_native = cpu.required_by(target).architecture == cpu.host_architecture()
        command = "cc" if is_native and cc is None else shlex.join(_portable(compiler))
        self._files = {source.name: source.read_text().replace("@CC@", command).encode() for source in sources}
        if (folder / "example.c").exists():  # it is there to be edited
            del self._files["example.c"]

    def write(self, model: Model) -> None:
        if installed_dialect() == "relay" and not isinstance(executable_of(model), Artifact):
            raise UnsupportedError("on Relay, a bundle needs our own kernels")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            model.export(self.folder / "model.so", cc=self._cc)
            for name, contents in (self._files | {"example_sizes.h": _example_sizes(model)}).items():
                (self.folder / name).unlink(missing_ok=True)  # it may be a link to something else
                (self.folder / name).write_bytes(contents)
        except OSError as error:
            raise LibraryError(f"cannot write the bundle {self.folder}: {error.strerror}") from error


def _example_sizes(model: Model) -> bytes:
    def literal(text: str) -> str:
        """A dim's name may be any text."""
        return "".join(
            chr(byte) if re.fullmatch(rb"[\w =\[\].]", bytes([byte])) else f"\\{byte:03o}" for byte in text.encode()
        )

    settings = "".join(f'"{literal(name)}={size}", ' for name, size in signature_of(model).example_sizes)
    comment = "/* Sizes that the model accepts, for the open dims that cannot be 1. */"
    return f"{comment}\nstatic const char *const EXAMPLE_SIZES[] = {{{settings}NULL}};\n".encode()


def _portable(compiler: linking.Compiler) -> list[str]:
    """The command without its folder, where PATH finds it anyway."""
    name = Path(compiler[0]).name
    return [name if shutil.which(name) == compiler[0] else compiler[0], *compiler[1:]]

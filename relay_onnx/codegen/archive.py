"""Static archives. Each has a runtime of its own under names of its own, so that a program may hold several."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from relay_onnx.codegen import linking
from relay_onnx.codegen.toolchain import Compiler
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.runtime import publishing

MAX_WEIGHT_BYTES = 3 << 29
"""A program's code has to reach its data within 2 GB."""

_PREFIXES = ("relay_onnx_", "__TVMBackend")
"""Every global symbol of a model and of its runtime has one."""

_FLOAT16_HELPERS = ("__extendhfsf2", "__truncsfhf2")
_FLOAT16_SECTION = b".text.tvm.fp16.conv"
"""There TVM defines them, weakly and for its own CPU level. They would replace the program's and other models'."""

_MARK = "/* relay-onnx wrote this header, and replaces it with its archive. */"

_HEADER = """{mark}
#ifndef RELAY_ONNX_CREATE_{name}_H
#define RELAY_ONNX_CREATE_{name}_H

#include "relay_onnx.h"

#ifdef __cplusplus
extern "C" {{
#endif

/* The model that is linked into this program. With 0 threads it uses every core that the process may. NULL on failure.
 * {libraries} */
RelayOnnxModel *relay_onnx_create_{name}(int threads);

#ifdef __cplusplus
}}
#endif
#endif
"""

_CREATE = """
#include "ports.h"

extern INTERNAL const Entry {entry};
extern INTERNAL const StateEntry {states};
INTERNAL RelayOnnxModel *relay_onnx_start(const Entry *, const StateEntry *, const void *, int);

RelayOnnxModel *relay_onnx_create_{name}(int threads) {{ return relay_onnx_start(&{entry}, &{states}, NULL, threads); }}
"""


@dataclass(frozen=True)
class Archive:
    path: Path

    @property
    def header(self) -> Path:
        return self.path.with_name(f"{self.path.stem.removeprefix('lib') or self.path.stem}.h")

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", self.header.stem, flags=re.ASCII)

    def check(self, weight_bytes: int = 0) -> None:
        if self.header.stem.lower() == "relay_onnx":
            raise InputError(f"the header of {self.path} would be relay_onnx.h; name the archive for its model")
        if self.header.exists() and not self.header.read_bytes().startswith(_MARK.encode()):
            raise InputError(f"the archive's header would overwrite {self.header}; choose another name or folder")
        if weight_bytes > MAX_WEIGHT_BYTES:
            raise UnsupportedError(
                f"a static archive holds at most {MAX_WEIGHT_BYTES / 2**30} GiB of weights, and this model has "
                f"{weight_bytes / 2**30:.1f}; export a shared library"
            )

    def private(self, symbol: str) -> str:
        """It is as long as the symbol, so that it can take that one's place in an object of any format."""
        prefix = next(prefix for prefix in (*_PREFIXES, *_FLOAT16_HELPERS) if symbol.startswith(prefix))
        return f"r{hashlib.sha256(f'{self.name} {prefix}'.encode()).hexdigest()}"[: len(prefix)] + symbol[len(prefix) :]

    def write(self, compiler: Compiler, folder: Path, objects: Mapping[str, bytes], data: str, kind: str) -> None:
        """`data` is an object in the folder, whose symbols are `private` already."""
        runtime = linking.compiled(compiler, linking.runtime_parts(compiler.platform, kind, for_tvm=False))
        entries = {"entry": self.private("relay_onnx_entry"), "states": self.private("relay_onnx_state_entry")}
        members = {name: self._renamed(contents) for name, contents in {"runtime.o": runtime, **objects}.items()}
        members["create.o"] = linking.compile_source(compiler, _CREATE.format(name=self.name, **entries))
        members["interface.o"] = linking.compiled(compiler, linking.INTERFACE_PARTS)  # the first archive's serves all
        for name, contents in members.items():
            (folder / name).write_bytes(contents)
        archive = compiler.archive([*members, data], folder)

        needed = ["-lm", "-pthread", *["-ldl"] * (kind == "cuda")] if compiler.platform.system == "linux" else []
        libraries = f"Link with the archive{', and then with ' * bool(needed)}{' '.join(needed)}."
        header = _HEADER.format(mark=_MARK, name=self.name, libraries=libraries)
        publishing.replace(self.path.with_name("relay_onnx.h"), [(linking.NATIVE / "relay_onnx.h").read_bytes()])
        publishing.replace(self.header, [header.encode()])
        publishing.replace(self.path, publishing.blocks_of(archive))

    def _renamed(self, contents: bytes) -> bytes:
        prefixes = _PREFIXES + _FLOAT16_HELPERS * (_FLOAT16_SECTION in contents)
        symbols = rf"(?:{'|'.join(prefixes)})\w*".encode()
        return re.sub(symbols, lambda found: self.private(found[0].decode()).encode(), contents)

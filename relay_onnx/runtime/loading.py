"""Loading a library. Nothing in it runs until all that can be checked has been."""

import os
from pathlib import Path

from relay_onnx.runtime import cpu, publishing
from relay_onnx.runtime.engine import LoadedCode, NativeEngine
from relay_onnx.runtime.library import Library
from relay_onnx.runtime.model import Engine, Model, start


class _Loaded:
    """See `model.Executable`."""

    def __init__(self, library: Library) -> None:
        description = library.description
        self._library = library
        self.signature = description.signature
        self.takes_gpu_tensors = description.target["kind"] == "cuda" and (
            library.format > 1 or description.dialect == "relax"
        )

    def start(self, threads: int) -> Engine:
        library = self._library
        library.require_loadable()
        cpu.require(library.description.cpu, str(library.path))
        if library.format == 1:
            from relay_onnx.runtime.format1.loading import start_library

            return start_library(library, threads)
        weights = library.weights()
        code = LoadedCode(library.code(), str(library.path))
        return NativeEngine(code, weights, self.signature, library.description.target, threads)

    def export(self, path: Path, cc: str | os.PathLike[str] | None) -> None:
        library = self._library
        publishing.check_suffix(path, library.platform)
        publishing.publish(path, [memoryview(library.image)], library.description.weights.file, [library.weights()])


def load(path: str | os.PathLike[str], threads: int | None = None, *, verify: bool = False) -> Model:
    """Load an exported library, which runs its code. `threads` is by default every core that this process may use.

    `verify` first reads all the weights, and compares them with their checksum.
    """
    library = Library(path)
    if verify:
        library.verify()
    model = Model(_Loaded(library), threads)
    start(model)
    return model

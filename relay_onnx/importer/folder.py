"""The files that a model's external data may come from."""

import mmap
import os
from pathlib import Path

from relay_onnx.errors import ModelError

_MAP_FROM_BYTES = 1 << 20
"""Smaller files are read. A mapping keeps a descriptor open, and some exporters write a file for each tensor."""

_STORE_MARKER = ".huggingface-shared-blobs"
"""Marks `<cache>/blobs`, where Hugging Face keeps the large files of all repositories as `<2 hex>/<hash>`."""


class Folder:
    """The folder of a model's file, where its external data is."""

    def __init__(self, model: Path) -> None:
        self._path = model.absolute().parent
        self._model_chain = _link_chain(model)
        # A download cache links the model and its data to files in one other folder. A shared store is not such a
        # folder, since it holds other models' files too.
        self._own = {self._path.resolve(), *(step.parent for step in self._model_chain if not _is_shared(step))}
        self._contents: dict[Path, memoryview] = {}

    def __str__(self) -> str:
        return str(self._path)

    def read(self, location: str, what: str) -> memoryview:
        chain = _link_chain(self._path / location)
        path = Path(os.path.realpath(chain[-1]))
        if os.path.isabs(location) or not (self._is_own(path) or self._leads_to_own_store(chain)):
            raise ModelError(f"{what}, which is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{what}, which is missing from {self._path}")
        if path not in self._contents:
            with path.open("rb") as file:
                is_large = path.stat().st_size >= _MAP_FROM_BYTES
                contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
            self._contents[path] = memoryview(contents)
        return self._contents[path]

    def _is_own(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._own))

    def _leads_to_own_store(self, chain: list[Path]) -> bool:
        """Whether one of the model's own links leads into the shared store of the cache that holds the model."""
        if not _is_shared(chain[-1]) or not any(map(self._is_own, chain)):
            return False
        cache = chain[-1].parent.parent.parent
        return any(step.is_relative_to(cache) for step in self._model_chain)


def _link_chain(path: Path) -> list[Path]:
    """The path and each that its links lead to, with their folders resolved."""
    chain: list[Path] = []
    while (path := Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))) not in chain:
        chain.append(path)
        if os.path.islink(path):
            path = path.parent / path.readlink()
    return chain


def _is_shared(file: Path) -> bool:
    return file.parent.name == file.name[:2] and os.path.isfile(file.parent.parent / _STORE_MARKER)

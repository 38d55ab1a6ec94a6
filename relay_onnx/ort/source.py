"""The model of a session: its bytes, its external data, and what the options change in it."""

import io
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from relay_onnx.errors import ModelError
from relay_onnx.ort import errors
from relay_onnx.ort.digests import LARGE_BYTES, FileDigests, digest, digest_of_value, key_of
from relay_onnx.ort.options import SessionOptions

_DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_MAX_MODEL_BYTES = 2**31


class Source:
    """A large file is not even read while the cache has all that is asked of it."""

    def __init__(self, model: str | bytes, options: SessionOptions, digests: FileDigests) -> None:
        self.sizes_by_name = dict(options._sizes_by_name)
        self.sizes_by_denotation = dict(options._sizes_by_denotation)
        self.initializers = {name: np.array(value.numpy()) for name, value in options._initializers.items()}
        self._digests = digests
        self._data_digests: dict[str, str] = {}
        self._bytes: bytes | None = None
        self._file: io.FileIO | None = None
        self.path: Path | None = None
        """External data is found from this."""
        if isinstance(model, bytes):
            self.name = f"a model of {len(model):,} bytes"
            self._bytes = model
            self._digest = digest(model)
            if folder := options._config.get(_DATA_FOLDER_ENTRY):
                self.path = Path(folder, "model.onnx").absolute()
        else:
            self.path = Path(os.path.expanduser(model)).absolute()
            self.name = str(self.path)
            self._digest = self._digest_of_file(self.path)
        initializers = {name: digest_of_value(array) for name, array in self.initializers.items()}
        self.key = key_of(self._digest, self.sizes_by_name, self.sizes_by_denotation, initializers)
        """It covers all but the external data."""

    def _digest_of_file(self, path: Path) -> str:
        try:
            size = path.stat().st_size
            if size >= _MAX_MODEL_BYTES:
                raise errors.InvalidProtobuf(f"{path} is over 2 GB; save its weights as external data")
            if size >= LARGE_BYTES:
                return self._digests.of(path)
            self._bytes = path.read_bytes()
        except (OSError, ValueError) as error:
            raise errors.NoSuchFile(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        return digest(self._bytes)

    def read(self) -> bytes:
        if self._bytes is not None:
            return self._bytes
        try:
            if self._file:
                self._file.seek(0)
            data = self._file.read() if self._file else Path(self.name).read_bytes()
        except OSError:
            data = b""
        if digest(data) != self._digest:
            raise _changed(self.name)
        return data

    def hold(self) -> None:
        """For a model that may be compiled later, when its file may have been removed or replaced."""
        if os.name != "posix":  # there, a file that is open cannot be removed
            self._bytes = self.read()
        elif self._bytes is None:
            self._file = open(self.name, "rb", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def add_data_files(self, locations: Iterable[str]) -> dict[str, str]:
        """Gives their hashes."""
        self._data_digests = {location: self._digest_of_data(location) for location in locations}
        return self._data_digests

    def check_data_files(self) -> None:
        """Code from other data must never be kept under this data's key."""
        for location, expected in self._data_digests.items():
            if self._digest_of_data(location) != expected:
                raise _changed(location)

    def _digest_of_data(self, location: str) -> str:
        if self.path is None:
            raise ModelError(f"the model keeps data in {location!r}; pass the model's path, so that it can be found")
        file = self.path.parent / location
        if not file.is_file():
            raise ModelError(f"the model keeps data in {location!r}, which is missing from {self.path.parent}")
        try:
            return self._digests.of(file)
        except OSError as error:
            raise ModelError(f"cannot read {file}: {error.strerror}") from None


def _changed(file: str) -> ModelError:
    return ModelError(f"{file} has changed since the session was made, and compiling needs it; make a new session")

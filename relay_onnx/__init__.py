"""Import ONNX models into Apache TVM, and compile them ahead of time to shared libraries."""

import importlib
from typing import TYPE_CHECKING, Any

from relay_onnx.errors import Error, InputError, LibraryError, ModelError, ToolchainError, UnsupportedError

if TYPE_CHECKING:
    from relay_onnx.api import build, compile, from_onnx
    from relay_onnx.importer.custom import register_op
    from relay_onnx.runtime import Model, State, load
    from relay_onnx.tuning import tune

__all__ = [
    "Error",
    "InputError",
    "LibraryError",
    "Model",
    "ModelError",
    "State",
    "ToolchainError",
    "UnsupportedError",
    "build",
    "compile",
    "from_onnx",
    "load",
    "register_op",
    "tune",
]

# Loaded on first use, so that running a library imports neither onnx nor TVM's compiler.
_HOMES = {
    "build": "api",
    "compile": "api",
    "from_onnx": "api",
    "Model": "runtime",
    "State": "runtime",
    "load": "runtime",
    "register_op": "importer.custom",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "ort", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Starting a module of TVM's, from a library or fresh from the compiler."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from relay_onnx.elements import Array
from relay_onnx.errors import LibraryError
from relay_onnx.runtime import containers
from relay_onnx.runtime.description import Description, Dialect
from relay_onnx.runtime.header import ALIGNMENT
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.model import Engine
from relay_onnx.runtime.private_copy import private_copy

if TYPE_CHECKING:
    from relay_onnx.runtime.library import Library

_TVM_OF = {"relax": "Relax (TVM 0.20 and later)", "relay": "Relay (TVM 0.19 and earlier)"}


def _runtime(dialect: Dialect) -> ModuleType:
    return importlib.import_module(f"{__package__}.{dialect}")


def start_library(library: Library, threads: int) -> Engine:
    description = library.description
    _check_tvm(library)
    stored = library.weights()
    try:
        weights = [np.ndarray(x.shape, x.dtype, stored, x.offset) for x in description.weights.tensors]
    except (TypeError, ValueError):
        raise library.damaged() from None
    if any(array.size and array.ctypes.data % ALIGNMENT for array in weights):
        raise library.damaged()
    runtime = _runtime(description.dialect)
    with private_copy(library.code(), str(library.path)) as path:
        module = runtime.load_module(path)
    return start_module(module, description, threads, weights)


def start_module(module: Any, description: Description, threads: int, weights: Sequence[Array] = ()) -> Engine:
    engine: Engine
    if description.dialect == "relax" and description.target["kind"] == "cuda":
        from relay_onnx.runtime.format1.cuda import CudaEngine

        engine = CudaEngine(module, description, weights)
    else:
        engine = _runtime(description.dialect).start(module, description, threads, weights)
    squeezed = description.signature.squeezed
    return (lambda inputs: list(containers.squeeze(engine(inputs), squeezed))) if squeezed else engine


def _check_tvm(library: Library) -> None:
    dialect = library.description.dialect
    version = library.description.tvm_version
    if dialect != (installed := installed_dialect()):
        raise LibraryError(
            f"{library.path} was built with {_TVM_OF.get(dialect, dialect)}, but the installed TVM has "
            f"{_TVM_OF[installed]}; compile the model again here, or load it with TVM {version}"
        )
    ours = _runtime(dialect).tvm_version()
    if ours.split(".")[:2] != version.split(".")[:2]:
        raise LibraryError(
            f"{library.path} was built with TVM {version}, whose libraries TVM {ours} cannot run; "
            "compile the model again here"
        )

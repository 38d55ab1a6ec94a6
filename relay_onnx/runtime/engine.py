"""What Model needs from a dialect. `relax_engine` and `relay_engine` each provide it."""

import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from relay_onnx.core.dtypes import Array
from relay_onnx.errors import ToolchainError
from relay_onnx.runtime.artifact import Artifact, Dialect


class Engine(Protocol):
    def __call__(self, inputs: Sequence[Array], /) -> list[Array]:
        """Run on the flat tensors of the main function, in their storage dtypes. Several threads may call at once.

        The inputs have been checked, but may be strided, unaligned, read-only or empty. The outputs are writable and
        share memory with nothing. A failed run-time check raises InputError.
        """


class EngineModule(Protocol):
    def Engine(self, artifact: Artifact, threads: int, /) -> Engine: ...

    def load_module(self, path: str, /) -> Any:
        """The TVM module in a shared library. The path may lack the suffix `.so`."""

    def tvm_version(self) -> str: ...


def engine_module(dialect: Dialect) -> EngineModule:
    return cast(EngineModule, importlib.import_module(f"relay_onnx.runtime.{dialect}_engine"))


def tvm_folder() -> Path:
    """Where the package `tvm` is, found without importing it."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or not spec.submodule_search_locations:
        raise ToolchainError("TVM is not installed; run `pip install apache-tvm`")
    return Path(spec.submodule_search_locations[0])


def installed_dialect() -> Dialect:
    return "relay" if (tvm_folder() / "relay" / "__init__.py").is_file() else "relax"

"""Which TVM is installed, found without importing it."""

import importlib.util
from pathlib import Path

from relay_onnx.errors import ToolchainError
from relay_onnx.runtime.description import Dialect


def tvm_folder() -> Path:
    spec = importlib.util.find_spec("tvm")
    if spec is None or not spec.submodule_search_locations:
        raise ToolchainError("TVM is not installed; run `pip install apache-tvm`")
    return Path(spec.submodule_search_locations[0])


def installed_dialect() -> Dialect:
    return "relay" if (tvm_folder() / "relay" / "__init__.py").is_file() else "relax"

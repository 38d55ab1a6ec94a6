"""Which TVM is installed, found without importing it."""

import importlib.util
import re
from pathlib import Path

from relay_onnx.errors import ToolchainError
from relay_onnx.runtime.description import Dialect

_OLDEST_TVM = (0, 14)


def tvm_folder() -> Path:
    spec = importlib.util.find_spec("tvm")
    if spec is None or not spec.submodule_search_locations:
        raise ToolchainError("TVM is not installed; run `pip install apache-tvm`")
    return Path(spec.submodule_search_locations[0])


def check_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TVM:
        oldest = ".".join(map(str, _OLDEST_TVM))
        raise ToolchainError(f"TVM {version} is installed, and relay_onnx needs {oldest} or later")


def installed_dialect() -> Dialect:
    return "relay" if (tvm_folder() / "relay" / "__init__.py").is_file() else "relax"

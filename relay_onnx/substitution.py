"""What `import onnxruntime` gives: the real package, or modules that take its place."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

NAME = "onnxruntime"

REDIRECTING_FOLDER = Path(__file__).parent / "ort" / "redirect"
"""With this on Python's path, importing onnxruntime installs `relay_onnx.ort`."""

_displaced: dict[str, ModuleType] = {}
"""The real package's modules, while others have their names. Its extension cannot be imported twice."""


def is_substituted() -> bool:
    return getattr(sys.modules.get(NAME), "__name__", None) == "relay_onnx.ort"


def substitute(modules: Mapping[str, ModuleType]) -> None:
    _displaced.update(_swapped_for(modules))


def real_spec() -> importlib.machinery.ModuleSpec | None:
    """Found without importing anything."""
    folders = [folder for folder in sys.path if Path(folder) != REDIRECTING_FOLDER]
    return importlib.machinery.PathFinder.find_spec(NAME, folders)


def real_onnxruntime() -> Any:
    """Whatever has taken its place."""
    if str(REDIRECTING_FOLDER) not in sys.path and not is_substituted():
        return importlib.import_module(NAME)
    importlib.import_module(NAME)
    substitutes = _swapped_for(_displaced)
    try:
        return sys.modules.get(NAME) or _import_real()
    finally:
        substitute(substitutes)


def _import_real() -> ModuleType:
    spec = real_spec()
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("onnxruntime is not installed; run `pip install onnxruntime`", name=NAME)
    module = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[NAME]
        raise
    return module


def _swapped_for(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    """Gives the modules that had onnxruntime's names until now."""
    removed = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == NAME}
    sys.modules.update(modules)
    return removed

"""TIR, whichever TVM is installed. `current` and `classic` hold what the two spell differently; the rest is TVM's."""

import importlib
from typing import Any

import tvm

from relay_onnx.runtime.installed import check_version, installed_dialect

check_version(tvm.__version__)  # nothing of the compiler's uses TVM before this
_spelling = importlib.import_module(f"{__name__}.{'classic' if installed_dialect() == 'relay' else 'current'}")


def __getattr__(name: str) -> Any:
    globals()[name] = getattr(_spelling if hasattr(_spelling, name) else _spelling.nodes, name)
    return globals()[name]

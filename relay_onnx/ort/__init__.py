"""onnxruntime's Python interface, over compiled models. See docs/onnxruntime.md."""

import importlib
import sys
import warnings
from types import ModuleType

from relay_onnx import substitution
from relay_onnx.ort import capi
from relay_onnx.ort.interface import *  # noqa: F403

__version__ = "1.32.0"
"""The release of onnxruntime whose behaviour this follows. Programs choose their features by it."""

_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")
"""Packages of the real onnxruntime that are plain Python. Their sessions are ours once this is installed."""


def install() -> None:
    """From here on, `import onnxruntime` gives this module."""
    if substitution.is_substituted():
        return
    if sys.modules.get(substitution.NAME):
        warnings.warn("onnxruntime is already imported, and modules that have imported it go on using it", stacklevel=2)
    this = sys.modules[__name__]
    if real := substitution.real_spec():
        this.__path__.extend(real.submodule_search_locations or ())
    modules = {"": this, ".capi": capi} | {f".capi.{x}": getattr(capi, x) for x in capi.SUBMODULES}
    substitution.substitute({substitution.NAME + suffix: module for suffix, module in modules.items()})


def __getattr__(name: str) -> ModuleType:
    if name in _TOOLS and substitution.is_substituted():  # Python would import it again, under this module's name
        return importlib.import_module(f"{substitution.NAME}.{name}")
    raise AttributeError(f"relay_onnx.ort, which stands in for onnxruntime, has no {name!r}")

"""Running and loading compiled models. For a library of today's format, this needs NumPy alone."""

from relay_onnx.runtime.loading import load
from relay_onnx.runtime.model import Model
from relay_onnx.runtime.state import State

__all__ = ["Model", "State", "load"]

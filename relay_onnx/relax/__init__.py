"""The Relax dialect: `emit` writes a core graph in standard operators, and `build` compiles such a module."""

from relay_onnx.relax.build import build
from relay_onnx.relax.emit import emit

__all__ = ["build", "emit"]

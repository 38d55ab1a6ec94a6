"""The Relax dialect: `emit` writes a core graph in standard operators, and `build` compiles such a module."""

from relay_onnx.dialects.relax.build import KERNELS, build, listing
from relay_onnx.dialects.relax.emit import emit

__all__ = ["KERNELS", "build", "emit", "listing"]

"""Relax: `emit` writes a core graph in standard operators, `lift` reads it back, and `build` is TVM's own."""

from relay_onnx.dialects.relax.building import KERNELS, build, can_build, is_set_up_for_tvm, listing
from relay_onnx.dialects.relax.emit import emit
from relay_onnx.dialects.relax.lift import lift

__all__ = ["KERNELS", "build", "can_build", "emit", "is_set_up_for_tvm", "lift", "listing"]

"""Relay: `emit` writes a core graph in stock operators, `lift` reads it back, and `build` is TVM's own."""

from relay_onnx.dialects.relay.building import KERNELS, build, can_build, is_set_up_for_tvm, listing
from relay_onnx.dialects.relay.lift import lift
from relay_onnx.dialects.relay.module import emit

__all__ = ["KERNELS", "build", "can_build", "emit", "is_set_up_for_tvm", "lift", "listing"]

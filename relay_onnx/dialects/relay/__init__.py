"""Core graphs to Relay modules of stock operators, and Relay modules to compiled models."""

from relay_onnx.dialects.relay.building import KERNELS, build, listing
from relay_onnx.dialects.relay.module import emit

__all__ = ["KERNELS", "build", "emit", "listing"]

"""Core graphs to Relay modules of stock operators, and Relay modules to compiled models."""

from relay_onnx.relay.building import KERNELS, build, listing
from relay_onnx.relay.module import emit

__all__ = ["KERNELS", "build", "emit", "listing"]

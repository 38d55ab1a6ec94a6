"""Core graphs to Relay modules of stock operators, and Relay modules to compiled models."""

from relay_onnx.relay.building import build
from relay_onnx.relay.module import emit

__all__ = ["build", "emit"]

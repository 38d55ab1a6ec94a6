"""Importing this gives TVM the shape functions that modules from `from_onnx` need on Relay."""

from relay_onnx.dialects.relay import KERNELS, build, emit, listing

__all__ = ["KERNELS", "build", "emit", "listing"]

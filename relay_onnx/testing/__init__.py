"""Helpers for testing models on every target that can run here, beside onnxruntime."""

from relay_onnx.testing.contexts import ctx_list
from relay_onnx.testing.outputs import get_onnxruntime_output, get_tvm_output, get_tvm_output_with_vm, verify_with_ort

__all__ = ["ctx_list", "get_onnxruntime_output", "get_tvm_output", "get_tvm_output_with_vm", "verify_with_ort"]

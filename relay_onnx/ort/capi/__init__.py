"""The modules of onnxruntime's that programs reach into."""

import sys

from relay_onnx.ort.capi import _pybind_state

onnxruntime_pybind11_state = _pybind_state
onnxruntime_inference_collection = _pybind_state

SUBMODULES = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")

sys.modules.update({f"{__name__}.{name}": _pybind_state for name in SUBMODULES})

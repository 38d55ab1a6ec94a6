"""The names that onnxruntime has both at its top and in `capi`."""

from typing import Any

from relay_onnx.ort.binding import IOBinding
from relay_onnx.ort.declarations import ModelMetadata, NodeArg
from relay_onnx.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from relay_onnx.ort.providers import get_all_providers, get_available_providers, get_device
from relay_onnx.ort.session import InferenceSession
from relay_onnx.ort.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def _without_effect(*_arguments: Any, **_options: Any) -> None:
    """There is no log, no telemetry, and no library of NVIDIA's to load but the driver."""


disable_telemetry_events = _without_effect
enable_telemetry_events = _without_effect
preload_dlls = _without_effect
set_default_logger_severity = _without_effect
set_default_logger_verbosity = _without_effect

"""All of the interface, and the exceptions. It stands for each of onnxruntime's modules that has those."""

from relay_onnx.ort.errors import *  # noqa: F403
from relay_onnx.ort.interface import *  # noqa: F403

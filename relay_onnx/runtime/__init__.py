"""Running, exporting and loading compiled models. Needs neither onnx nor TVM's compiler."""

from relay_onnx.runtime.artifact import Artifact
from relay_onnx.runtime.model import Model, load

__all__ = ["Artifact", "Model", "load"]

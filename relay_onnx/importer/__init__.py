"""ONNX models to core graphs."""

from relay_onnx.importer.loading import ModelSource, fed_inputs, load_model
from relay_onnx.importer.model import Imported, import_model

__all__ = ["Imported", "ModelSource", "fed_inputs", "import_model", "load_model"]

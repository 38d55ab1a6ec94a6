"""The core graph: typed values with symbolic dims, built from primitives that fold as they are applied."""

from relay_onnx.core.graph import Graph, Node, TensorType, Value  # isort: skip (must load before ops)
from relay_onnx.core import dims, dtypes, ops
from relay_onnx.core.dims import Dim, Shape

__all__ = ["Dim", "Graph", "Node", "Shape", "TensorType", "Value", "dims", "dtypes", "ops"]

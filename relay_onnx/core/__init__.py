"""The core graph: typed values with symbolic dims, built from primitives that fold as they are applied."""

from relay_onnx.core import dims, dtypes, ops
from relay_onnx.core.dims import Dim, Shape
from relay_onnx.core.graph import Graph, Node, TensorType, Value

__all__ = ["Dim", "Graph", "Node", "Shape", "TensorType", "Value", "dims", "dtypes", "ops"]

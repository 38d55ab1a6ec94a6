"""The two things that a backend can make of `narrow`, the float16 between two nodes of a model."""

from collections.abc import Sequence
from typing import Any

from relay_onnx.core import ops
from relay_onnx.core.dtypes import FLOAT16, FLOAT32
from relay_onnx.core.graph import Graph, Node, TensorType, Value
from relay_onnx.core.primitive import originating, tracing
from relay_onnx.core.rewrite import prune, rewrite

_MOVING = (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.SLICE, ops.CONCAT, ops.TAKE, ops.PAD, ops.WHERE, ops.SCATTER)


def has_halves(graph: Graph) -> bool:
    return any(value.dtype == FLOAT16 for node in graph.walk() for value in node.outputs)


def round_halves(graph: Graph) -> Graph:
    """Round each one, which is what tensor cores need."""
    return rewrite(graph, lambda node, inputs: inputs[0].astype(FLOAT16) if node.op is ops.NARROW else None)


def keep_wide(graph: Graph) -> Graph:
    """Go on in float32, where nothing overflows at 65,504. Casts and the graph's outputs still round."""
    if all(node.op is not ops.NARROW for node in graph.walk()):
        return graph
    with tracing(graph.inputs) as result:
        outputs = _Widener().copy(graph)
        result.outputs = [new.astype(old.dtype) for new, old in zip(outputs, graph.outputs, strict=True)]
    return prune(result)


def _wide(x: Value) -> Value:
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else x


def _wide_type(tensor: TensorType) -> TensorType:
    return TensorType(tensor.shape, FLOAT32) if tensor.dtype == FLOAT16 else tensor


class _Widener:
    """A float16 value's counterpart is float32 if it comes from a `narrow` or from control flow."""

    def __init__(self) -> None:
        self._new: dict[Value, Value] = {}

    def copy(self, graph: Graph) -> list[Value]:
        for node in graph.nodes:
            with originating(node.origin):
                results = self._apply(node, [self._new.get(value, value) for value in node.inputs])
            self._new.update(zip(node.outputs, results, strict=True))
        return [self._new.get(value, value) for value in graph.outputs]

    def _apply(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        pairs = list(zip(inputs, node.inputs, strict=True))
        if node.op is ops.NARROW:
            return inputs
        if node.op is ops.CAST:
            return [inputs[0].astype(node.output.dtype)]
        if node.op is ops.ALLOCATE:
            return [ops.allocate(node.output.shape, _wide_type(node.output.type).dtype)]
        if node.subgraphs:
            return node.op.apply(list(map(_wide, inputs)), {k: self._parameter(k, p) for k, p in node.params.items()})
        if node.op in (*_MOVING, ops.WRITE_ROW) and any(new.dtype != old.dtype for new, old in pairs):
            return node.op.apply(list(map(_wide, inputs)), node.params)
        return node.op.apply([new.astype(old.dtype) for new, old in pairs], node.params)

    def _parameter(self, name: str, parameter: Any) -> Any:
        if name == "types":
            return tuple(map(_wide_type, parameter))
        inputs = [Value(_wide_type(value.type), name=value.name) for value in parameter.inputs]
        self._new.update(zip(parameter.inputs, inputs, strict=True))
        with tracing(inputs, nested=True) as subgraph:
            subgraph.outputs = list(map(_wide, self.copy(parameter)))
        return subgraph

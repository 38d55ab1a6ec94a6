"""Giving known values the memory or the code that they need."""

from relay_onnx.core import Graph, Node, TensorType, Value, ops
from relay_onnx.core.primitive import Primitive
from relay_onnx.core.rewrite import clone

DIMS = Primitive("dims", lambda elements, type: type, is_repeatable=False)
"""A tensor of symbolic dims, as a node."""


def place_known_values(graph: Graph) -> Graph:
    """Symbolic dims are computed by a node. A constant is copied where its memory would be handed on."""
    graph = clone(graph)
    for part in (graph, *(subgraph for node in graph.walk() for subgraph in node.subgraphs)):
        _place(part)
    return graph


def _place(graph: Graph) -> None:
    nodes: list[Node] = []

    def made(op: Primitive, inputs: tuple[Value, ...], result: TensorType, **params: object) -> Value:
        nodes.append(node := Node(op, inputs, params))
        node.outputs = (Value(result, node),)
        return node.output

    def placed(value: Value, is_handed_on: bool) -> Value:
        if value.dims is not None:
            return made(DIMS, (), value.type, elements=tuple(value.dims.flat), type=value.type)
        return made(ops.COPY, (value,), value.type) if value.const is not None and is_handed_on else value

    for node in graph.nodes:
        if not node.op.has_effect:  # those are for the host
            hands_on = bool(node.subgraphs) or node.op in (ops.WRITE_ROW, ops.RESHAPE)
            node.inputs = tuple(placed(value, hands_on) for value in node.inputs)
        nodes.append(node)
    graph.outputs = [placed(value, True) for value in graph.outputs]
    graph.nodes = nodes

"""Transforming a graph by building it again."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from relay_onnx.core import dims
from relay_onnx.core.dtypes import Array
from relay_onnx.core.graph import Graph, Node, Value
from relay_onnx.core.primitive import folding_everything, known, originating, tracing

Rule: TypeAlias = Callable[[Node, Sequence[Value]], Value | None]
"""Given an old node and its new operands: a replacement for its result, or None to keep the node."""


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """A copy of the graph and its subgraphs with the rule applied to each node in turn, and dead nodes removed."""
    new: dict[Value, Value] = {}

    def copy(old: Graph, nested: bool) -> Graph:
        with tracing(old.inputs, nested=nested) as result:
            for node in old.nodes:
                inputs = [new.get(value, value) for value in node.inputs]
                with originating(node.origin):
                    replacement = rule(node, inputs)
                    if replacement is None:
                        params = {k: copy(p, True) if isinstance(p, Graph) else p for k, p in node.params.items()}
                        new.update(zip(node.outputs, node.op.apply(inputs, params), strict=True))
                    else:
                        new[node.output] = replacement.reshape(*node.output.shape)
            result.outputs = [new.get(value, value) for value in old.outputs]
        return result

    return prune(copy(graph, False))


def clone(graph: Graph) -> Graph:
    """The same nodes again, with nothing folded or merged, for a pass that edits them."""
    new: dict[Value, Value] = {}

    def copy(old: Graph) -> Graph:
        nodes = []
        for node in old.nodes:
            params = {name: copy(param) if isinstance(param, Graph) else param for name, param in node.params.items()}
            twin = Node(node.op, tuple(new.get(value, value) for value in node.inputs), params, node.origin)
            twin.outputs = tuple(Value(value.type, twin, value.name) for value in node.outputs)
            new.update(zip(node.outputs, twin.outputs, strict=True))
            nodes.append(twin)
        return Graph(list(old.inputs), nodes, [new.get(value, value) for value in old.outputs])

    return copy(graph)


def prune(graph: Graph) -> Graph:
    """Remove, in place, the nodes that neither the outputs nor any effect depend on."""
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        for subgraph in node.subgraphs:
            prune(subgraph)
        if _has_effect(node) or not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.operands)
    graph.nodes = kept[::-1]
    return graph


def _has_effect(node: Node) -> bool:
    if not node.subgraphs:
        return node.op.has_effect
    may_bind_symbols = not all(dims.is_static(value.shape) for value in node.outputs)
    return may_bind_symbols or any(_has_effect(inner) for subgraph in node.subgraphs for inner in subgraph.nodes)


def decompose(graph: Graph, keeps: Callable[[Node], bool]) -> Graph:
    """Replace composites by their decompositions, except those that a backend `keeps` whole."""

    def is_expanded(node: Node) -> bool:
        return node.op.decompose is not None and not keeps(node)

    def expand(node: Node, inputs: Sequence[Value]) -> Value | None:
        return node.op.decompose(*inputs, **node.params) if node.op.decompose and is_expanded(node) else None

    while any(map(is_expanded, graph.walk())):
        graph = rewrite(graph, expand)
    return graph


def use_counts(graph: Graph) -> Counter[Value]:
    """How many operands and results, here or in a subgraph, each value is."""
    graphs = [graph, *(subgraph for node in graph.walk() for subgraph in node.subgraphs)]
    return Counter([*(v for node in graph.walk() for v in node.inputs), *(v for g in graphs for v in g.outputs)])


def ancestry(value: Value) -> tuple[list[Node], list[Value]]:
    """The nodes that a value is computed by, producers first, and the graph inputs that they start from."""
    nodes: dict[Node, None] = {}
    sources: dict[Value, None] = {}
    seen: set[Node] = set()
    pending = [(value, False)]
    while pending:
        current, is_ready = pending.pop()
        if current.node is None:
            if not current.is_known:
                sources[current] = None
        elif is_ready:
            nodes[current.node] = None
        elif current.node not in seen:
            seen.add(current.node)
            pending += [(current, True), *((operand, False) for operand in reversed(current.node.operands))]
    return list(nodes), list(sources)


def force(value: Value) -> Array | None:
    """The elements of a value that depends on constants alone, even if it was too large to fold as it was built."""
    if value.node is None:
        return value.const
    nodes, sources = ancestry(value)
    if sources or any(node.subgraphs for node in nodes):
        return None
    new: dict[Value, Value] = {}
    with tracing(), folding_everything():
        for node in nodes:
            new.update(zip(node.outputs, node.op.apply([new.get(v, v) for v in node.inputs], node.params), strict=True))
    return new[value].const


def as_constant(weights: Value) -> Value:
    """Weights are laid out when compiling even if they were too large to fold, as dequantised ones are."""
    array = None if weights.is_known else force(weights)
    return weights if array is None else known(array, weights.dtype)

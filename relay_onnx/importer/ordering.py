"""Which of a graph's nodes to convert, and in which order."""

import heapq
from collections.abc import Iterator, Sequence

import onnx

from relay_onnx.errors import ModelError


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def count(nodes: Sequence[onnx.NodeProto]) -> int:
    """The number of nodes, those of subgraphs included."""
    return len(nodes) + sum(count(graph.node) for node in nodes for graph in subgraphs(node))


def label(node: onnx.NodeProto) -> str:
    """A node's name or, since that is optional, the name of its first output."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def reads(node: onnx.NodeProto) -> set[str]:
    """The names of a node's inputs, and of what its subgraphs capture."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = (
            {info.name for info in graph.input}
            | {tensor.name for tensor in graph.initializer}
            | {o for n in graph.node for o in n.output}
        )
        names |= {output.name for output in graph.output}.union(*map(reads, graph.node)) - own
    return names - {""}


def needed_in_order(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on: in the model's own order, except where that puts a use first."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"the value {name!r} is defined by two nodes")

    waiting_for: dict[int, set[int]] = {}
    users: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        position = pending.pop()
        if position not in waiting_for:
            waiting_for[position] = {producers[name] for name in reads(nodes[position]) if name in producers}
            for producer in waiting_for[position]:
                users.setdefault(producer, []).append(position)
                pending.append(producer)

    ready = sorted(position for position, others in waiting_for.items() if not others)
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(nodes[position])
        for user in users.get(position, ()):
            waiting_for[user].remove(position)
            if not waiting_for[user]:
                heapq.heappush(ready, user)
    if len(ordered) < len(waiting_for):
        stuck = min(position for position, others in waiting_for.items() if others)
        raise ModelError(f"the graph has a cycle: the node {label(nodes[stuck])!r} is in it or follows from it")
    return ordered

"""Calling a PrimFunc that is not ours, such as one that a user's pass has added."""

from collections.abc import Sequence
from typing import Any

import tvm

from relay_onnx.codegen import calls, tir
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.terms import Memory, Term, int32
from relay_onnx.core import Dim, Graph, Node, Value, ops
from relay_onnx.core.dtypes import INT64, UINT64
from relay_onnx.core.primitive import Primitive
from relay_onnx.core.rewrite import clone
from relay_onnx.schedule.fusion import ALIASES

FOREIGN = Primitive("foreign", lambda *_, function, arguments, types: types, is_repeatable=False)
"""The function takes the `arguments`, each a dim or None for the next operand, and then the results."""

# From TVM's FFI, and from DLPack.
_INTEGER = 1
_TENSOR = 7
_CPU = 1


def with_aligned_operands(graph: Graph) -> Graph:
    """TVM's functions count on an alignment of 64 bytes, so they get copies of what may be the caller's memory."""
    if not any(node.op is FOREIGN for node in graph.walk()):
        return graph
    graph = clone(graph)
    for part in (graph, *(subgraph for node in graph.walk() for subgraph in node.subgraphs)):
        nodes: list[Node] = []
        for node in part.nodes:
            if node.op is FOREIGN:
                node.inputs = tuple(_copied(x, nodes) if _may_be_borrowed(x) else x for x in node.inputs)
            nodes.append(node)
        part.nodes = nodes
    return graph


def _may_be_borrowed(x: Value) -> bool:
    while x.node and x.node.op in ALIASES:
        x = x.node.inputs[0]
    return not x.is_known and (x.node is None or bool(x.node.subgraphs))


def _copied(x: Value, nodes: list[Node]) -> Value:
    nodes.append(copy := Node(ops.COPY, (x,), {}))
    copy.outputs = (Value(x.type, copy),)
    return copy.output


def write_call(code: Code, function: Any, node: Node, addresses: Sequence[Any]) -> None:
    """`addresses` are those of the node's operands and results."""
    tensors = iter(zip((*node.inputs, *node.outputs), addresses, strict=True))
    arguments: list[Dim | None] = [*node.params["arguments"], *[None] * len(node.outputs)]
    packed = code.local(2 * len(arguments) + 2, INT64)
    for position, dim in enumerate(arguments):
        packed[2 * position] = _TENSOR if dim is None else _INTEGER
        packed[2 * position + 1] = (
            _word(code, _tensor(code, *next(tensors)).address()) if dim is None else code.index(dim)
        )
    pointers = [tir.as_address(packed.address(at)) for at in (0, 2 * len(arguments))]
    calls.succeed(code, tir.call(function, [code.context, pointers[0], int32(len(arguments)), pointers[1]]))


def _word(code: Code, address: Any) -> Term:
    return Term(code, tir.as_number(address), UINT64).astype(INT64)


def _tensor(code: Code, value: Value, address: Any) -> Memory:
    """A DLTensor, with its shape after it."""
    element = tvm.DataType(value.dtype.name)
    rank_and_type = value.rank | element.type_code << 32 | element.bits << 40 | 1 << 48
    head_words = 6
    tensor = code.local(head_words + value.rank, INT64)
    words = [_word(code, address), _CPU, rank_and_type, _word(code, tensor.address(head_words)), 0, 0]
    for position, word in enumerate([*words, *map(code.index, value.shape)]):
        tensor[position] = word  # type: ignore[assignment]
    return tensor

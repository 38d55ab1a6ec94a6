"""Tied weights: an embedding that is also the right operand of a product is read from that product's panels."""

from collections.abc import Sequence

from relay_onnx.backends.cpu.gemm import GEMM
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.weights import have_same_bits
from relay_onnx.core import Graph, Node, TensorType, Value, ops
from relay_onnx.core.dtypes import Array
from relay_onnx.core.rewrite import rewrite
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_LEAST_ELEMENTS = 1 << 16
"""A row is read faster from a table of its own, so a small table keeps one."""


def share_tied_weights(graph: Graph) -> Graph:
    packed = [node.inputs[1] for node in graph.walk() if node.op is GEMM and node.inputs[1].const is not None]
    tables = dict.fromkeys(node.inputs[0] for node in graph.walk() if _is_embedding(node))
    ties = {table: panels for table in tables for panels in packed if _holds(panels.const, table.const)}

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if not _is_embedding(node) or inputs[0] not in ties:
            return None
        table, indices = inputs
        return PACKED_TAKE(ties[table], indices, height=table.shape[0]).astype(table.dtype)

    return rewrite(graph, rule) if ties else graph


def _is_embedding(node: Node) -> bool:
    if node.op is not ops.TAKE or node.params["axis"] != 0:
        return False
    table = node.inputs[0].const
    return table is not None and table.ndim == 2 and table.size >= _LEAST_ELEMENTS and table.dtype.kind == "f"


def _holds(panels: Array | None, table: Array | None) -> bool:
    assert panels is not None and table is not None
    if panels.ndim != 3 or panels.dtype.kind != "f":
        return False
    _, depth, width = panels.shape
    if depth != table.shape[1] or len(panels) * width < len(table):
        return False
    parts = (table[start : start + width] for start in range(0, len(table), width))
    pairs = zip(panels, parts, strict=False)
    return all(have_same_bits(panel.T[: len(rows)].astype(float), rows.astype(float)) for panel, rows in pairs)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (panels, indices) = node.inputs
    height = node.params["height"]
    _, depth, width = panels.shape
    with code.parallel(indices.shape, 4 * depth) as index:
        clamped = arithmetic.at_least(arithmetic.at_most(reader.at(indices, index), height - 1), 0)
        row = code.opaque(clamped, height)
        for position in code.vectors(depth):
            reader.finish((*index, position), reader.at(panels, (row // width, position, row % width)))


PACKED_TAKE = KernelPrimitive(
    "packed_take",
    lambda panels, indices, height: TensorType((*indices.shape, panels.shape[1]), panels.dtype),
    template=Template(_write, (Need.DENSE, Need.ONCE), has_epilogue=True),
)
"""TAKE from a table of `height` rows, given the panels of its transpose."""

"""Tied weights: an embedding that is also the right operand of a product is read from that product's panels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relay_onnx.backends.cpu.blockwise import BLOCK_GEMM
from relay_onnx.backends.cpu.crossed.balance import balance
from relay_onnx.backends.cpu.crossed.kernels import CROSSED_GEMM
from relay_onnx.backends.cpu.gemm import GEMM
from relay_onnx.backends.narrow import at_full_width, widened_array
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.weights import have_same_bits
from relay_onnx.core import Graph, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, INT32, UINT8, Array
from relay_onnx.core.rewrite import rewrite
from relay_onnx.schedule.fusion import BYTES
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_LEAST_ELEMENTS = 1 << 16
"""A row is read faster from a table of its own, so a small table keeps one."""

_PANELS_AT_ONCE = 64


class _Tie(NamedTuple):
    """With the scales of the panels, if they are balanced."""

    panels: Value
    row_scales: Array | None = None
    column_scales: Array | None = None


def share_tied_weights(graph: Graph) -> Graph:
    products = (node for node in graph.walk() if node.op in (GEMM, CROSSED_GEMM, BLOCK_GEMM))
    packed = [x for node in products for x in node.inputs[1:] if x.const is not None and x.rank == 3]
    tables = dict.fromkeys(node.inputs[0] for node in graph.walk() if _is_embedding(node))
    ties = {table: tie for table in tables if (tie := _tie(table, packed))}

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if not _is_embedding(node) or inputs[0] not in ties:
            return None
        table, indices = inputs
        panels, row_scales, column_scales = ties[table]
        rows = PACKED_TAKE(panels, indices, height=table.shape[0])
        if row_scales is not None:
            rows *= ops.constant(row_scales)
        if column_scales is not None:
            rows *= ops.TAKE(ops.constant(column_scales[:, None]), indices, axis=0)
        return BYTES(rows) if rows.dtype == INT32 else rows.astype(table.dtype)

    return rewrite(graph, rule) if ties else graph


def _tie(table: Value, packed: Sequence[Value]) -> _Tie | None:
    assert table.const is not None
    for panels in packed:
        if _holds(panels.const, table.const):
            return _Tie(panels)
    fitting = [x for x in packed if x.shape[1] == table.shape[1] and dims.le(table.size, x.size)]
    balanced = balance(table.const.T) if fitting and table.dtype == FLOAT32 else None
    if balanced is None:
        return None
    held = (panels for panels in fitting if _holds(panels.const, balanced.weights.T))
    return next((_Tie(panels, balanced.row_scales, balanced.column_scales) for panels in held), None)


def _is_embedding(node: Node) -> bool:
    """Its table holds floats, or the codes of quantised blocks."""
    if node.op is not ops.TAKE or node.params["axis"] != 0:
        return False
    table = node.inputs[0].const
    is_large = table is not None and table.ndim == 2 and table.size >= _LEAST_ELEMENTS
    return is_large and (node.output.dtype.kind == "f" or node.output.dtype == UINT8)


def _holds(panels: Array | None, table: Array | None) -> bool:
    assert panels is not None and table is not None
    count, depth, width = panels.shape
    if (table.dtype, panels.dtype, table.shape[1]) == (UINT8, INT32, 4 * depth):
        table = np.ascontiguousarray(table).view(INT32)
    if depth != table.shape[1] or count * width < len(table):
        return False
    for first in range(0, count, _PANELS_AT_ONCE):
        rows = widened_array(table[first * width : (first + _PANELS_AT_ONCE) * width])
        held = widened_array(panels[first : first + _PANELS_AT_ONCE]).transpose(0, 2, 1).reshape(-1, depth)
        if not have_same_bits(held[: len(rows)], rows):
            return False
    return True


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (panels, indices) = node.inputs
    height = node.params["height"]
    _, depth, width = panels.shape
    with code.parallel(indices.shape, 4 * depth) as index:
        clamped = arithmetic.at_least(arithmetic.at_most(reader.at(indices, index), height - 1), 0)
        row = code.opaque(clamped, height)
        for position in code.vectors(depth):
            reader.finish((*index, position), at_full_width(reader.at(panels, (row // width, position, row % width))))


def _type(panels: Value, indices: Value, **_: object) -> TensorType:
    return TensorType((*indices.shape, panels.shape[1]), FLOAT32 if panels.dtype.itemsize == 2 else panels.dtype)


PACKED_TAKE = KernelPrimitive(
    "packed_take", _type, template=Template(_write, (Need.DENSE, Need.ONCE), has_epilogue=True)
)
"""TAKE from a table of `height` rows, given the panels of its transpose."""

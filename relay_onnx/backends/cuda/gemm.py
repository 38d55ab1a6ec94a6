"""Matrix products of any dtype."""

import functools
import operator
from collections.abc import Sequence

from relay_onnx.backends.cuda.staging import Operand
from relay_onnx.backends.cuda.tiles import write_product
from relay_onnx.backends.cuda.tiling import choose_tiling
from relay_onnx.codegen.reader import Index, Reader, broadcast_index
from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.rewrite import as_constant
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

THIN = 4
"""A product with no more rows or columns than this, or no deeper, would leave most of a tile empty."""


def _shape(a: Value, b: Value) -> Shape:
    return (*ops.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def is_thin(a: Value, b: Value) -> bool:
    rows = dims.product(a.shape[:-1]) if dims.product(b.shape[:-2]) == 1 else a.shape[-2]
    return any(dims.le(size, THIN) for size in (rows, *b.shape[-2:]))


def lower(_: None, node: Node, inputs: Sequence[Value]) -> Value:
    return gemm(inputs[0], as_constant(inputs[1]), are_halves=node.op is ops.half_matmul)


def gemm(a: Value, b: Value, are_halves: bool) -> Value:
    shape = _shape(a, b)
    if dims.product(b.shape[:-2]) == 1:
        a = a.reshape(dims.product(a.shape[:-1]), a.shape[-1])
        b = b.reshape(*b.shape[-2:])
    *batch, rows, columns = _shape(a, b)
    if is_thin(a, b):
        if are_halves:
            a, b = map(ops.from_half, (a, b))
        transposed = ops.moveaxis(b, -1, -2)
        products = ops.ELEMENTWISE["mul"](a[..., None, :], transposed[..., None, :, :])
        return ops.reduce("sum", products, -1).reshape(*shape)
    tiling = choose_tiling(dims.product(batch), rows, columns, a.shape[-1], a.dtype, are_halves)
    return added_up(GEMM(a, b, tiling=tiling)).reshape(*shape)


def added_up(parts: Value) -> Value:
    """Elementwise, so that it can join the kernel of what follows, such as a layer norm."""
    count = estimate(parts.shape[0])
    return parts if count == 1 else functools.reduce(operator.add, (parts[part] for part in range(count)))


def _is_row_major(matrix: Value) -> bool:
    while view := matrix.made_by("reshape", "broadcast", "slice"):
        matrix = view.inputs[0]
    transpose = matrix.made_by("transpose")
    return transpose is None or bool(transpose.params["axes"][-1] == matrix.rank - 1)


def left_operand(a: Value) -> Operand:
    def index(batch: Index, row: Dim, position: Dim) -> Index:
        return (*broadcast_index(batch, a.shape[:-2]), row, position)

    return Operand(a, index, a.shape[-2], a.shape[-1], is_along_depth=_is_row_major(a))


def right_operand(b: Value) -> Operand:
    def index(batch: Index, column: Dim, position: Dim) -> Index:
        return (*broadcast_index(batch, b.shape[:-2]), position, column)

    return Operand(b, index, b.shape[-1], b.shape[-2], is_along_depth=not _is_row_major(b))


def _write(reader: Reader, node: Node) -> None:
    a, b = node.inputs
    write_product(
        reader,
        node.params["tiling"],
        node.output.shape[1:-2],
        left_operand(a),
        right_operand(b),
        lambda part, batch, row, column: (part, *batch, row, column),
    )


GEMM = KernelPrimitive(
    "gemm",
    lambda a, b, tiling: TensorType((tiling.parts, *_shape(a, b)), tiling.sum_dtype(a.dtype)),
    template=Template(_write, (Need.STRIDED,), has_epilogue=True),
)
"""MATMUL, with a leading axis for the parts of the depth."""

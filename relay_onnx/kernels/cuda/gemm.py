"""Matrix products of any dtype."""

from relay_onnx.core import Node, TensorType, Value, dims, ops
from relay_onnx.core.primitive import Primitive
from relay_onnx.kernels.cuda.grid import on_gpu
from relay_onnx.kernels.cuda.tiles import Operand, Tiling, choose_tiling, write_product
from relay_onnx.kernels.fusion import Need, Template
from relay_onnx.kernels.reader import Reader, broadcast_index

_THIN = 4
"""A product with no more rows or columns than this, or no deeper, would leave most of a tile empty."""


def _shape(a: Value, b: Value) -> tuple[dims.Dim, ...]:
    return (*ops.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


GEMM = Primitive("gemm", lambda a, b, tiling: TensorType((tiling.parts, *_shape(a, b)), a.dtype))
"""MATMUL, with a leading axis for the parts of the depth."""


def gemm(a: Value, b: Value) -> Value:
    shape = _shape(a, b)
    if dims.product(b.shape[:-2]) == 1:
        a, b = a.reshape(dims.product(a.shape[:-1]), a.shape[-1]), b.reshape(*b.shape[-2:])
    *batch, rows, columns = _shape(a, b)
    if any(dims.le(size, _THIN) for size in (rows, columns, a.shape[-1])):
        transposed = ops.moveaxis(b, -1, -2)
        products = ops.ELEMENTWISE["mul"](a[..., None, :], transposed[..., None, :, :])
        return ops.reduce("sum", products, -1).reshape(*shape)
    tiling = choose_tiling(dims.product(batch), rows, columns, a.shape[-1], a.dtype)
    return ops.reduce("sum", GEMM(a, b, tiling=tiling), 0).reshape(*shape)


def _is_row_major(matrix: Value) -> bool:
    while view := matrix.made_by("reshape", "broadcast", "slice"):
        matrix = view.inputs[0]
    transpose = matrix.made_by("transpose")
    return transpose is None or bool(transpose.params["axes"][-1] == matrix.rank - 1)


def _write(reader: Reader, node: Node) -> None:
    (a, b), (_, *batch, rows, columns) = node.inputs, node.output.shape
    tiling: Tiling = node.params["tiling"]
    write_product(
        on_gpu(reader),
        tiling,
        a.dtype,
        batch,
        Operand(lambda at, row, k: reader.at(a, (*broadcast_index(at, a.shape[:-2]), row, k)), rows, _is_row_major(a)),
        Operand(
            lambda at, column, k: reader.at(b, (*broadcast_index(at, b.shape[:-2]), k, column)),
            columns,
            not _is_row_major(b),
        ),
        a.shape[-1],
        lambda part, at, row, column, total: reader.finish((part, *at, row, column), total),
    )


TEMPLATES = {"gemm": Template(_write, (Need.STRIDED,), has_epilogue=True)}

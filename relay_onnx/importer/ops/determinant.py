"""Det, by Gaussian elimination with partial pivoting."""

from relay_onnx.core import Value, dims, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import converter


@converter("Det")
def determinant(x: Value) -> Value:
    if x.rank < 2:
        raise ModelError(f"the input must be a square matrix or a batch of them, but is {x.type}")
    count = dims.product(x.shape[:-2])
    order = ops.common_dim(x.shape[-2:])
    ops.require_equal(x.shape[-2], x.shape[-1], "the height and the width of the matrix")
    matrix = ops.iota(count)
    row = ops.iota(order)

    def eliminate(k: Value, a: Value, product: Value) -> tuple[list[Value], list[Value]]:
        candidates = ops.where(row >= k, abs(ops.take(a, k, 2)), -1)
        best = ops.arg_reduce("max", candidates, 1)
        pivot_row = ops.index(a, [matrix, best])
        pivot = ops.take(pivot_row, k, 1)
        # Row k moves to where the pivot's row was. Nothing reads the rows up to k again.
        a = ops.where(ops.equal(row, best[:, None])[..., None], ops.take(a, k, 1)[:, None], a)
        factors = ops.take(a, k, 2) / ops.where(ops.equal(pivot, 0), 1, pivot)[:, None]
        product *= ops.where(ops.equal(best, k), pivot, -pivot)
        return [a - factors[..., None] * pivot_row[:, None], product], []

    result = ops.full([count], 1, x.dtype)
    if order != 0:
        (_, result), _ = ops.scan([x.reshape(count, order, order), result], order, eliminate)
    return result.reshape(*x.shape[:-2])

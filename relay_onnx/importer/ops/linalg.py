"""Matrix products."""

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import converter


@converter("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return a @ b


@converter("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 1,
) -> Value:
    """Opset 29 let A have any rank. That has no other meaning in earlier opsets, so they accept it too."""
    if b.rank != 2:
        raise ModelError(f"B must be a matrix, but is {b.type}")
    product = _scaled((a.T if transA and a.rank > 1 else a) @ (b.T if transB else b), alpha)
    if c is not None and beta != 0:
        bias = _scaled(ops.conform(c, product.shape), beta)
        dtype = dtypes.FLOAT64 if bias.dtype == dtypes.FLOAT64 else product.dtype
        product = product.astype(dtype) + bias.astype(dtype)
    return product.astype(a.dtype)


def _scaled(x: Value, factor: float) -> Value:
    return x * factor if dtypes.is_float(x.dtype) or factor.is_integer() else x.astype(dtypes.FLOAT64) * factor


@converter("GroupedMatMul")
def grouped_matmul(x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int) -> Value:
    if (x.rank, weights.rank, groups.rank) != (2, 3, 2):
        raise ModelError(f"the operands must have ranks 2, 3 and 2, but are {x.type}, {weights.type}, {groups.type}")
    count = weights.shape[0]
    groups = ops.with_dim(groups.astype(dtypes.INT64), 0, x.shape[0], "the rows of the group indices and the input")
    ops.check((groups >= 0) & (groups < count), "a group index is out of range for ", count, " groups")
    # Copying out the chosen matrices pays only for a few rows. Otherwise every group multiplies every row.
    if dims.le(groups.size, count):
        chosen = ops.take(weights, groups)
        result = ops.squeeze(x[:, None, None] @ (chosen.T if transB else chosen), 2)
    else:
        result = ops.index(x @ (weights.T if transB else weights), [groups, ops.iota(x.shape[0], 0, 2)])
    if bias is None:
        return result
    bias = ops.with_shape(bias, [count, result.shape[-1]], "the bias and the groups' outputs")
    return result + ops.take(bias, groups)

"""Matrix products."""

from relay_onnx.core import Value, dtypes, ops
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
    if a.rank != 2 or b.rank != 2:
        raise ModelError(f"the operands must be matrices, but are {a.type} and {b.type}")
    product = _scaled((a.T if transA else a) @ (b.T if transB else b), alpha)
    if c is not None and beta != 0:
        product += _scaled(ops.conform(c, product.shape), beta).astype(product.dtype)
    return product.astype(a.dtype)


def _scaled(x: Value, factor: float) -> Value:
    return x * factor if dtypes.is_float(x.dtype) or factor.is_integer() else x.astype(dtypes.FLOAT64) * factor

"""Matrix products."""

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import narrowed, widened
from relay_onnx.core.ops.shape import broadcast_shapes, common_dim, conform, full, squeeze, with_dim
from relay_onnx.core.primitive import Primitive
from relay_onnx.errors import ModelError


def _product_type(a: Value, b: Value) -> TensorType:
    return TensorType((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


MATMUL = Primitive("matmul", _product_type, np.matmul)
"""Operands have rank 2 or more, and leading dims that broadcast as elementwise operands do."""


def matmul(a: Value, b: Value) -> Value:
    """As NumPy's."""
    if a.dtype != b.dtype or a.rank == 0 or b.rank == 0:
        raise ModelError(f"cannot multiply the matrices {a.type} and {b.type}")
    if dtypes.is_half(a.dtype):
        return narrowed(matmul(widened(a), widened(b)), a.dtype)
    if b.rank == 1:
        return squeeze(matmul(a, b[:, None]), -1)
    if a.rank == 1:
        return squeeze(matmul(a[None], b), -2)
    a, b = matched_matrices(a, b)
    return full(_product_type(a, b).shape, 0, a.dtype) if a.shape[-1] == 0 else MATMUL(a, b)


def matched_matrices(a: Value, b: Value) -> tuple[Value, Value]:
    """Check that two stacks of matrices can be multiplied, and shape them as MATMUL wants."""
    depth = common_dim([a.shape[-1], b.shape[-2]])
    what = "the inner dims of a matrix product"
    a = with_dim(a, -1, depth, what)
    b = with_dim(b, -2, depth, what)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return conform(a, batch + a.shape[-2:]), conform(b, batch + b.shape[-2:])

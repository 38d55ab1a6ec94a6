"""The greatest or the least few elements."""

from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import INT64
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.reductions import argsort
from relay_onnx.core.ops.shape import flip, window
from relay_onnx.core.primitive import composite


@composite(lambda x, count, largest: TensorType((*x.shape[:-1], count), INT64))
def top_k(x: Value, *, count: Dim, largest: bool) -> Value:
    """Their positions along the last axis, the best first. NaN is above every number, and the first of equals wins."""
    last = x.shape[-1] - 1
    if largest:
        return last - window(argsort(flip(x, -1), -1), -1, last, count, step=-1)
    return window(argsort(x, -1), -1, 0, count)

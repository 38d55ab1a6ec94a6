"""Finding the greatest and the least elements."""

from relay_onnx.core import Value, dims, ops
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.registry import converter


@converter("ArgMax", "ArgMin")
def arg_extreme(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0, node: NodeInfo) -> Value:
    op = "max" if node.op_type == "ArgMax" else "min"
    if select_last_index:
        from_the_end = ops.arg_reduce(op, ops.flip(x, axis), axis, bool(keepdims))
        return x.shape[axis] - 1 - from_the_end
    return ops.arg_reduce(op, x, axis, bool(keepdims))


@converter("TopK")
def top_k(x: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """The result is always sorted, with NaN above every number. Of equal elements the first comes first."""
    axis = ops.axis_of(axis, x.rank)
    length, count = x.shape[axis], ops.as_size(k, "k")
    ops.require(dims.less(count, length + 1), f"k must not exceed the dim of {length}")
    if not largest:
        indices = ops.window(ops.argsort(x, axis), axis, 0, count)
    elif count == 1:
        indices = ops.arg_reduce("max", x, axis, keepdims=True)
    else:
        indices = length - 1 - ops.window(ops.argsort(ops.flip(x, axis), axis), axis, length - 1, count, step=-1)
    return ops.index(x, ops.positions_along(indices, axis)), indices

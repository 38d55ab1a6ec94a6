"""Finding the greatest and the least elements."""

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.registry import converter


@converter("ArgMax", "ArgMin")
def arg_extreme(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0, node: NodeInfo) -> Value:
    """As in onnxruntime, a NaN wins if it comes first, and is passed over anywhere else."""
    op = "max" if node.op_type == "ArgMax" else "min"
    axis = ops.axis_of(axis, x.rank)
    positions = ops.iota(x.shape[axis], axis, x.rank)
    contenders = x
    if dtypes.is_float(x.dtype):
        contenders = ops.where(ops.isnan(x) & (positions > 0), ops.identity_element(op, x.dtype), x)
    if not select_last_index:
        return ops.arg_reduce(op, contenders, axis, bool(keepdims))
    ops.require(dims.less(0, x.shape[axis]), f"an empty axis has no arg{op}")
    wins = ops.equal(x, ops.reduce(op, contenders, axis, keepdims=True))
    return ops.reduce("max", ops.where(wins, positions, 0), axis, bool(keepdims))


@converter("TopK")
def top_k(x: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """The result is always sorted, with NaN above every number. Of equal elements the first comes first."""
    axis = ops.axis_of(axis, x.rank)
    length = x.shape[axis]
    count = ops.as_size(k, "k")
    ops.require(dims.less(count, length + 1), "k must not exceed the dim of ", length)
    if largest and count == 1:
        indices = ops.arg_reduce("max", x, axis, keepdims=True)
    else:
        rows = ops.moveaxis(ops.computable(x), axis, -1)
        indices = ops.moveaxis(ops.top_k(rows, count=count, largest=bool(largest)), -1, axis)
    return ops.index(x, ops.positions_along(indices, axis)), indices

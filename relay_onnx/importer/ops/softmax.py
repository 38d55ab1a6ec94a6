"""Softmax and its relatives."""

import math

from relay_onnx.core import Value, dims, ops
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.registry import converter


def _hardmax(x: Value, *, axis: int) -> Value:
    """As in onnxruntime, a NaN is passed over, unless it comes first: then nothing is marked."""
    if x.shape[axis] == 0:
        return x
    positions = ops.iota(x.shape[axis], axis, x.rank)
    candidates = ops.where(ops.isnan(x) & (positions > 0), -math.inf, x)
    winners = ops.ARG_REDUCE(candidates, op="max", axis=axis)  # unlike ArgMax, this has a result for an empty axis
    return (ops.equal(positions, winners) & ~ops.isnan(x)).astype(x.dtype)


@converter("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Value, *, axis: int, node: NodeInfo) -> Value:
    """Before opset 13 these work on all the axes from `axis` on, taken as one."""
    function = _hardmax if node.op_type == "Hardmax" else ops.softmax if node.op_type == "Softmax" else ops.log_softmax
    axis = ops.axis_of(axis, x.rank)
    rows = x if node.opset >= 13 else x.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))
    return function(rows, axis=axis).reshape(*x.shape)

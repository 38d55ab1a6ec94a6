"""The last changes before fusion."""

from collections.abc import Sequence

from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.rewrite import rewrite

_WIDEST_CONCAT = 32


def tidy(graph: Graph) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if node.op is ops.TRANSPOSE:
            return _drop_idle_transpose(node, inputs[0])
        if node.op is ops.SCATTER:  # its kernel works in place, and the schedule drops the copy where it can
            return ops.SCATTER(ops.COPY(inputs[0]), *inputs[1:], **node.params)
        return _split_concat(node, inputs) if node.op is ops.CONCAT else None

    return rewrite(graph, rule)


def _drop_idle_transpose(node: Node, x: Value) -> Value | None:
    """One that moves only axes of size 1 is a reshape."""
    long_axes = [axis for axis in node.params["axes"] if x.shape[axis] != 1]
    return x.reshape(*node.output.shape) if long_axes == sorted(long_axes) else None


def _split_concat(node: Node, inputs: Sequence[Value]) -> Value | None:
    """A compiler's time grows faster than a kernel's size, and the narrow kernels are often all the same."""
    if len(inputs) <= _WIDEST_CONCAT:
        return None
    while len(inputs) > _WIDEST_CONCAT:
        groups = (inputs[start : start + _WIDEST_CONCAT] for start in range(0, len(inputs), _WIDEST_CONCAT))
        inputs = [ops.concat(group, **node.params) for group in groups]
    return ops.concat(inputs, **node.params)

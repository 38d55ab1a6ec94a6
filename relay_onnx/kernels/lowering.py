"""What the lowering of every device has in common."""

from collections.abc import Sequence

from relay_onnx.core import Node, Shape, Value, ops
from relay_onnx.core.rewrite import force
from relay_onnx.kernels.arithmetic import RULES
from relay_onnx.kernels.layout import drop_idle_transpose

_WIDEST_CONCAT = 32


def stays_whole(node: Node) -> bool:
    """Whether a composite has a kernel as it is."""
    if node.op is ops.softmax:
        return bool(node.params["axis"] == node.output.rank - 1)
    return node.op.name in RULES or node.op in (ops.PAD, ops.layer_norm)


def tidy(node: Node, inputs: Sequence[Value]) -> Value | None:
    """The last rewrite rule before fusion."""
    return _split_concat(node, inputs) if node.op is ops.CONCAT else drop_idle_transpose(node, inputs)


def _split_concat(node: Node, inputs: Sequence[Value]) -> Value | None:
    """A compiler's time grows faster than a kernel's size, and the narrow kernels are often all the same."""
    if len(inputs) <= _WIDEST_CONCAT:
        return None
    while len(inputs) > _WIDEST_CONCAT:
        groups = (inputs[start : start + _WIDEST_CONCAT] for start in range(0, len(inputs), _WIDEST_CONCAT))
        inputs = [ops.concat(group, **node.params) for group in groups]
    return ops.concat(inputs, **node.params)


def as_constant(weights: Value) -> Value:
    """Weights are laid out when compiling even if they were too large to fold, as dequantised ones are."""
    array = None if weights.is_known else force(weights)
    return weights if array is None else ops.constant(array)


def channels_last_shape(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1])

"""What the lowering of every device has in common."""

from relay_onnx.core import Node, Shape, Value, ops
from relay_onnx.core.rewrite import force
from relay_onnx.kernels.arithmetic import RULES


def stays_whole(node: Node) -> bool:
    """Whether a composite has a kernel as it is."""
    if node.op is ops.softmax:
        return bool(node.params["axis"] == node.output.rank - 1)
    return node.op.name in RULES or node.op in (ops.PAD, ops.layer_norm)


def as_constant(weights: Value) -> Value:
    """Weights are laid out when compiling even if they were too large to fold, as dequantised ones are."""
    array = None if weights.is_known else force(weights)
    return weights if array is None else ops.constant(array)


def channels_last_shape(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1])

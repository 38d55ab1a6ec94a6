"""A convolution takes in the zeros that a node before it pads with, as exports from TensorFlow have it."""

from collections.abc import Sequence

from relay_onnx.core import Graph, Node, Value, dims, ops
from relay_onnx.core.rewrite import rewrite
from relay_onnx.passes.patterns import scalar


def absorb_padding(graph: Graph) -> Graph:
    return rewrite(graph, _absorbing) if any(map(_follows_zeros, graph.walk())) else graph


def _follows_zeros(node: Node) -> bool:
    pad = node.inputs[0].made_by("pad") if node.op is ops.CONV else None
    if pad is None or scalar(pad.inputs[1]) != 0:
        return False
    widths = pad.params["widths"]
    return set(widths[:2]) == {(0, 0)} and all(map(dims.is_static, widths))


def _absorbing(node: Node, inputs: Sequence[Value]) -> Value | None:
    pad = inputs[0].made_by("pad") if _follows_zeros(node) else None
    if pad is None:
        return None
    pairs = zip(node.params["pads"], pad.params["widths"][2:], strict=True)
    pads = tuple((own[0] + taken[0], own[1] + taken[1]) for own, taken in pairs)
    return ops.CONV(pad.inputs[0], inputs[1], **{**node.params, "pads": pads})

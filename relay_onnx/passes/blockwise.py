"""Keeping weights in their quantised blocks: a product or a lookup reads the codes, and not what they dequantise to."""

from collections.abc import Sequence

from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.rewrite import decompose, rewrite


def keep_blocks_packed(graph: Graph) -> Graph:
    """For any other use, the weights are dequantised when compiling."""
    if all(node.op is not ops.dequantize_blocks for node in graph.walk()):
        return graph
    return decompose(rewrite(graph, _on_codes), keeps=lambda node: node.op is not ops.dequantize_blocks)


def _on_codes(node: Node, inputs: Sequence[Value]) -> Value | None:
    if node.op is ops.MATMUL and node.output.dtype == FLOAT32:
        weights, is_transposed = _dequantization(inputs[1])
        if weights and is_transposed:
            layout = {name: weights.params[name] for name in ("bits", "block")}
            return ops.block_matmul(inputs[0], *weights.inputs, **layout, in_int8=False)
    if node.op is ops.TAKE and node.params["axis"] == 0:
        weights, is_transposed = _dequantization(inputs[0])
        if weights and not is_transposed:
            rows = (ops.take(x, inputs[1]) if x.rank else x for x in weights.inputs)
            return ops.narrowed(ops.real_blocks(*rows, **weights.params), node.output.dtype)
    return None


def _dequantization(x: Value) -> tuple[Node | None, bool]:
    """The one that a matrix comes from, and whether it has been transposed since."""
    is_transposed = False
    while step := x.made_by("transpose", "narrow") or (_is_widened_half(x) and x.node) or None:
        is_transposed ^= step.op is ops.TRANSPOSE
        x = step.inputs[0]
    return x.made_by("dequantize_blocks"), is_transposed


def _is_widened_half(x: Value) -> bool:
    cast = x.made_by("cast")
    return bool(cast and x.dtype == FLOAT32 and cast.inputs[0].dtype == "float16")

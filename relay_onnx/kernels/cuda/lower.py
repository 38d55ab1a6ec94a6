"""From the core's primitives to those that have CUDA kernels."""

from collections.abc import Sequence
from functools import partial

from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.rewrite import decompose, force, rewrite, use_counts
from relay_onnx.kernels.arithmetic import RULES
from relay_onnx.kernels.cuda import ordered, windows
from relay_onnx.kernels.cuda.attention import fuse_attention
from relay_onnx.kernels.cuda.gemm import gemm
from relay_onnx.kernels.layout import channels_first, channels_last, drop_idle_transpose, sink_transpose
from relay_onnx.kernels.scalars import keep_scalars_on_host

_WINDOWED = (ops.CONV, ops.MAX_POOL, ops.AVG_POOL)


def lower(graph: Graph, has_tensor_cores: bool) -> Graph:
    graph = decompose(graph, lambda node: node.op in (*_WINDOWED, ops.softmax, ops.MEAN) or _stays(node))
    graph = rewrite(graph, partial(fuse_attention, use_counts(graph)))
    graph = rewrite(graph, partial(_to_kernel, has_tensor_cores))
    graph = decompose(graph, _stays)
    return keep_scalars_on_host(rewrite(graph, drop_idle_transpose))


def _stays(node: Node) -> bool:
    if node.op is ops.softmax:
        return bool(node.params["axis"] == node.output.rank - 1)
    return node.op.name in RULES or node.op in (ops.PAD, ops.layer_norm)


def _to_kernel(has_tensor_cores: bool, node: Node, inputs: Sequence[Value]) -> Value | None:
    if node.op is ops.MATMUL:
        return gemm(inputs[0], _as_constant(inputs[1]), has_tensor_cores)
    if node.op is ops.SCATTER and node.params["op"] == "set":
        return ordered.scatter_set(*inputs)
    if node.op not in _WINDOWED:
        return sink_transpose(node, inputs)
    x, (batch, channels, *sizes) = channels_last(inputs[0]), node.output.shape
    shape = (batch, *sizes, channels)
    if node.op is ops.CONV:
        return channels_first(windows.conv(x, _as_constant(inputs[1]), shape, has_tensor_cores, **node.params))
    if node.op is ops.MAX_POOL:
        return channels_first(windows.WINDOW(x, op="max", shape=shape, **node.params))
    return channels_first(windows.avg_pool(x, shape, **node.params))


def _as_constant(weights: Value) -> Value:
    """Weights are laid out when compiling even if they were too large to fold, as dequantised ones are."""
    array = None if weights.is_known else force(weights)
    return weights if array is None else ops.constant(array)

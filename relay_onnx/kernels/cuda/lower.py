"""From the core's primitives to those that have CUDA kernels."""

from collections.abc import Sequence
from functools import partial

from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.halves import round_halves
from relay_onnx.core.rewrite import decompose, rewrite, use_counts
from relay_onnx.kernels.cuda import ordered, windows
from relay_onnx.kernels.cuda.attention import fuse_attention
from relay_onnx.kernels.cuda.gemm import gemm
from relay_onnx.kernels.layout import channels_first, channels_last, sink_transpose
from relay_onnx.kernels.lowering import as_constant, channels_last_shape, stays_whole, tidy
from relay_onnx.kernels.scalars import keep_scalars_on_host

_WINDOWED = (ops.CONV, ops.MAX_POOL, ops.AVG_POOL)


def lower(graph: Graph, has_tensor_cores: bool) -> Graph:
    graph = round_halves(graph)
    graph = decompose(graph, lambda node: node.op in (*_WINDOWED, ops.softmax, ops.MEAN) or stays_whole(node))
    graph = rewrite(graph, partial(fuse_attention, use_counts(graph)))
    graph = rewrite(graph, partial(_to_kernel, has_tensor_cores))
    graph = decompose(graph, stays_whole)
    return keep_scalars_on_host(rewrite(graph, tidy))


def _to_kernel(has_tensor_cores: bool, node: Node, inputs: Sequence[Value]) -> Value | None:
    if node.op is ops.MATMUL:
        return gemm(inputs[0], as_constant(inputs[1]), has_tensor_cores)
    if node.op is ops.SCATTER and node.params["op"] == "set":
        return ordered.scatter_set(*inputs)
    if node.op not in _WINDOWED:
        return sink_transpose(node, inputs)
    x, shape = channels_last(inputs[0]), channels_last_shape(node.output.shape)
    if node.op is ops.CONV:
        return channels_first(windows.conv(x, as_constant(inputs[1]), shape, has_tensor_cores, **node.params))
    if node.op is ops.MAX_POOL:
        return channels_first(windows.WINDOW(x, op="max", shape=shape, **node.params))
    return channels_first(windows.avg_pool(x, shape, **node.params))

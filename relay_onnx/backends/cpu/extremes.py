"""The least and the greatest of a whole tensor in one pass, as dynamic quantisation wants them."""

from collections.abc import Sequence

from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Graph, Node, TensorType, Value, dims, ops
from relay_onnx.core.rewrite import rewrite
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_OPS = ("min", "max")
_PART = 1 << 14


def pair_extremes(graph: Graph) -> Graph:
    def is_extreme(node: Node) -> bool:
        is_whole = node.op is ops.REDUCE and node.output.size == 1 and not dims.le(node.inputs[0].size, _PART)
        return is_whole and node.params["op"] in _OPS

    found = {(node.inputs[0], node.params["op"]) for node in graph.walk() if is_extreme(node)}
    paired = {x for x, _ in found if all((x, op) in found for op in _OPS)}

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if not (is_extreme(node) and node.inputs[0] in paired):
            return None
        op = node.params["op"]
        return ops.reduce(op, EXTREMES(inputs[0])[_OPS.index(op)])

    return rewrite(graph, rule) if paired else graph


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    parts = node.output.shape[1]
    lanes = 2 * code.vector_lanes
    with code.parallel([parts], _PART // 4) as (part,):
        elements = reader.dense(x).shifted(part * _PART)
        count = code.opaque(dims.minimum(x.size - part * _PART, _PART))
        least = Total(code, "min", x.dtype, _PART, lanes, arithmetic.at_most)
        greatest = Total(code, "max", x.dtype, _PART, lanes, arithmetic.at_least)
        # Those two skip a NaN. Looking for it apart keeps each step from waiting for the last.
        nan = Total(code, "max", x.dtype, _PART, lanes, lambda seen, new: arithmetic.isnan(new).select(new, seen))
        for width, start, steps in ((lanes, 0, count // lanes), (1, count - count % lanes, count % lanes)):
            with code.loop(steps) as step:
                vector = elements.load(start + step * width, width)
                for total in (least, greatest, nan):
                    total.add(vector)
        high = arithmetic.across_lanes(arithmetic.maximum, arithmetic.maximum(greatest.get(), nan.get()))
        reader.output[part] = arithmetic.minimum(arithmetic.across_lanes(arithmetic.at_most, least.get()), high)
        reader.output[parts + part] = high


EXTREMES = KernelPrimitive(
    "extremes",
    lambda x: TensorType((2, dims.ceildiv(x.size, _PART)), x.dtype),
    template=Template(_write, (Need.DENSE,)),
)
"""The least of each part of a tensor, and then the greatest of each."""

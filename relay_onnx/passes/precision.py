"""Rounding the factors of products to half precision, where the user allows it and the device gains by it."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.dtypes import FLOAT16, FLOAT32
from relay_onnx.core.primitive import folding_everything
from relay_onnx.core.rewrite import as_constant, rewrite

Precision: TypeAlias = Literal["float32", "bfloat16", "float16"]

_HALF_PRODUCTS = {ops.MATMUL: ops.half_matmul, ops.CONV: ops.half_conv, ops.attention: ops.half_attention}


def round_products(graph: Graph, precision: Precision, gains: Callable[[Node], bool]) -> Graph:
    def rounded(x: Value) -> Value:
        if view := x.made_by("reshape", "transpose", "broadcast"):  # so that the rounding joins the producer's kernel
            return view.op(rounded(view.inputs[0]), **view.params)
        with folding_everything():
            return ops.to_bfloat16(x) if precision == "bfloat16" else x.astype(FLOAT16)

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if node.op not in _HALF_PRODUCTS or node.output.dtype != FLOAT32 or not gains(node):
            return None
        count = 3 if node.op is ops.attention else 2
        factors = [inputs[0], *map(as_constant, inputs[1:count])]
        return _HALF_PRODUCTS[node.op](*map(rounded, factors), *inputs[count:], **node.params)

    return graph if precision == "float32" else rewrite(graph, rule)

"""The few primitives that Relax has no operator for. Each is a PrimFunc that says which primitive it is."""

from typing import Any

import tvm
from tvm import te, tirx

from relay_onnx.core import Node, dtypes, ops

ATTRIBUTE = "relay_onnx.primitive"
PRIMITIVES = {primitive.name: primitive for primitive in (ops.BITCAST, ops.ALLOCATE, ops.WRITE_ROW, ops.ENTROPY)}


def prim_func(node: Node) -> Any:
    """It serves any sizes."""
    dtype = dtypes.storage(node.output.dtype).name
    shape = [tirx.Var("size", "int64") for _ in node.output.shape]
    inputs = []
    if node.op is ops.BITCAST:
        x = te.placeholder(shape, dtypes.storage(node.inputs[0].dtype).name)
        inputs = [x]
        result = te.compute(shape, lambda *index: _reinterpret(x(*index), dtype))
    elif node.op is ops.WRITE_ROW:
        inputs = [te.placeholder(shape, dtype), te.placeholder((), "int64"), te.placeholder(shape[1:], dtype)]
        old, position, row = inputs
        result = te.compute(shape, lambda *index: tirx.Select(index[0] == position(), row(*index[1:]), old(*index)))
    elif node.op is ops.ENTROPY:
        result = te.compute((), lambda: tirx.call_extern("int64", "random").astype(dtype))
    else:
        result = te.compute(shape, lambda *_: tvm.runtime.const(0, dtype))
    return te.create_prim_func([*inputs, result]).without_attr("global_symbol").with_attr(ATTRIBUTE, node.op.name)


def _reinterpret(element: Any, dtype: str) -> Any:
    return element.astype(dtype) if "bool" in (dtype, str(element.ty.dtype)) else tirx.reinterpret(dtype, element)

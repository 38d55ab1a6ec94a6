"""Tree ensembles. The trees are data, so the code is the same for ten nodes and for ten million."""

from collections.abc import Sequence

from relay_onnx.backends.cpu.plans import CpuOptions
from relay_onnx.backends.cpu.trees.slots import pack
from relay_onnx.backends.cpu.trees.walk import WALK
from relay_onnx.core import Node, Value, ops


def has_fixed_trees(node: Node) -> bool:
    x, *tables = node.inputs
    return isinstance(x.shape[1], int) and x.shape[1] > 0 and ops.Forest.of(tables) is not None


def lower(_: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    x, *tables = inputs
    forest = ops.Forest.of(tables)
    assert forest is not None
    assert isinstance(x.shape[1], int)
    layout, arrays = pack(forest, x.shape[1], node.params["op"])
    return WALK(x, *map(ops.constant, arrays), layout=layout, op=node.params["op"])

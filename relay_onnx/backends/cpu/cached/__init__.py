"""Attention that reads its keys and values where they lie, as a language model's cache must be read.

The heads of a group share each key that is fetched, and keys that the masks hide are left out. Whether there is one
query or several is seen when the model runs.
"""

from collections.abc import Sequence

from relay_onnx.backends.cpu.cached import blocks, single
from relay_onnx.backends.cpu.cached.operands import Operands, group_size
from relay_onnx.backends.cpu.plans import CpuOptions
from relay_onnx.codegen.reader import Reader
from relay_onnx.core import Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template


def suits(attention: Node) -> bool:
    """All but an encoder's, whose heads each see all of their own keys. Packing those once is a little faster."""
    (q, k, v, *_) = attention.inputs
    return k.shape[-1] != q.shape[-2] or group_size(attention.output, k, v) > 1 or ops.may_skip_keys(attention)


def is_over_cache(attention: Node) -> bool:
    """Whether the keys grow from run to run, or a single query reads them. Any copy would cost as much as attending."""
    (q, k, *_) = attention.inputs
    return q.shape[-2] == 1 or len(dims.terms(k.shape[-1])) > 1 or (suits(attention) and attention.output.rank > 4)


def lower(_options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    q, k, v, *others = inputs
    visible = ops.visible_keys(node.params["steps"], others, k.shape[-1])
    workspace = ops.allocate(single.workspace_shape(node.output.shape, k.shape[-1]), FLOAT32)
    return CACHED_ATTENTION(workspace, q, k, v, *visible, *others, shape=node.output.shape, **node.params)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    operands = Operands(reader, node)
    is_single = dims.equal(operands.queries, 1) if single.suits(operands) else 0
    if is_single != 0:
        with code.when(code.index(is_single).equals(1)):
            single.write(operands)
    if is_single != 1:
        with code.when(code.index(is_single).equals(0)):
            blocks.write(operands)


CACHED_ATTENTION = KernelPrimitive(
    "cached_attention",
    lambda *_, shape, **_params: TensorType(shape, FLOAT32),
    template=Template(_write, (Need.DENSE, Need.STRIDED), has_epilogue=True),
)
"""(workspace, Q, K, V, the two results of `visible_keys`, *others), with the parameters of `ops.attention`."""

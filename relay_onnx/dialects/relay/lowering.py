"""Rewrites a core graph into the part of the primitives that has rules."""

import math
import secrets
from collections.abc import Sequence

import numpy as np

from relay_onnx.core import Dim, Graph, Node, Shape, Value, dims, dtypes, ops
from relay_onnx.core.primitive import Primitive, same_type
from relay_onnx.core.rewrite import decompose, rewrite
from relay_onnx.dialects.composites import travels_whole
from relay_onnx.dialects.relay.rules import has_rule, is_static
from relay_onnx.passes.halves import keep_wide

_EPILOGUES = ("add", "sub", "mul", "div", "relu", "clip", "sigmoid", "tanh", "erf")


ZEROS = Primitive(
    "allocate",
    ops.shaped_type,
    decompose=lambda zero, shape: ops.broadcast_to(zero, shape),
    is_repeatable=False,
)
"""Relay cannot write in place, so this and the next stand in for primitives. An operand keeps it from being folded."""

WITH_ROW = Primitive(
    "write_row",
    same_type,
    decompose=lambda buffer, position, row: ops.where(
        ops.equal(ops.iota(buffer.shape[0], 0, buffer.rank), position), row, buffer
    ),
    is_repeatable=False,
)


_TAKE_OR_ZEROS = Primitive("take_or_zeros", ops.TAKE.infer)
GUARDED_TAKE = Primitive("guarded_take", ops.TAKE.infer, decompose=_TAKE_OR_ZEROS)
"""Clamping cannot keep Relay's read within an axis that turns out to be empty."""


def _is_function(node: Node) -> bool:
    """Whether a composite without a rule becomes a function of its own.

    An elementwise one stays where kernels can fuse with it, and an integer product where its weights are folded.
    """
    if node.op.is_elementwise or node.op in (ops.INTEGER_MATMUL, ops.INTEGER_CONV):
        return False
    return travels_whole(node) and all(x.size != 0 for x in node.inputs)


def lower(graph: Graph, *, may_call: bool) -> Graph:
    """Only if it `may_call` functions are composites left that have no rule."""
    flat_products: set[Value] = set()

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        match node.op.name:
            case "matmul":
                result = _matmul(*inputs)
                flat_products.update([result] if result.rank == 2 < node.output.rank else [])
                return result
            case "erf" if inputs[0].dtype == dtypes.FLOAT64:
                return _erf(*inputs)
            case "take" if not _stays_within(inputs[0].shape[node.params["axis"]], node.output.shape):
                return GUARDED_TAKE(*inputs, **node.params)
            case "allocate":
                return ZEROS(ops.constant(np.zeros((), node.output.dtype)), shape=node.output.shape)
            case "write_row":
                return WITH_ROW(*inputs)
            case "entropy":  # a module of stock operators has no source of it
                return ops.constant(secrets.randbits(64), dtypes.UINT64)
            case name if name in _EPILOGUES:
                return _on_flat_product(node, inputs, flat_products)
        return None

    return rewrite(decompose(keep_wide(graph), lambda node: has_rule(node) or (may_call and _is_function(node))), rule)


def _stays_within(length: Dim, shape: Shape) -> bool:
    """Whether a take of this shape from an axis of this length has no elements whenever that has none."""
    if (symbol := dims.as_symbol(length)) and dims.substitute(dims.product(shape), {symbol: 0}) == 0:
        return True
    return dims.le(1, length) or any(dims.le(size, length) for size in shape)


def _matmul(a: Value, b: Value) -> Value:
    """The product, with its leading dims flattened as nn.dense or nn.batch_matmul needs them."""
    depth, columns = b.shape[-2:]
    if dims.product(b.shape[:-2]) == 1 and is_static(b) and (b.rank == 2 or b.const is not None):
        return a.reshape(dims.product(a.shape[:-1]), depth) @ b.reshape(depth, columns)
    batch = ops.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if dims.is_static((*batch, a.shape[-2], columns)) and not isinstance(depth, int):  # TVM has no schedule for this
        return ops.reduce("sum", a[..., None, :] * b.T[..., None, :, :], -1)

    def batched(x: Value) -> Value:
        if dims.product(x.shape[:-2]) != 1:
            x = ops.broadcast_to(x, batch + x.shape[-2:])
        return x.reshape(dims.product(x.shape[:-2]), *x.shape[-2:])

    return batched(a) @ batched(b)


def _on_flat_product(node: Node, inputs: Sequence[Value], flat_products: set[Value]) -> Value | None:
    """Apply a bias, a residual or an activation before a product gets its shape back, in nn.dense's own kernel."""
    shape = node.output.shape
    sources = [reshape.inputs[0] for value in inputs if value.shape == shape and (reshape := value.made_by("reshape"))]
    flat = next((source for source in sources if source in flat_products and source.shape[-1:] == shape[-1:]), None)
    if flat is None or any(value.rank > 1 and value.shape != shape for value in inputs):
        return None
    result = node.op(*(value.reshape(*flat.shape) if value.rank > 1 else value for value in inputs), **node.params)
    flat_products.add(result)
    return result


def _erf(x: Value) -> Value:
    """TVM computes erf in float32 whatever the type. This series has only positive terms, so nothing cancels."""
    limit, terms = 6, 110  # past the limit erf rounds to 1, and up to it further terms round to nothing
    near = ops.minimum(ops.maximum(x, -limit), limit)
    square = near * near
    ratios = square[..., None] * (2 / (2 * np.arange(1, terms) + 1))
    series = 1 + ops.reduce("sum", ops.cumulative("prod", ratios, -1), -1)
    return ops.where(abs(x) >= limit, near / limit, near * ops.exp(-square) * series * (2 / math.sqrt(math.pi)))

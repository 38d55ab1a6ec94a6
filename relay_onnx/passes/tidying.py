"""The last changes before fusion."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relay_onnx.core import Dim, Graph, Node, Value, dims, ops
from relay_onnx.core.rewrite import rewrite
from relay_onnx.passes.patterns import scalar

_WIDEST_CONCAT = 32
_FEW_COLOURS = 7

_UNFOLDED_IOTA = replace(ops.IOTA, folds=False)
"""A short iota would become a constant again."""


def tidy(graph: Graph) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if node.op is ops.TRANSPOSE:
            return _drop_idle_transpose(node, inputs[0])
        if node.op is ops.SCATTER:  # its kernel works in place, and the schedule drops the copy where it can
            return ops.SCATTER(ops.COPY(inputs[0]), *inputs[1:], **node.params)
        if node.op is ops.TAKE:
            repeat = _as_repeat(inputs[0], inputs[1], **node.params)
            return _as_open_broadcast(inputs[0], inputs[1], **node.params) if repeat is None else repeat
        if node.op is ops.PAD:
            return _pad_longer_rows(inputs[0], inputs[1], **node.params)
        return _split_concat(node, inputs) if node.op is ops.CONCAT else None

    return rewrite(graph, rule)


def _drop_idle_transpose(node: Node, x: Value) -> Value | None:
    """One that moves only axes of size 1 is a reshape."""
    long_axes = [axis for axis in node.params["axes"] if x.shape[axis] != 1]
    return x.reshape(*node.output.shape) if long_axes == sorted(long_axes) else None


def _as_repeat(x: Value, indices: Value, axis: int) -> Value | None:
    """Enlarging by the nearest element. As a formula, its indices show which vectors to load."""
    length = x.shape[axis]
    count = indices.size // length if indices.rank == 1 and length != 0 else 0
    if not isinstance(count, int) or count < 2 or count * length != indices.size:
        return None
    if indices.const is not None:
        repeated = np.arange(indices.const.size) // count
        is_repeat = np.array_equal(indices.const.clip(0, repeated[-1]), repeated)
    else:
        quotient = indices.made_by("div")
        is_repeat = bool(quotient and quotient.inputs[0].made_by("iota") and scalar(quotient.inputs[1]) == count)
    return ops.REPEAT(x, axis=axis, count=count) if is_repeat else None


def _as_open_broadcast(x: Value, indices: Value, axis: int) -> Value | None:
    """Indices that count up along an open last dim, as in a broadcast. As an iota, they let whole vectors load."""
    if axis != x.rank - 1 or isinstance(x.shape[axis], int) or indices.const is None or indices.size == 1:
        return None
    counts_up = np.array_equal(indices.const, np.arange(indices.const.size))
    return ops.TAKE(x, _UNFOLDED_IOTA(size=indices.size), axis=axis) if counts_up else None


def _pad_longer_rows(x: Value, fill: Value, widths: Sequence[tuple[Dim, Dim]]) -> Value | None:
    """A pixel's few colours fill no vector, but a row of pixels is padded in the same way."""
    depth = x.shape[-1]
    is_stored = x.node is None
    if not is_stored or x.rank < 2 or widths[-1] != (0, 0) or not dims.le(depth, _FEW_COLOURS):
        return None
    before, after = widths[-2]
    rows = x.reshape(*x.shape[:-2], x.shape[-2] * depth)
    return ops.pad(rows, [*widths[:-2], (before * depth, after * depth)], fill)


def _split_concat(node: Node, inputs: Sequence[Value]) -> Value | None:
    """A compiler's time grows faster than a kernel's size, and the narrow kernels are often all the same."""
    if len(inputs) <= _WIDEST_CONCAT:
        return None
    while len(inputs) > _WIDEST_CONCAT:
        groups = (inputs[start : start + _WIDEST_CONCAT] for start in range(0, len(inputs), _WIDEST_CONCAT))
        inputs = [ops.concat(group, **node.params) for group in groups]
    return ops.concat(inputs, **node.params)

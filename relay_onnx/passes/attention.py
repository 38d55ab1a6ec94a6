"""Recognising softmax(f(Q K)) V, however a model spells it, as the composite `attention`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from relay_onnx.core import Graph, Node, Shape, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.rewrite import force, rewrite, use_counts
from relay_onnx.passes.patterns import either_order, scalar

_LARGEST_INSPECTED = 1 << 22


def form_attention(graph: Graph) -> Graph:
    has_any = any(node.op is ops.softmax for node in graph.walk())
    return rewrite(graph, partial(_attention, use_counts(graph))) if has_any else graph


def _attention(uses: Counter[Value], node: Node, inputs: Sequence[Value]) -> Value | None:
    """It follows the old graph to see that nothing else uses the scores, and gives new values."""
    if node.op is not ops.MATMUL or node.output.dtype != FLOAT32:
        return None
    old = node.inputs[0]
    (weights, v) = inputs
    shape = weights.shape
    if _restates_keys(old) and uses[old] == 1:
        old = _operand(old, 0)
        weights = _operand(weights, 0)
    clears_nan = _is_nan_cleared(old) and uses[old] == 1
    if clears_nan:
        old = _operand(old, 2)
        weights = _operand(weights, 2)
    softmax = old.made_by("softmax")
    if not softmax or softmax.params["axis"] != old.rank - 1 or uses[old] != 1 + clears_nan:
        return None
    old = _operand(old, 0)
    scores = _operand(weights, 0)
    steps: list[ops.ScoreStep] = []
    others: list[Value] = []
    while uses[old] == 1 and (step := old.made_by("add", "sub", "mul", "div", "where", "tanh")) and scores.node:
        place = next((place for place, value in enumerate(step.inputs) if _leads_to_product(value, old.shape)), None)
        if place is None:
            return None
        name = step.op.name
        operands = [value for other, value in enumerate(scores.node.inputs) if other != place]
        if name == "div" and place == 0 and (divisor := scalar(operands[0])):
            name = "mul"
            operands = [ops.constant(1 / divisor, FLOAT32)]
        if not (name == "add" and _is_zeros(operands[0])):
            steps.insert(0, ops.ScoreStep(name, len(step.inputs), place))
            others[:0] = operands
        old = step.inputs[place]
        scores = _operand(scores, place)
        if _restates_keys(old) and uses[old] == 1 and _operand(old, 0).shape == shape:
            old = _operand(old, 0)
            scores = _operand(scores, 0)
    product = scores.made_by("matmul")
    if not product or uses[old] != 1 or scores.shape != shape or shape[:-1] != node.output.shape[:-1]:
        return None
    others = [
        x if x.shape[-1:] in ((), (1,)) else ops.with_dim(x, -1, shape[-1], "the numbers of keys") for x in others
    ]
    q, k = product.inputs
    return ops.attention(*_grouped(q, k, v, others), steps=tuple(steps), clears_nan=clears_nan)


def _operand(value: Value, place: int) -> Value:
    return value.node.inputs[place] if value.node else value


def _is_zeros(mask: Value) -> bool:
    """Exporters give an encoder without padding a mask too."""
    array = force(mask) if dims.le(mask.size, _LARGEST_INSPECTED) else None
    return array is not None and not array.any()


def _restates_keys(scores: Value) -> bool:
    """Where a mask is cut to the number of keys, the scores' last dim goes by another formula for a while."""
    node = scores.made_by("reshape", "take")
    if node is None or (node.op is ops.TAKE and not ops.is_open_broadcast(node)):
        return False
    return node.inputs[0].rank == scores.rank and node.inputs[0].shape[:-1] == scores.shape[:-1]


def _is_nan_cleared(weights: Value) -> bool:
    """where(isnan(p), 0, p), by which torch zeroes the rows that are masked entirely."""
    where = weights.made_by("where")
    test = where and where.inputs[0].made_by("isnan")
    return bool(where and test and scalar(where.inputs[1]) == 0 and test.inputs[0] is where.inputs[2])


def _leads_to_product(value: Value, shape: Shape, depth: int = 6) -> bool:
    if value.shape != shape or value.dtype != FLOAT32 or value.node is None or depth == 0:
        return False
    if _restates_keys(value):
        return _leads_to_product(_operand(value, 0), _operand(value, 0).shape, depth - 1)
    return value.node.op is ops.MATMUL or (
        value.node.op.is_elementwise and any(_leads_to_product(v, shape, depth - 1) for v in value.node.inputs)
    )


def _grouped(q: Value, k: Value, v: Value, others: Sequence[Value]) -> list[Value]:
    """The operands, without copies of the keys and values. Heads that share theirs get an axis, which broadcasts."""
    plain, factor = _unscaled(k)
    keys = _unrepeated(plain.T)
    values = _unrepeated(v)
    is_grouped = keys is not None and values is not None and keys.shape[-4] == values.shape[-4]
    if factor is not None and (is_grouped or k.shape[-1] != q.shape[-2]):
        q = q * factor
        k = plain
    if keys is None or values is None or not is_grouped:
        return [q, k, v, *others]
    heads = v.shape[-3]
    shared = keys.shape[-4]

    def by_group(x: Value) -> Value:
        if x.rank < 3:
            return x
        split = (1, 1) if x.shape[-3] == 1 else (shared, heads // shared)
        return ops.retyped(x, (*x.shape[:-3], *split, *x.shape[-2:]))

    return [by_group(q), keys.T, values, *map(by_group, others)]


def _unscaled(k: Value) -> tuple[Value, Value | None]:
    """Without a factor, which torch shares out between the queries and the keys."""
    if transpose := k.made_by("transpose"):
        plain, factor = _unscaled(transpose.inputs[0])
        return ops.transpose(plain, transpose.params["axes"]), factor
    for plain, factor in either_order(k, "mul"):
        if 0 < abs(scalar(factor) or 0) <= 1 and plain.shape == k.shape:
            return plain, factor.reshape()
    return k, None


def _unrepeated(x: Value) -> Value | None:
    """[..., heads, 1, length, features], of which each head is repeated to give x."""
    merge = x.made_by("reshape")
    repeat = merge and merge.inputs[0].made_by("broadcast")
    if not repeat or x.rank < 3 or repeat.output.rank != x.rank + 1:
        return None
    (*outer, heads, copies, length, features) = repeat.output.shape
    is_repeat = repeat.inputs[0].shape == (*outer, heads, 1, length, features) and isinstance(heads * copies, int)
    return repeat.inputs[0] if is_repeat and x.shape == (*outer, heads * copies, length, features) else None

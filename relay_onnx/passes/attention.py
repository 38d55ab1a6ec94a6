"""Recognising softmax(f(Q K)) V, however a model spells it, as the composite `attention`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from relay_onnx.core import Graph, Node, Shape, Value, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.rewrite import rewrite, use_counts
from relay_onnx.passes.patterns import scalar


def form_attention(graph: Graph) -> Graph:
    has_any = any(node.op is ops.softmax for node in graph.walk())
    return rewrite(graph, partial(_attention, use_counts(graph))) if has_any else graph


def _attention(uses: Counter[Value], node: Node, inputs: Sequence[Value]) -> Value | None:
    """It follows the old graph to see that nothing else uses the scores, and gives new values."""
    if node.op is not ops.MATMUL or node.output.dtype != FLOAT32:
        return None
    old = node.inputs[0]
    (weights, v) = inputs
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
        steps.insert(0, ops.ScoreStep(name, len(step.inputs), place))
        others[:0] = operands
        old = step.inputs[place]
        scores = _operand(scores, place)
    product = scores.made_by("matmul")
    if not product or uses[old] != 1 or scores.shape[:-1] != node.output.shape[:-1]:
        return None
    return ops.attention(*product.inputs, v, *others, steps=tuple(steps), clears_nan=clears_nan)


def _operand(value: Value, place: int) -> Value:
    return value.node.inputs[place] if value.node else value


def _is_nan_cleared(weights: Value) -> bool:
    """where(isnan(p), 0, p), by which torch zeroes the rows that are masked entirely."""
    where = weights.made_by("where")
    test = where and where.inputs[0].made_by("isnan")
    return bool(where and test and scalar(where.inputs[1]) == 0 and test.inputs[0] is where.inputs[2])


def _leads_to_product(value: Value, shape: Shape, depth: int = 6) -> bool:
    if value.shape != shape or value.dtype != FLOAT32 or value.node is None or depth == 0:
        return False
    return value.node.op is ops.MATMUL or (
        value.node.op.is_elementwise and any(_leads_to_product(v, shape, depth - 1) for v in value.node.inputs)
    )

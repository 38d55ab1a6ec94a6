"""Recognising softmax(f(Q K)) V, which each device computes in one kernel without storing the scores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from relay_onnx.core import Node, Shape, Value, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.patterns import scalar
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.terms import Term

Step: TypeAlias = tuple[str, int, int]
"""A part of f: an elementwise primitive's name, its number of operands, and the place of the scores among them."""


@dataclass(frozen=True)
class Attention:
    q: Value
    k: Value
    """Its columns are the keys."""
    v: Value
    steps: tuple[Step, ...]
    others: tuple[Value, ...]
    """The operands of the steps beside the scores, in order."""
    clears_nan: bool
    """A row of weights that is NaN, as one that is masked entirely is, counts as zeros."""


def find_attention(uses: Counter[Value], node: Node, inputs: Sequence[Value]) -> Attention | None:
    """For a rewrite rule. It follows the old graph to see that nothing else uses the scores, and gives new values."""
    if node.op is not ops.MATMUL or node.output.dtype != FLOAT32:
        return None
    old, (weights, v) = node.inputs[0], inputs
    clears_nan = _is_nan_cleared(old) and uses[old] == 1
    if clears_nan:
        old, weights = _operand(old, 2), _operand(weights, 2)
    softmax = old.made_by("softmax")
    if not softmax or softmax.params["axis"] != old.rank - 1 or uses[old] != 1 + clears_nan:
        return None
    old, scores = _operand(old, 0), _operand(weights, 0)
    steps: list[Step] = []
    others: list[Value] = []
    while uses[old] == 1 and (step := old.made_by("add", "sub", "mul", "div", "where", "tanh")) and scores.node:
        place = next((place for place, value in enumerate(step.inputs) if _leads_to_product(value, old.shape)), None)
        if place is None:
            return None
        name, operands = step.op.name, [value for other, value in enumerate(scores.node.inputs) if other != place]
        if name == "div" and place == 0 and (divisor := scalar(operands[0])):
            name, operands = "mul", [ops.constant(1 / divisor, FLOAT32)]
        steps.insert(0, (name, len(step.inputs), place))
        others[:0] = operands
        old, scores = step.inputs[place], _operand(scores, place)
    product = scores.made_by("matmul")
    if not product or uses[old] != 1 or scores.shape[:-1] != node.output.shape[:-1]:
        return None
    return Attention(product.inputs[0], product.inputs[1], v, tuple(steps), tuple(others), clears_nan)


def apply_steps(steps: Iterable[Step], score: Term, others: Iterable[Term]) -> Term:
    """f of one score, given the elements of `Attention.others` that go with it."""
    rest = iter(others)
    for name, count, place in steps:
        score = arithmetic.RULES[name](*(score if at == place else next(rest) for at in range(count)))
    return score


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
    is_elementwise = value.node.op.name in arithmetic.RULES
    return value.node.op is ops.MATMUL or (
        is_elementwise and any(_leads_to_product(v, shape, depth - 1) for v in value.node.inputs)
    )

"""Attention, which a device computes in one kernel without storing the scores."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import ELEMENTWISE, WHERE, isnan, where
from relay_onnx.core.ops.linalg import MATMUL
from relay_onnx.core.ops.nn import softmax
from relay_onnx.core.primitive import composite

T = TypeVar("T")


class ScoreStep(NamedTuple):
    """An elementwise primitive that is applied to the scores, such as a scale or a mask."""

    name: str
    operand_count: int
    place: int
    """That of the scores among the operands."""


def apply_steps(steps: Iterable[ScoreStep], apply: Callable[..., T], scores: T, others: Iterable[T]) -> T:
    """`apply` takes a primitive's name and its operands. `others` are those beside the scores, in order."""
    rest = iter(others)
    for step in steps:
        scores = apply(step.name, *(scores if at == step.place else next(rest) for at in range(step.operand_count)))
    return scores


def _attention_type(q: Value, k: Value, v: Value, *_others: Value, **_params: object) -> TensorType:
    return MATMUL.result_type(Value(MATMUL.result_type(q, k)), v)


@composite(_attention_type)
def attention(q: Value, k: Value, v: Value, *others: Value, steps: tuple[ScoreStep, ...], clears_nan: bool) -> Value:
    """softmax(steps(q @ k)) @ v, in float32. No step makes the scores larger, and neither does v's batch.

    With `clears_nan`, a row of weights that is NaN, as one that is masked entirely is, counts as zeros.
    """

    def apply(name: str, *operands: Value) -> Value:
        return (WHERE if name == "where" else ELEMENTWISE[name])(*operands)

    scores = apply_steps(steps, apply, MATMUL(q, k), others)
    weights = softmax(scores, axis=scores.rank - 1)
    return MATMUL(where(isnan(weights), 0, weights) if clears_nan else weights, v)

"""Attention, which a device computes in one kernel without storing the scores."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import FLOAT32, INT32
from relay_onnx.core.graph import Node, TensorType, Value
from relay_onnx.core.ops.elementwise import ELEMENTWISE, WHERE, isnan, where
from relay_onnx.core.ops.linalg import MATMUL
from relay_onnx.core.ops.nn import softmax
from relay_onnx.core.ops.reductions import reduce
from relay_onnx.core.ops.shape import as_value, iota
from relay_onnx.core.primitive import composite

T = TypeVar("T")

_FEW_KEYS = 128

_HIDING = 1e30
"""A mask that puts a score so far below another leaves it no weight."""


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


def _apply(name: str, *operands: Value) -> Value:
    return (WHERE if name == "where" else ELEMENTWISE[name])(*operands)


def _masking(steps: Sequence[ScoreStep], others: Sequence[Value]) -> tuple[Sequence[ScoreStep], Sequence[Value]]:
    """The last steps that only mask, with their operands. One that differs by head would take too long to search."""
    step = len(steps)
    operand = len(others)
    while step and steps[step - 1].name in ("add", "where"):
        first = operand - steps[step - 1].operand_count + 1
        if any(x.shape[-3:-2] not in ((), (1,)) for x in others[first:operand]):
            break
        step -= 1
        operand = first
    return steps[step:], others[operand:]


def may_skip_keys(attention: Node) -> bool:
    """Whether there may be many keys, and a mask that could be causal, or could end a cache early."""
    (q, k, _, *others) = attention.inputs
    queries = q.shape[-2]
    keys = k.shape[-1]
    masks = (x for x in _masking(attention.params["steps"], others)[1] if x.shape[-1:] == (keys,))
    return not dims.le(keys, _FEW_KEYS) and any(keys != queries or x.shape[-2:-1] == (queries,) for x in masks)


def visible_keys(steps: Sequence[ScoreStep], others: Sequence[Value], keys: Dim) -> tuple[Value, Value]:
    """For each query, the first key that its masks leave any weight, and the end of those keys.

    They are int32, with a last axis of 1. A query that is masked entirely has them all.
    """
    masking, masks = _masking(steps, others)
    bias = apply_steps(masking, _apply, as_value(0, FLOAT32), masks)
    if bias.shape[-1:] != (keys,):
        return as_value(0, INT32), as_value(keys, INT32)
    is_hidden = bias < reduce("max", bias, -1, keepdims=True) - _HIDING
    places = iota(keys).astype(INT32)
    first = reduce("min", where(is_hidden, as_value(keys, INT32), places), -1, keepdims=True)
    return first, reduce("max", where(is_hidden, 0, places + 1), -1, keepdims=True)


def _attention_type(q: Value, k: Value, v: Value, *_others: Value, **_params: object) -> TensorType:
    return MATMUL.result_type(Value(MATMUL.result_type(q, k)), v)


@composite(_attention_type)
def attention(q: Value, k: Value, v: Value, *others: Value, steps: tuple[ScoreStep, ...], clears_nan: bool) -> Value:
    """softmax(steps(q @ k)) @ v, in float32. No step makes the scores larger, and neither does v's batch.

    With `clears_nan`, a row of weights that is NaN, as one that is masked entirely is, counts as zeros.
    """
    scores = apply_steps(steps, _apply, MATMUL(q, k), others)
    weights = softmax(scores, axis=scores.rank - 1)
    return MATMUL(where(isnan(weights), 0, weights) if clears_nan else weights, v)

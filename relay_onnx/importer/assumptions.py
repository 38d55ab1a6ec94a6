"""Run-time conditions that decide a rank. A converter asks, and `forks` converts it once for each answer."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from relay_onnx.core import Value, ops
from relay_onnx.core.primitive import identity_of, setting
from relay_onnx.core.rewrite import force

_assumed: ContextVar[Mapping[Hashable, bool]] = ContextVar("assumed")


@dataclass(frozen=True)
class Question:
    condition: Value
    """A boolean scalar."""
    text: str
    """It completes "... must be known when compiling"."""
    usual: bool | None
    """The answer to compile for, if not both can be."""


class Assumption(NamedTuple):
    question: Question
    holds: bool


Case: TypeAlias = tuple[Assumption, ...]


class Undecided(Exception):
    """A converter cannot go on without an answer."""

    def __init__(self, question: Question, is_nested: bool = False) -> None:
        self.question = question
        self.is_nested = is_nested
        """It was asked in a subgraph or a function, whose values may mean nothing outside."""


def assuming(case: Case) -> contextlib.AbstractContextManager[None]:
    answers = dict(_assumed.get({}))
    for question, holds in case:
        answers[identity_of(question.condition)] = holds
        if question.condition.dims is not None:
            answers[identity_of(ops.as_truth(1 - question.condition.dims.item()))] = not holds
    return setting(_assumed, answers)


def assumed(condition: Value) -> bool | None:
    """Whether a condition holds in the code that is being converted, if that is known."""
    if condition.const is not None:
        return bool(condition.const)
    return _assumed.get({}).get(identity_of(condition), ops.is_checked(condition) or None)


def decide(condition: Value, text: str, usual: bool | None = None) -> bool:
    """Whether a boolean scalar is true. Where that is open, the converter will be called again for each answer."""
    if (holds := assumed(condition)) is not None:
        return holds
    if (constant := force(condition)) is not None:
        return bool(constant)
    raise Undecided(Question(condition, text, usual))

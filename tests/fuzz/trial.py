"""One case, compiled once and judged on each of its datasets."""

import warnings
from dataclasses import dataclass

import numpy as np

import relay_onnx
from relay_onnx.runtime.model import with_threads
from tests.fuzz.bounds import Bounds
from tests.fuzz.stepwise import Rejected
from tests.matrix.results import one_line

PASS = "pass"
ILL_CONDITIONED = "too ill-conditioned to judge"
REJECTED = "rejected by onnxruntime"
"""A fault of the generator. The outcomes that `Verdict.is_failure` names are the compiler's."""


@dataclass(frozen=True)
class Verdict:
    outcome: str
    reason: str = ""

    def __str__(self):
        return f"{self.outcome}: {self.reason}" if self.reason else self.outcome

    @property
    def is_failure(self):
        """A wrong answer, a refusal, an error, a crash or a hang."""
        return self.outcome not in (PASS, ILL_CONDITIONED, REJECTED)


@dataclass(frozen=True)
class Compiler:
    target: str = "llvm"
    threads: int = 1
    kernels: str = "own"

    def __call__(self, model):
        return with_threads(relay_onnx.compile(model, self.target, kernels=self.kernels), self.threads).run


def judge(case, compiler):
    warnings.simplefilter("ignore")
    try:
        return _verdict(case, Bounds.of(case), compiler)
    except Rejected as error:
        return Verdict(REJECTED, one_line(error))


def _verdict(case, bounds, compiler):
    given = [{name: x.copy() for name, x in feeds.items()} for feeds in case.datasets]
    try:
        run = compiler(case.model)
        answers = [run(feeds) for feeds in given]  # all come first, in case a run overwrites an earlier one's
    except relay_onnx.UnsupportedError as error:
        return Verdict("refused", one_line(error))
    except Exception as error:
        return Verdict(type(error).__name__, one_line(error))
    for position, feeds in enumerate(case.datasets):
        if complaint := _overwritten(given[position], feeds) or bounds[position].complaint(answers[position]):
            return Verdict("wrong", f"in run {position}, {complaint}")
    return Verdict(ILL_CONDITIONED if any(map(Bounds.hide_too_much, bounds, answers)) else PASS)


def _overwritten(given, original):
    changed = (name for name, x in original.items() if not np.array_equal(given[name], x, equal_nan=True))
    return next((f"the input {name} was overwritten" for name in changed), None)

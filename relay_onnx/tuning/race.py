"""Comparing two builds of the same thing on one machine: first their outputs, then their times."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array
from relay_onnx.testing.comparison import relative_error
from relay_onnx.tuning.machines import JobFailure, Machine

WHOLE = ""
"""Stands for all kernels together."""

_TOLERANCE = 2e-5
_NARROW_TOLERANCE = 2e-3
_LEAST_ROUNDS = 3
_TURN_SECONDS = 0.03


class Runner(Protocol):
    def outputs(self) -> list[Array]: ...

    def times(self) -> Array:
        """Run once, and give the seconds of each of the program's `kernels`."""


@dataclass(frozen=True, eq=False)
class Candidate:
    library: bytes
    start: Callable[[Machine, bytes], Runner]
    kernels: Sequence[str] = (WHOLE,)

    def on(self, machine: Machine) -> Runner:
        return self.start(machine, self.library)


@dataclass(frozen=True)
class Race:
    mismatch: str = ""
    """How the outputs differ, if they do. Nothing was timed then."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Of the default, for each kernel that ran."""
    speedups: dict[str, float] = field(default_factory=dict)


def fault(result: Race | JobFailure) -> str:
    """Why a candidate must not be used, if it must not."""
    return result.reason if isinstance(result, JobFailure) else result.mismatch


def race(default: Candidate, candidate: Candidate, seconds: float, machine: Machine) -> Race:
    """The two take short turns, so that whatever else slows the machine down slows both."""
    if default not in machine.started:
        machine.started[default] = default.on(machine)
    runners = {"default": machine.started[default], "candidate": candidate.on(machine)}
    for got, want in zip(runners["candidate"].outputs(), runners["default"].outputs(), strict=True):
        is_narrow = dtypes.is_float(want.dtype) and want.dtype.itemsize < 4
        if (error := relative_error(got, want)) > (_NARROW_TOLERANCE if is_narrow else _TOLERANCE):
            return Race(f"an output is off by {error:.1e}")

    turns: dict[str, list[Array]] = {name: [] for name in runners}
    deadline = time.monotonic() + seconds
    while len(turns["default"]) < _LEAST_ROUNDS or time.monotonic() < deadline:
        for name, runner in runners.items():
            turns[name].append(_turn(runner))
    before = _by_kernel(default, turns["default"])
    after = _by_kernel(candidate, turns["candidate"])
    ran = [kernel for kernel in before if kernel in after and before[kernel].all() and after[kernel].all()]
    return Race(
        seconds={kernel: float(np.median(before[kernel])) for kernel in ran},
        speedups={kernel: round(float(np.median(before[kernel] / after[kernel])), 4) for kernel in ran},
    )


def _turn(runner: Runner) -> Array:
    """The first run finds the other's data in the cache, so it counts only if it takes the whole turn."""
    deadline = time.monotonic() + _TURN_SECONDS
    runs = [runner.times()]
    while time.monotonic() < deadline:
        runs.append(runner.times())
    return np.asarray(np.median(runs[1:] or runs, axis=0))


def _by_kernel(program: Candidate, turns: Sequence[Array]) -> dict[str, Array]:
    times = np.array(turns)
    names = np.array(program.kernels)
    return {kernel: times[:, names == kernel].sum(1) for kernel in set(program.kernels)} | {WHOLE: times.sum(1)}

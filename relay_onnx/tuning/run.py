"""What tuning does on either dialect: it keeps to the budget, keeps the records, and checks the result as a whole."""

import math
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from relay_onnx.backends.choices import Choice
from relay_onnx.codegen.toolchain import Compiler
from relay_onnx.errors import InputError, ToolchainError, UnsupportedError
from relay_onnx.records import LEAST_SPEEDUP, Record, Records
from relay_onnx.tuning.machines import Job, JobFailure, Machines
from relay_onnx.tuning.race import WHOLE, Candidate, Race, race


@dataclass(frozen=True)
class TuningReport:
    seconds: float
    trials: int
    kernels: int
    """How many of the model's kernels are worth tuning."""
    improved: int
    """For how many of them the records hold something faster."""
    speedup: float | None
    """Of the whole model with the records, once that has been measured."""


class Trial(NamedTuple):
    job: Job
    learn: Callable[[Any], Sequence[Record]]
    """From the job's result or its `JobFailure`."""


@dataclass
class Run:
    records: Records
    path: Path
    machines: Machines
    compiler: Compiler
    started: float
    budget: float
    progress: Callable[[TuningReport], object] | None
    kernels: Collection[str] = ()
    trials: int = 0
    speedup: float | None = None

    def report(self) -> TuningReport:
        improved = len(self.records.chosen(self.kernels))
        return TuningReport(time.monotonic() - self.started, self.trials, len(self.kernels), improved, self.speedup)

    def measure(self, job: Job) -> Any:
        self.machines.start(job)
        while True:
            finished = self.machines.finish(math.inf)
            if finished and finished[0] is job:  # and not one that the search had given up on
                return finished[1]

    def baseline(self, default: Candidate) -> Race:
        """Where the time goes without tuning."""
        result: Race | JobFailure = self.measure(partial(race, default, default, 0))
        if isinstance(result, JobFailure):
            raise InputError(f"the model fails on these inputs, or is not for that machine's CPU: {result.reason}")
        if result.mismatch:
            raise UnsupportedError("the model's outputs differ from run to run, so no candidate could be checked")
        return result

    def search(self, next_trial: Callable[[], Trial | None], build_seconds: float) -> None:
        """Go on while there are trials, leaving time for `confirm`. `build_seconds` is what the whole model takes."""
        stop = self.started + self.budget - 2 * (build_seconds + self._confirming_seconds)
        running: dict[Job, Trial] = {}
        while True:
            has_room = len(running) < self.machines.count and time.monotonic() < stop
            if has_room and (trial := next_trial()):
                running[trial.job] = trial
                self.machines.start(trial.job)
            elif running and (finished := self.machines.finish(stop + build_seconds)):
                if trial := running.pop(finished[0], None):  # a server that was given up on may answer after all
                    self.records.append(self.path, trial.learn(finished[1]))
                    self.trials += 1
                    if self.progress:
                        self.progress(self.report())
            else:
                break
        if self.kernels and not self.trials and time.monotonic() > stop:
            least = self.started + self.budget - stop + time.monotonic() - self.started
            warnings.warn(f"the budget left no time for a trial; this model needs over {least:.0f} s", stacklevel=4)

    def confirm(self, default: Candidate, build: Callable[[Mapping[str, Choice]], Candidate]) -> None:
        """Race the whole model with all that was chosen, and once more without what was slower there."""
        program = default
        built = None
        for is_last in (False, True):
            if not (chosen := self.records.chosen(self.kernels)):
                return
            try:
                program = program if chosen == built else build(chosen)
                built = chosen
            except UnsupportedError as error:
                self._reject(chosen, str(error))
                return
            result: Race | JobFailure = self.measure(partial(race, default, program, self._confirming_seconds))
            if isinstance(result, JobFailure):
                raise ToolchainError(f"the tuned model could not be measured as a whole: {result.reason}")
            losers = [kernel for kernel in chosen if result.speedups.get(kernel, 1) < 1]
            if not result.mismatch and result.speedups[WHOLE] >= LEAST_SPEEDUP and (is_last or not losers):
                self.speedup = result.speedups[WHOLE]
                return
            if result.mismatch or is_last:
                self._reject(chosen, result.mismatch or "the model was no faster")
                return
            self.records.append(self.path, [Record(k, chosen[k], rejected="it was slower in the end") for k in losers])

    def _reject(self, kernels: Collection[str], reason: str) -> None:
        """Leave the kernels with their defaults, and not with runners-up that nothing has confirmed."""
        while chosen := self.records.chosen(kernels):
            self.records.append(self.path, [Record(k, choice, rejected=reason) for k, choice in chosen.items()])

    @property
    def _confirming_seconds(self) -> float:
        return min(max(self.budget / 40, 2), 20)

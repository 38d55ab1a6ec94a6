"""Tuning our kernels. A trial builds the whole model with one candidate for each costly kernel, and profiles it.

So a candidate is timed with the work that is fused into it and with the cache as the model leaves it, and one
compilation serves every kernel.
"""

import gc
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.backends.choices import TRACE, Choice, Choices
from relay_onnx.building import compile_module
from relay_onnx.codegen.artifact import Artifact
from relay_onnx.codegen.timing import PROGRAM
from relay_onnx.core.dtypes import Array
from relay_onnx.records import Record
from relay_onnx.runtime.engine import LoadedCode, NativeEngine
from relay_onnx.schedule.fusion import Kernel
from relay_onnx.tuning.machines import JobFailure, Machine
from relay_onnx.tuning.race import WHOLE, Candidate, Race, fault, race
from relay_onnx.tuning.run import Run, Trial
from relay_onnx.tuning.search import Search

_LARGE_BYTES = 1 << 22

_BREADTHS = ((0.05, 6), (0.01, 3), (0.002, 1))
"""From what share of the model's time a kernel is searched how widely."""


def tune(run: Run, module: Any, target: Any, inputs: Sequence[Array]) -> None:
    tuner = _Tuner(run, module, target, inputs)
    run.kernels = list(tuner.searches)
    run.search(tuner.next_trial, tuner.build_seconds)
    run.confirm(tuner.default, lambda chosen: tuner.build(chosen)[0])


class _Tuner:
    def __init__(self, run: Run, module: Any, target: Any, inputs: Sequence[Array]) -> None:
        self._run = run
        self._module = module
        self._target = target
        self._inputs = inputs
        self._suspects: list[dict[str, Choice]] = []
        """Sets of candidates, of which one may have failed a trial."""
        started = time.monotonic()
        self.default, choices = self.build({})
        seconds = run.baseline(self.default).seconds
        self.build_seconds = time.monotonic() - started
        self.searches: dict[str, Search] = {}
        for kernel, knobs in choices.made.items():
            share = seconds[kernel] / seconds[WHOLE] if kernel in seconds else 0
            if breadth := next((breadth for least, breadth in _BREADTHS if share >= least), 0):
                if kernel in choices.unscheduled:
                    from relay_onnx.tuning.traces import sample_traces

                    knobs.options[TRACE] = [
                        None,
                        *sample_traces(choices.unscheduled[kernel], target, run.machines.threads, 16 * breadth),
                    ]
                if knobs.options:
                    self.searches[kernel] = Search(run.records, kernel, knobs.options, breadth)

    def build(self, wanted: Mapping[str, Choice]) -> tuple[Candidate, Choices]:
        choices = Choices(wanted, is_trial=True)
        compilation = compile_module(self._module, self._target, {}, choices, profile=True)
        artifact = compilation.artifact
        if artifact.weights.nbytes > _LARGE_BYTES:
            gc.collect()  # cycles hold the weights of earlier trials
        nodes = [step.anchor or step.root if isinstance(step, Kernel) else step for step in compilation.timed]
        kernels = [*(node.origin for node in nodes), PROGRAM]
        runner = _ProfilingRunner if artifact.dialect == "relax" else _LocalRunner
        return Candidate(artifact.linked(self._run.compiler), partial(runner, artifact, self._inputs), kernels), choices

    def next_trial(self) -> Trial | None:
        if self._suspects:
            wanted = self._suspects.pop()
        else:
            proposals = {kernel: search.propose() for kernel, search in self.searches.items()}
            wanted = {kernel: choice for kernel, choice in proposals.items() if choice is not None}
        if not wanted:
            return None
        try:
            program, choices = self.build(wanted)
        except (RuntimeError, ValueError) as error:  # TVM cannot lower every schedule that MetaSchedule writes
            failure = JobFailure.of(error)
            return Trial(lambda _: failure, partial(self._learn, wanted, Choices()))
        job = partial(race, self.default, program, self.build_seconds / 4)
        return Trial(job, partial(self._learn, wanted, choices))

    def _learn(self, wanted: dict[str, Choice], choices: Choices, result: Race | JobFailure) -> list[Record]:
        if isinstance(result, JobFailure) or result.mismatch:
            items = list(wanted.items())
            if len(items) == 1:
                return [Record(*items[0], rejected=fault(result))]
            self._suspects += [dict(items[::2]), dict(items[1::2])]
            return []
        records = []
        for kernel, choice in wanted.items():
            knobs = choices.made[kernel]
            is_measured = bool(knobs.taken) and kernel in result.speedups
            if is_measured:
                self.searches[kernel].learn_options(knobs.taken, knobs.options)
                records.append(Record(kernel, knobs.taken, result.speedups[kernel]))
            if not is_measured or knobs.taken != choice:
                records.append(Record(kernel, choice, rejected="it does not fit the kernel"))
        return records


class _ProfilingRunner:
    """A profiling build, whose last output is the nanoseconds of each kernel."""

    def __init__(self, artifact: Artifact, inputs: Sequence[Array], machine: Machine, library: bytes) -> None:
        module = machine.load(library)
        self._dtypes = [np.dtype(port.dtype) for port in artifact.signature.output_tensors[:-1]]
        self._element = machine.function("ffi.ArrayGetItem")
        self._weights = machine.tensor(artifact.weights)  # a server frees a tensor with its handle here
        self._main = partial(module["create"](machine.threads, self._weights), *map(machine.tensor, inputs))

    def outputs(self) -> list[Array]:
        results = self._main()
        return [self._element(results, place).numpy().view(dtype) for place, dtype in enumerate(self._dtypes)]

    def times(self) -> Array:
        return np.asarray(self._element(self._main(), len(self._dtypes)).numpy() / 1e9)


class _LocalRunner:
    """The same on Relay, whose TVM cannot call our libraries."""

    def __init__(self, artifact: Artifact, inputs: Sequence[Array], machine: Machine, library: bytes) -> None:
        self._dtypes = [np.dtype(port.dtype) for port in artifact.signature.output_tensors[:-1]]
        code = LoadedCode([(0, library)], "a trial")
        engine = NativeEngine(code, artifact.weights.data, artifact.signature, artifact.target, machine.threads)
        self._main = partial(engine, inputs)

    def outputs(self) -> list[Array]:
        return [result.view(dtype) for result, dtype in zip(self._main(), self._dtypes, strict=False)]

    def times(self) -> Array:
        return np.asarray(self._main()[-1] / 1e9)

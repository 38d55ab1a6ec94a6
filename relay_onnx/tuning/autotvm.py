"""Tuning Relay's own kernels, with AutoTVM's search spaces and its genetic tuner.

Relay compiles too slowly to try candidates in the whole model, so a trial builds one operator on its own.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import autotvm, relay
from tvm.contrib.graph_executor import GraphModule

from relay_onnx.backends.choices import Choice
from relay_onnx.codegen.artifact import TvmArtifact
from relay_onnx.core.dtypes import Array
from relay_onnx.dialects.relay import session
from relay_onnx.dialects.relay.building import compile_module, compile_runnable
from relay_onnx.dialects.relay.configs import as_choice, configured
from relay_onnx.errors import UnsupportedError
from relay_onnx.records import CONFIRMATIONS, LEAST_SPEEDUP, Record, identity
from relay_onnx.runtime.format1.relay import input_name
from relay_onnx.seeding import random_array
from relay_onnx.signature import Signature
from relay_onnx.tuning.machines import JobFailure, Machine
from relay_onnx.tuning.race import WHOLE, Candidate, Race, fault, race
from relay_onnx.tuning.run import Run, Trial

_PRODUCTS = {"batch_matmul", "conv2d", "conv2d_transpose", "conv3d", "dense"}
_POPULATION = 8
_RACE_SECONDS = 0.2


def tune(run: Run, module: Any, target: Any, inputs: Sequence[Array]) -> None:
    def build(chosen: Mapping[str, Choice]) -> Candidate:
        return _program(run, compile_module(module, target, {}, chosen), inputs)

    started = time.monotonic()
    run.baseline(default := build({}))
    build_seconds = time.monotonic() - started
    operators = [_Operator(run, target, *found) for found in session.on_deep_stack(lambda: _products(module))]
    run.kernels = [operator.name for operator in operators]

    def next_trial() -> Trial | None:
        for operator in sorted(operators, key=lambda operator: -operator.work / (operator.trials + _POPULATION)):
            if trial := operator.next_trial():
                return trial
        return None

    run.search(next_trial, build_seconds * 0.6)  # the model is built once more, as no kernel is timed within it
    run.confirm(default, build)


def _products(module: Any) -> list[tuple[str, Any, int]]:
    """For each kind and size of product in the module: a name, one such call, and how many there are."""
    calls = {}
    counts = Counter[str]()

    def visit(expr: Any) -> None:
        if not (isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op)):
            return
        if expr.op.name.partition(".")[2] in _PRODUCTS and not any(
            relay.ty.is_dynamic(part.checked_type) for part in (expr, *expr.args)
        ):
            operands = (f"{arg.checked_type.dtype}{list(arg.checked_type.concrete_shape)}" for arg in expr.args)
            words = [expr.op.name, *operands, *(f"{key}={expr.attrs[key]}" for key in sorted(expr.attrs.keys()))]
            name = " ".join(word.replace(" ", "") for word in words)
            calls[name] = expr
            counts[name] += 1

    for function in relay.transform.InferType()(module).functions.values():
        if isinstance(function, relay.Function) and "Compiler" not in (function.attrs or ()):
            relay.analysis.post_order_visit(function, visit)
    return [(name, call, counts[name]) for name, call in calls.items()]


class _Operator:
    def __init__(self, run: Run, target: Any, name: str, call: Any, count: int) -> None:
        self._run = run
        self._target = target
        self._call = call
        self.name = name
        self.trials = len(run.records.evidence[name])
        result = call.checked_type.concrete_shape
        weights = call.args[1].checked_type.concrete_shape
        depth = np.prod(weights[1:]) if "conv" in call.op.name else call.args[0].checked_type.concrete_shape[-1]
        self.work = float(count * np.prod(result) * depth)
        self._tuners: list[Any] | None = None
        self._is_waiting = False

    def next_trial(self) -> Trial | None:
        """One at a time, because the tuner takes scores in the order of its candidates."""
        tuners = self._prepare() if self._tuners is None else self._tuners
        while not self._is_waiting and (unfinished := [tuner for tuner in tuners if tuner.has_next()]):
            tuner = unfinished[self.trials % len(unfinished)]
            (config,) = tuner.next_batch(1)
            choice = as_choice(tuner.task, config)
            score = partial(_score, tuner, config)
            if known := self._run.records.evidence[self.name].get(identity(choice)):
                score(known.speedup)
                continue
            self.trials = self.trials + 1
            self._is_waiting = True
            try:
                return Trial(
                    partial(_races, self._default, self._build({self.name: choice})),
                    partial(self._learn, choice, score),
                )
            except UnsupportedError as error:
                return Trial(
                    partial(lambda failure, _: failure, JobFailure.of(error)), partial(self._learn, choice, score)
                )
        return None

    def _prepare(self) -> list[Any]:
        operands = []
        variables = list[Any]()
        self._inputs = []
        for arg in self._call.args:
            if not isinstance(arg, relay.Constant):
                self._inputs.append(random_array(arg.checked_type.concrete_shape, arg.checked_type.dtype))
                variables.append(relay.Var(input_name(len(variables)), arg.checked_type))
            operands.append(arg if isinstance(arg, relay.Constant) else variables[-1])
        function = relay.Function(variables, relay.Call(self._call.op, operands, self._call.attrs))
        self._module = relay.transform.InferType()(tvm.IRModule.from_expr(function))
        self._default = self._build({})
        target = tvm.target.Target(self._target)
        with configured([], target), session.compiling():
            tasks = autotvm.task.extract_from_program(self._module, {}, target)
        self._tuners = [
            autotvm.tuner.GATuner(task, _POPULATION, 2, 0.2) for task in tasks if len(task.config_space) > 1
        ]
        return self._tuners

    def _build(self, tuned: Mapping[str, Choice]) -> Candidate:
        target = tvm.target.Target(self._target)
        module, executor = session.on_deep_stack(lambda: compile_runnable(self._module, target, tuned, {}))
        artifact = TvmArtifact(
            "relay", module, Signature((), ()), self._target, details={"executor": executor, "checks": []}
        )
        return _program(self._run, artifact, self._inputs)

    def _learn(self, choice: Choice, score: Callable[[float], None], result: list[Race] | JobFailure) -> list[Record]:
        self._is_waiting = False
        if isinstance(result, JobFailure) or result[-1].mismatch:
            score(0)
            return [Record(self.name, choice, rejected=fault(result if isinstance(result, JobFailure) else result[-1]))]
        score(min(item.speedups[WHOLE] for item in result))
        return [Record(self.name, choice, item.speedups[WHOLE]) for item in result]


def _score(tuner: Any, config: Any, speedup: float) -> None:
    result = autotvm.MeasureResult((1 / (speedup or 1),), int(not speedup), 0, 0)
    tuner.update([autotvm.MeasureInput(tuner.task.target, tuner.task, config)], [result])


def _races(default: Candidate, candidate: Candidate, machine: Machine) -> list[Race]:
    """A promising candidate is confirmed at once, which costs less than building it again."""
    races = [race(default, candidate, _RACE_SECONDS, machine)]
    while len(races) < CONFIRMATIONS and races[-1].speedups.get(WHOLE, 0) >= LEAST_SPEEDUP:
        races.append(race(default, candidate, _RACE_SECONDS, machine))
    return races


def _program(run: Run, artifact: TvmArtifact, inputs: Sequence[Array]) -> Candidate:
    return Candidate(artifact.linked(run.compiler), partial(_ExecutorRunner, artifact.details, inputs))


class _ExecutorRunner:
    """The graph executor or the VM, through those of their functions that work on a server too."""

    def __init__(self, details: Mapping[str, Any], inputs: Sequence[Array], machine: Machine, library: bytes) -> None:
        module = machine.load(library)
        machine.use_tvm_pool()
        self._checks = details["checks"]
        self._inputs = list(map(machine.tensor, inputs))
        if details["executor"] == "vm":
            vm = tvm.runtime.vm.VirtualMachine(module, machine.device)
            vm.set_input("main", *self._inputs)
            self._run = partial(vm.module.time_evaluator("invoke_stateful", machine.device, number=1), "main")
            self._outputs = vm.get_outputs
        else:
            graph = GraphModule(module["default"](machine.device))
            for position, tensor in enumerate(self._inputs):
                if (slot := graph.get_input_index(input_name(position))) >= 0:
                    graph.get_input(slot).copyfrom(tensor)
            self._run = graph.module.time_evaluator("run", machine.device, number=1)
            self._outputs = lambda: list(map(graph.get_output, range(graph.get_num_outputs())))

    def outputs(self) -> list[Array]:
        self._run()
        outputs = [output.numpy() for output in self._outputs()]
        if self._checks and (first_failed := int(outputs.pop())) < len(self._checks):
            raise ValueError(self._checks[first_failed])
        return outputs

    def times(self) -> Array:
        return np.array(self._run().results)

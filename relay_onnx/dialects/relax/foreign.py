"""What a pass has added to a module and we have no kernel for. TVM legalises it, and tuning may schedule it."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import relax, s_tir, tirx

from relay_onnx.backends.choices import TRACE, Choices, Knobs
from relay_onnx.codegen.foreign import FOREIGN
from relay_onnx.codegen.packed import needs_tvm_runtime
from relay_onnx.core import Dim, TensorType, Value
from relay_onnx.dialects.modules import NeedsTvm


class ForeignKernels:
    def __init__(self, target: Any, choices: Choices) -> None:
        self._target = target
        self._choices = choices
        self._scheduled: dict[str, Any] = {}

    def legalized(self, module: Any) -> Any:
        """With calls of PrimFuncs in place of its operators."""
        with self._target:
            module = relax.transform.Normalize()(module)
            for step in (relax.backend.DispatchSampling, relax.backend.DispatchSortScan, relax.transform.LegalizeOps):
                module = step()(module)
        return module

    def call(
        self, name: str, function: Any, arguments: Sequence[Value | Dim], types: Sequence[TensorType]
    ) -> list[Value]:
        """The results of a PrimFunc."""
        if not isinstance(function, tirx.PrimFunc) or needs_tvm_runtime(function):
            raise NeedsTvm(name)
        kernel = f"tir {tvm_ffi.structural_hash(function):016x}"
        with self._choices.of(kernel) as knobs:
            if kernel not in self._scheduled:
                self._choices.unscheduled[kernel] = function
                self._scheduled[kernel] = _traced(function, knobs)
            if not knobs.taken and not _is_scheduled(function):
                self._choices.unscheduled_names.add(name)
            params = {
                "function": self._scheduled[kernel],
                "arguments": tuple(None if isinstance(argument, Value) else argument for argument in arguments),
                "types": tuple(types),
            }
            return list(FOREIGN.apply([argument for argument in arguments if isinstance(argument, Value)], params))


def _is_scheduled(function: Any) -> bool:
    kinds: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tirx.For, lambda loop: kinds.append(loop.kind)))
    return any(kind != tirx.ForKind.SERIAL for kind in kinds) or "tirx.is_scheduled" in function.attrs


def _traced(function: Any, knobs: Knobs) -> Any:
    if TRACE not in knobs.wanted:
        return function
    schedule = s_tir.Schedule(function)
    try:
        s_tir.schedule.Trace.apply_json_to_schedule(knobs.wanted[TRACE], schedule)
    except Exception:  # the type depends on the step that fails
        return function
    knobs.taken[TRACE] = knobs.wanted[TRACE]
    return schedule.mod["main"]

"""Setting a compiled model's outputs and speed beside onnxruntime's."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relay_onnx.cli import terminal
from relay_onnx.cli.sources import Source
from relay_onnx.core import dtypes
from relay_onnx.errors import UnsupportedError
from relay_onnx.importer import load_model
from relay_onnx.importer.tensors import dtype_of
from relay_onnx.testing.comparison import relative_error
from relay_onnx.testing.oracle import OnnxRuntime, consult

_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 1e-2
_TIMING_SECONDS, _MOST_TIMED_RUNS = 0.5, 200


@dataclass(frozen=True)
class Difference:
    """How one output compares."""

    name: str
    type: str
    matches: bool
    relative_error: float | None = None
    max_error: float | None = None
    problem: str | None = None
    """What is wrong, where the errors do not say it."""

    def __str__(self) -> str:
        return self.problem or f"relative error {self.relative_error or 0:.1e}, largest {self.max_error or 0:.1e}"


def compare(name: str, got: Any, want: Any, tolerance: float | None) -> Difference:
    """Floats match when their relative L2 error is within the tolerance. All else must be equal."""
    kind = _type_of(got)
    if kind != _type_of(want):
        return Difference(name, kind, False, problem=f"should be {_type_of(want)}")
    if got is None or isinstance(got, list):
        parts = [compare(name, *pair, tolerance) for pair in zip(got or (), want or (), strict=True)]
        worst = max(parts, key=lambda part: (not part.matches, part.relative_error or 0), default=None)
        return replace(worst, type=kind) if worst else Difference(name, kind, True, 0.0, 0.0)
    error = relative_error(got, want)
    with np.errstate(all="ignore"):
        gaps = np.abs(got.astype(np.float64) - np.asarray(want).astype(np.float64))
    errors = error if math.isfinite(error) else None, float(np.max(gaps, where=np.isfinite(gaps), initial=0))
    if not dtypes.is_float(got.dtype):
        wrong = np.count_nonzero(got != want)
        return Difference(name, kind, not wrong, *errors, f"{wrong} of {got.size} values differ" if wrong else None)
    if not math.isfinite(error):
        return Difference(name, kind, False, *errors, "differs in where it is NaN, infinite or not zero")
    if tolerance is None:
        tolerance = _TOLERANCE if got.dtype.itemsize >= 4 else _NARROW_TOLERANCE
    return Difference(name, kind, error <= tolerance, *errors)


def _type_of(value: Any) -> str:
    if value is None:
        return "absent"
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    return terminal.tensor_type(value.dtype.name, value.shape)


def milliseconds(run: Callable[[], Any]) -> float:
    """The median time of a function that has been run once already."""
    times: list[float] = []
    while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMING_SECONDS:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def original_inputs(source: Source, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What the model takes as it was written, without --constant and --dtype."""
    feeds = {**inputs, **source.constants}
    for name in {*source.dtype, *source.constants} & set(source.declared):
        if code := source.declared[name].elem_type:
            feeds[name] = feeds[name].astype(dtype_of(code))
    return feeds


class Reference:
    """onnxruntime's outputs and time. Where it lacks an operator or a type, the outputs of onnx's own evaluator."""

    def __init__(self, source: Source, inputs: Mapping[str, Any], threads: int) -> None:
        feeds = original_inputs(source, inputs)
        proto, _ = load_model(source.path)
        # Only a path leads to external data, and only a ModelProto is sure to be in the binary format.
        model = source.path if any(tensor.external_data for tensor in proto.graph.initializer) else proto
        self.milliseconds: float | None = None
        try:
            session = OnnxRuntime(model, threads)
            self.name, self.outputs = "onnxruntime", session.run(feeds)
            self.milliseconds = milliseconds(lambda: session.run(feeds))
        except UnsupportedError:
            answer = consult(model, feeds)
            self.name, self.outputs = answer.oracle, answer.outputs

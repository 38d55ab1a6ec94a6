"""Setting a compiled model's outputs and speed beside onnxruntime's."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from relay_onnx.cli.sources import Source
from relay_onnx.errors import UnsupportedError
from relay_onnx.importer.tensors import dtype_of
from relay_onnx.testing.oracle import OnnxRuntime, consult

_TIMING_SECONDS = 0.5
_MOST_TIMED_RUNS = 200


def milliseconds(prepared: Callable[[], Callable[[], Any]]) -> float:
    """The median time of the runs that a function prepares. There has been one already."""
    times: list[float] = []
    while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMING_SECONDS:
        run = prepared()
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
        self.milliseconds: float | None = None
        try:
            session = OnnxRuntime(source.path, threads)
            self.name = "onnxruntime"
            self.outputs = session.run(feeds)
            self.milliseconds = milliseconds(lambda: partial(session.run, feeds))
        except UnsupportedError:
            answer = consult(source.path, feeds)
            self.name = answer.oracle
            self.outputs = answer.outputs

"""Compiling a model to a library, and comparing what that computes with onnxruntime."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import relay_onnx
from benchmarks.applications import SHIPPED, Feeds
from benchmarks.engines import Job
from benchmarks.models import model_path, sample_inputs
from relay_onnx.core.dtypes import Array
from relay_onnx.passes.precision import Precision
from relay_onnx.testing.comparison import relative_error


def build(
    model: Path,
    library: Path,
    threads: int,
    like: Mapping[str, Array] | None = None,
    records: Path | None = None,
    precision: Precision = "float32",
    target: str = "llvm",
) -> tuple[Job, float]:
    """Compile and export, for the shapes of the inputs `like` or else with open dims. Also gives the seconds taken."""
    shapes = {name: array.shape for name, array in (like or {}).items()}
    start = time.perf_counter()
    relay_onnx.compile(model, target, shape=shapes, tuning_records=records, precision=precision).export(library)
    seconds = time.perf_counter() - start
    dims = {
        dim.dim_param: size
        for info in onnx.load(model, load_external_data=False).graph.input
        for dim, size in zip(info.type.tensor_type.shape.dim, shapes.get(info.name, ()), strict=False)
        if dim.dim_param
    }
    return Job(model, library, threads, shapes, dims, precision), seconds


def case(name: str) -> tuple[Path, Feeds, Feeds]:
    """A model, its inputs, and those of them whose shapes it is compiled for. An application's keeps its open dims."""
    if name in SHIPPED:
        return SHIPPED[name].path(), SHIPPED[name].inputs()[0], {}
    feeds = sample_inputs(name)
    return model_path(name), feeds, feeds


def command_line_case(name: str) -> tuple[Path, Feeds, list[str]]:
    model, feeds, fixed = case(name)
    return model, feeds, [f"--shape={key}:{list(x.shape)}" for key, x in fixed.items()]


def worst_error(actual: Any, expected: Any) -> float:
    """The largest relative L2 error in some lists of tensors. Infinite if a dtype, a shape or a length differs."""
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return max(map(worst_error, actual, expected), default=0.0)
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray) and actual.dtype == expected.dtype:
        return relative_error(actual, expected)
    return 0.0 if actual is None and expected is None else math.inf

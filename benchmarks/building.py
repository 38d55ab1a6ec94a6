"""Compiling a model to a library, and comparing what that computes with onnxruntime."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

import relay_onnx
from benchmarks.engines import Job
from relay_onnx.core.dtypes import Array
from relay_onnx.testing.comparison import relative_error


def build(model: Path, library: Path, threads: int, like: Mapping[str, Array] | None = None) -> tuple[Job, float]:
    """Compile and export, for the shapes of the inputs `like` or else with open dims. Also gives the seconds taken."""
    shapes = {name: array.shape for name, array in (like or {}).items()}
    start = time.perf_counter()
    relay_onnx.compile(model, shape=shapes).export(library)
    seconds = time.perf_counter() - start
    dims = {
        dim.dim_param: size
        for info in onnx.load(model).graph.input
        for dim, size in zip(info.type.tensor_type.shape.dim, shapes.get(info.name, ()), strict=False)
        if dim.dim_param
    }
    return Job(model, library, threads, shapes, dims), seconds


def worst_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest relative L2 error of any output. Infinite if a dtype or a shape differs."""
    pairs = zip(actual, expected, strict=True)
    return max(relative_error(got, want) if got.dtype == want.dtype else float("inf") for got, want in pairs)

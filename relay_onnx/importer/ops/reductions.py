"""The Reduce operators."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from relay_onnx.core import Value, ops
from relay_onnx.importer.ops.axes import axis_mask, known_axes
from relay_onnx.importer.ops.maths import in_floats, is_inf
from relay_onnx.importer.ops.shapes import squeeze
from relay_onnx.importer.registry import converter

Reduction: TypeAlias = Callable[[Value, Sequence[int]], Value]
"""The axes remain, with size 1."""


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce("sum", x, axes, keepdims=True)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = ops.reduce("max", x, axes, keepdims=True)
    shift = ops.where(is_inf(peak), 0, peak)
    return ops.log(_sum(ops.exp(x - shift), axes)) + shift


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceProd": lambda x, axes: ops.reduce("prod", x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: ops.reduce("max", x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: ops.reduce("min", x, axes, keepdims=True),
    "ReduceMean": lambda x, axes: ops.mean(x, axes, keepdims=True),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: in_floats(lambda x: ops.sqrt(_sum(x * x, axes)), x),
    "ReduceLogSum": lambda x, axes: in_floats(lambda x: ops.log(_sum(x, axes)), x),
    "ReduceLogSumExp": lambda x, axes: in_floats(lambda x: _log_sum_exp(x, axes), x),
}


def _along_run_time_axes(reduction: Reduction, x: Value, axes: Value) -> Value:
    """Split each axis into one that is kept and one that is reduced. Which of them has size 1 is decided late."""
    is_reduced = axis_mask(axes, x.rank)
    shape = ops.shape_of(x)
    kept, reduced = (
        [1 if size == 1 else ops.as_size(part) for size, part in zip(x.shape, parts, strict=True)]
        for parts in (ops.where(is_reduced, 1, shape), ops.where(is_reduced, shape, 1))
    )
    pairs = x.reshape(*(size for pair in zip(kept, reduced, strict=True) for size in pair))
    return reduction(pairs, range(1, pairs.rank, 2)).reshape(*kept)


def _register(name: str, reduction: Reduction) -> None:
    @converter(name)
    def reduce(x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        if axes is None or axes.size == 0:
            axes = ops.iota(0 if noop_with_empty_axes else x.rank)
        known = known_axes(axes)
        result = _along_run_time_axes(reduction, x, axes) if known is None else reduction(x, known)
        return result if keepdims else squeeze(result, axes)


for _name, _reduction in _REDUCTIONS.items():
    _register(_name, _reduction)

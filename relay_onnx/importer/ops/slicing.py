"""Slice, and the reversal of sequences."""

from collections.abc import Sized

from relay_onnx.core import Dim, Value, dims, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import entries
from relay_onnx.importer.ops.axes import by_axis
from relay_onnx.importer.registry import converter

_TO_THE_END = 2**63 - 1


@converter("Slice", "DynamicSlice", widen=False)
def strided_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    firsts = entries(starts, "the starts")
    ends = _as_long_as(firsts, ends, "ends")
    axes = ops.iota(len(firsts)) if axes is None else _as_long_as(firsts, axes, "axes")
    steps = None if steps is None else _as_long_as(firsts, steps, "steps")
    bounds = zip(
        by_axis(firsts, axes, x.rank, default=0),
        by_axis(entries(ends, "the ends"), axes, x.rank, default=_TO_THE_END),
        [1] * x.rank if steps is None else by_axis(entries(steps, "the steps"), axes, x.rank, default=1),
        strict=True,
    )
    for axis, (start, end, step) in enumerate(bounds):
        if isinstance(start, Value) or isinstance(end, Value) or not isinstance(step, int):
            x = _slice_at_run_time(x, axis, *(ops.as_value(bound, dtypes.INT64) for bound in (start, end, step)))
        else:
            x = _slice_by_dims(x, axis, start, end, step)
    return x


def _as_long_as(starts: Sized, bounds: Value, name: str) -> Value:
    """So that open lengths make one fork, and not one for each operand."""
    if isinstance(bounds.size, int):
        return bounds
    return ops.with_shape(bounds.reshape(bounds.size), [len(starts)], f"the starts and the {name}")


def _slice_by_dims(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    if step == 0:
        raise ModelError("a step must not be zero")
    if step < 0 and not dims.le(-1, start):  # unlike Python's, a start before the first element is clamped to it
        start = dims.maximum(start, -x.shape[axis])
    return ops.slice_axis(x, axis, start, end, max(-dims.MAX_SIZE, min(step, dims.MAX_SIZE)))


def _slice_at_run_time(x: Value, axis: int, start: Value, end: Value, step: Value) -> Value:
    length = x.shape[axis]
    ops.check(~ops.equal(step, 0), "a step must not be zero")
    step = ops.minimum(ops.maximum(step, -dims.MAX_SIZE), dims.MAX_SIZE)
    backwards = (step < 0).astype(dtypes.INT64)

    def clamped(bound: Value, low: Value | int) -> Value:
        return ops.minimum(ops.maximum(ops.where(bound < 0, bound + length, bound), low), length - backwards)

    start = clamped(start, 0)
    end = clamped(end, -backwards)
    span = ops.maximum(ops.where(step < 0, start - end, end - start), 0)
    stride = ops.maximum(abs(step), 1)
    count = ops.as_size((span + (stride - 1)) / stride, "the size of the slice")
    return ops.take(x, ops.iota(count) * step + start, axis)


@converter("ReverseSequence", widen=False)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    if x.rank < 2 or {batch_axis, time_axis} != {0, 1}:
        raise ModelError(f"the batch and the time must be the first two axes of {x.type}, in either order")
    batch = x.shape[batch_axis]
    duration = x.shape[time_axis]
    lengths = ops.with_shape(lengths.astype(dtypes.INT64), [batch], "the lengths and the batch")
    ops.check((lengths >= 0) & (lengths <= duration), "a sequence's length must be between 0 and ", duration)
    lengths = ops.expand_dims(lengths, time_axis)
    times = ops.iota(duration, time_axis, 2)
    return ops.index(x, ops.positions_along(ops.where(times < lengths, lengths - 1 - times, times), time_axis))

"""Axes that a tensor gives, and that may be known only at run time."""

from collections.abc import Sequence

from relay_onnx.core import Dim, Value, dtypes, ops
from relay_onnx.core.rewrite import force
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import static_dim


def known_axes(axes: Value) -> list[int] | None:
    """The axes, or None if they are known only at run time."""
    array = force(axes)
    return [] if axes.size == 0 else None if array is None else [int(axis) for axis in array.flat]


def _matches(axes: Value, rank: int) -> Value:
    """A row for each of the axes, which is true in the column of that axis."""
    column = axes.reshape(static_dim(axes.size, "the number of axes"), 1).astype(dtypes.INT64)
    ops.check((column >= -rank) & (column < rank), f"an axis is out of range for rank {rank}")
    return ops.equal(ops.where(column < 0, column + rank, column), ops.iota(rank))


def axis_mask(axes: Value, rank: int) -> Value:
    """For each of `rank` axes, whether it is among those given."""
    mentions = ops.reduce("sum", _matches(axes, rank).astype(dtypes.INT64), 0)
    ops.check(mentions <= 1, "the axes must not repeat")
    return mentions > 0


def by_axis(values: Sequence[Dim | Value], axes: Value | None, rank: int, default: int) -> list[Dim | Value]:
    """Spread one value for each of the given axes over all axes. Without `axes`, they are the leading ones."""
    if axes is None:
        axes = ops.iota(len(values))
    if not isinstance(axes.size, int):
        axes = axes.reshape(len(values))
    if len(values) != axes.size:
        raise ModelError(f"there must be one value for each of the {axes.size} axes, but there are {len(values)}")
    if (known := known_axes(axes)) is not None:
        given = {ops.axis_of(axis, rank): value for axis, value in zip(known, values, strict=True)}
        if len(given) < len(known):
            raise ModelError(f"the axes {known} repeat")
        return [given.get(axis, default) for axis in range(rank)]
    column = ops.stack([ops.as_value(value, dtypes.INT64) for value in values])[:, None]
    spread = ops.reduce("sum", ops.where(_matches(axes, rank), column, 0), 0)
    return ops.entries(ops.where(axis_mask(axes, rank), spread, default))

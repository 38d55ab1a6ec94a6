"""Gathering and scattering."""

from collections.abc import Sequence

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.arithmetic import mod
from relay_onnx.importer.registry import converter


@converter("Gather", widen=False)
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    if indices.rank == 0 and indices.const is not None and dtypes.is_integer(indices.dtype):
        return x[(*[slice(None)] * ops.axis_of(axis, x.rank), int(indices.const))]
    return ops.gather(x, indices, axis)


def _element_positions(x: Value, indices: Value, axis: int) -> list[Value]:
    if indices.rank != x.rank:
        raise ModelError(f"the data and the indices must have one rank, but are {x.type} and {indices.type}")
    axis = ops.axis_of(axis, x.rank)
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            ops.require(dims.less(count, size + 1), "the indices ", indices.shape, " reach beyond the data ", x.shape)
    return ops.positions_along(ops.position(indices, x.shape[axis]), axis)


def _tuple_positions(x: Value, indices: Value, batch_dims: int, presumed_length: int) -> list[Value]:
    """Positions along the leading axes of x, from the batch and the tuples in the last axis of the indices.

    The tuples' length decides a rank. If it is an open dim, it is presumed, and checked at run time.
    """
    if not 0 <= batch_dims < indices.rank:
        raise ModelError(f"the indices {indices.type} need an axis of tuples after {batch_dims} batch dims")
    length = indices.shape[-1] if isinstance(indices.shape[-1], int) else presumed_length
    indices = ops.with_dim(indices, -1, length, "the indices' last dim, unless `shape` fixes it, and the axes to index")
    if not 0 <= length <= x.rank - batch_dims:
        raise ModelError(f"{batch_dims} batch dims and tuples of {length} are too many indices for {x.type}")
    for axis in range(batch_dims):
        indices = ops.with_dim(indices, axis, x.shape[axis], "the batch dims of the indices and the data")
    batch = [ops.iota(x.shape[axis], axis, indices.rank - 1) for axis in range(batch_dims)]
    return batch + [ops.position(indices[..., axis], x.shape[batch_dims + axis]) for axis in range(length)]


@converter("GatherElements", widen=False)
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    return ops.index(x, _element_positions(x, indices, axis))


@converter("GatherND", widen=False)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if indices.shape[-1:] == (0,):
        raise ModelError("the tuples of indices must not be empty")
    return ops.index(x, _tuple_positions(x, indices, batch_dims, presumed_length=x.rank - batch_dims))


@converter("Scatter", "ScatterElements", widen=False)
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none") -> Value:
    updates = ops.with_shape(updates, indices.shape, "the updates and the indices")
    return _scatter(x, _element_positions(x, indices, axis), updates, reduction)


@converter("ScatterND", widen=False)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    positions = _tuple_positions(x, indices, 0, presumed_length=x.rank + indices.rank - 1 - updates.rank)
    updates = ops.with_shape(updates, indices.shape[:-1] + x.shape[len(positions) :], "the updates and their slices")
    if not positions:  # an empty tuple addresses the whole tensor
        return _scatter(x[None], [ops.full(indices.shape[:-1], 0, dtypes.INT64)], updates, reduction)[0]
    return _scatter(x, positions, updates, reduction)


def _scatter(x: Value, positions: Sequence[Value], updates: Value, reduction: str) -> Value:
    if one_of(reduction, "reduction", "none", "add", "mul", "max", "min", "mean") == "mean":
        return _scatter_mean(x, positions, updates)
    return ops.index_update(x, positions, updates, "set" if reduction == "none" else reduction)


def _scatter_mean(x: Value, positions: Sequence[Value], updates: Value) -> Value:
    """Each term is divided before it is added, so that no sum overflows."""
    is_float = dtypes.is_float(x.dtype)
    if updates.dtype != x.dtype or not (is_float or dtypes.is_integer(x.dtype)):
        raise ModelError(f"cannot take the mean of {x.dtype.name} data and {updates.dtype.name} updates")
    wide = dtypes.FLOAT64 if is_float else dtypes.UINT64 if x.dtype == dtypes.UINT64 else dtypes.INT64
    ones = ops.full([size if axis < len(positions) else 1 for axis, size in enumerate(x.shape)], 1, wide)
    counts = ops.index_update(ones, positions, ops.constant(1, wide), "add")
    terms = [(x.astype(wide), counts), (updates.astype(wide), ops.index(counts, positions))]

    def total(own: Value, added: Value) -> Value:
        return ops.index_update(own, positions, added, "add")

    result = total(*(term / count for term, count in terms))
    if not is_float:
        remainder = total(*(ops.rem(term, count) for term, count in terms))
        result += (remainder - mod(remainder, counts)) / counts
    return result.astype(x.dtype)


@converter("TensorScatter", widen=False)
def tensor_scatter(cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str) -> Value:
    axis = ops.axis_of(axis, cache.rank)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ModelError(f"it needs an axis after the batch and the mode linear or circular, not {axis} and {mode!r}")
    capacity = cache.shape[axis]
    length = update.shape[ops.axis_of(axis, update.rank)]
    update = ops.with_shape(update, ops.replaced(cache.shape, axis, length), "the update and the cache")
    ops.require(dims.less(length, capacity + 1), "an update of ", length, " does not fit a cache of ", capacity)
    slots = ops.iota(length, axis, axis + 1)
    if starts is not None:
        starts = ops.with_shape(starts.astype(dtypes.INT64), cache.shape[:1], "the write indices and the batch")
        slots += starts.reshape(cache.shape[0], *[1] * axis)
        if mode == "circular":
            slots = mod(slots, ops.constant(dims.maximum(capacity, 1)))
        else:
            ops.check((slots >= 0) & (slots < capacity), "the update does not lie within the cache of ", capacity)
    leading = [ops.iota(size, other, axis + 1) for other, size in enumerate(cache.shape[:axis])]
    return ops.index_update(cache, [*leading, slots], update)

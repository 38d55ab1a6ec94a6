"""Operations that make tensors or move their elements without computing on them."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dims import Dim, Shape
from relay_onnx.core.dtypes import INT64, Array, DType
from relay_onnx.core.graph import Node, Operand, TensorType, Value
from relay_onnx.core.ops.checks import as_truth, bind_size, check, require, require_equal
from relay_onnx.core.primitive import Primitive, as_dims, composite, known, once
from relay_onnx.errors import ModelError

_MOST_COMPLEX_SIZE = 20


def _moving(name: str, infer: Any, evaluate: Any) -> Primitive:
    return Primitive(name, infer, evaluate, evaluate_dims=evaluate)


def shaped_type(x: Value, *_operands: Value, shape: Shape, **_params: Any) -> TensorType:
    """The type rule of a primitive whose result has the given shape."""
    return TensorType(shape, x.dtype)


def _concat_type(*parts: Value, axis: int) -> TensorType:
    return TensorType(replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)


def _slice_array(x: Array, *, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Array:
    window = zip(starts, steps, shape, strict=True)
    return x[tuple(slice(start, None, step) for start, step, _ in window)][tuple(map(slice, shape))]


def _take_type(x: Value, indices: Value, *, axis: int) -> TensorType:
    return TensorType((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _take_array(x: Array, indices: Array, *, axis: int) -> Any:
    if indices.dtype == object and not dims.is_static(indices.flat):
        return None
    return np.take(x, indices.astype(np.int64), axis, mode="clip")


IOTA = Primitive("iota", lambda size: TensorType((size,), INT64), lambda size: np.arange(size))
RESHAPE = _moving("reshape", shaped_type, lambda x, shape: x.reshape(shape))
BROADCAST = _moving("broadcast", shaped_type, lambda x, shape: np.broadcast_to(x, shape))
"""Each dim of the operand is the result's, or the integer 1."""
TRANSPOSE = _moving(
    "transpose",
    lambda x, axes: TensorType(tuple(x.shape[axis] for axis in axes), x.dtype),
    lambda x, axes: x.transpose(axes),
)
SLICE = _moving("slice", shaped_type, _slice_array)
"""Element i of the result is element `starts + i * steps` of the operand, which exists unless the result is empty."""
CONCAT = _moving("concat", _concat_type, lambda *parts, axis: np.concatenate(parts, axis))
TAKE = _moving("take", _take_type, _take_array)
"""int64 indices are clamped to the axis, so that no index can read outside the tensor."""
REPEAT = Primitive(
    "repeat",
    lambda x, axis, count: TensorType(replaced(x.shape, axis, x.shape[axis] * count), x.dtype),
    lambda x, axis, count: np.repeat(x, count, axis),
)
"""Each element so many times in a row. Only backends see it."""


def constant(elements: Any, dtype: DType | None = None) -> Value:
    """A value from an array, a number, a dim or nested lists of them. Dims and Python ints default to int64."""
    if dtype is None:
        array = np.asarray(elements)
        is_string = array.dtype.kind in "SU" or (array.dtype == object and array is elements)
        dtype = dtypes.STRING if is_string else INT64 if array.dtype == object else array.dtype
    return known(elements, dtype)


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, dims.Expr):
        return known(operand, INT64).astype(dtype)
    return known(np.array(operand, dtype) if isinstance(operand, int) else operand, dtype)


def shape_of(x: Value) -> Value:
    return known(np.array(x.shape, object), INT64)


def axis_of(axis: int, rank: int) -> int:
    """A possibly negative axis as a position."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: int | Iterable[int], rank: int) -> tuple[int, ...]:
    """Distinct positions, in increasing order."""
    return tuple(sorted({axis_of(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes)}))


def replaced(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return tuple(size if position == axis else dim for position, dim in enumerate(shape))


def _as_shape(shape: Iterable[Dim]) -> Shape:
    return tuple(dim if isinstance(dim, dims.Expr) else operator.index(dim) for dim in shape)


def iota(size: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ... size - 1 as int64, along one axis of a tensor whose other dims are 1."""
    (size,) = _as_shape([size])
    return reshape(IOTA(size=size), replaced((1,) * rank, axis % rank, size))


def full(shape: Sequence[Dim], fill: Operand, dtype: DType) -> Value:
    return broadcast_to(as_value(fill, dtype), shape)


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    """One dim may be -1. That the sizes agree is checked, at run time if need be."""
    shape = _as_shape(shape)
    if -1 in shape:
        rest = dims.product(dim for dim in shape if dim != -1)
        if rest == 0 or shape.count(-1) > 1:
            raise ModelError(f"the size of -1 in the shape {list(shape)} is ambiguous")
        shape = replaced(shape, shape.index(-1), x.size // rest)
    if x.size != dims.product(shape):
        require(dims.equal(x.size, dims.product(shape)), "cannot reshape ", x.shape, " to ", shape)
    return retyped(x, shape)


def retyped(x: Value, shape: Shape) -> Value:
    """A reshape without a check, for shapes that are known to agree."""
    if x.shape == shape:
        return x
    if earlier := x.made_by("reshape"):
        x = earlier.inputs[0]
    return x if x.shape == shape else RESHAPE(x, shape=shape)


def with_dim(x: Value, axis: int, size: Dim, what: str) -> Value:
    """Check that an axis has the given size, and let the type say so."""
    require_equal(x.shape[axis], size, what)
    return x if x.shape[axis] == size else RESHAPE(x, shape=replaced(x.shape, axis % x.rank, size))


def with_shape(x: Value, shape: Sequence[Dim], what: str) -> Value:
    """`with_dim` for every axis. `what` names the tensor, and what implies the shape."""
    if x.rank != len(shape):
        raise ModelError(f"the shapes of {what} must agree, but are {list(x.shape)} and {list(shape)}")
    for axis, size in enumerate(shape):
        x = with_dim(x, axis, size, f"the dims of {what}")
    return x


def common_dim(sizes: Iterable[Dim]) -> Dim:
    """The simplest of several dims that have to be equal."""
    return min(sizes, key=lambda size: (dims.complexity(size), [symbol.serial for symbol in dims.symbols(size)]))


def abbreviated(x: Value) -> Value:
    """The same tensor, with a symbol for each dim that has grown complex.

    Each layer's size is written in terms of the last one's, often twice. TVM takes such a formula for a tree.
    """

    def symbol_for(size: Dim) -> Dim:
        require(dims.less(size, dims.MAX_SIZE + 1), "a dim of ", size, f" is over the limit of {dims.MAX_SIZE}")
        return bind_size(known(size, INT64))

    shape = tuple(
        size if dims.complexity(size) <= _MOST_COMPLEX_SIZE else once((abbreviated, size), partial(symbol_for, size))
        for size in x.shape
    )
    return retyped(x, shape)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    count = 1 if isinstance(axes, int) else len(axes)
    positions = axes_of(axes, x.rank + count)
    if len(positions) < count:
        raise ModelError(f"the axes {axes} repeat")
    sizes = iter(x.shape)
    return reshape(x, [1 if axis in positions else next(sizes) for axis in range(x.rank + count)])


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    positions = axes_of(axes, x.rank)
    for axis in positions:
        x = with_dim(x, axis, 1, "a squeezed dim and 1")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in positions])


def transpose(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axis_of(axis, x.rank) for axis in axes)
    if sorted(axes) != list(range(x.rank)):
        raise ModelError(f"{list(axes)} is not a permutation of {x.rank} axes")
    if earlier := x.made_by("transpose"):
        x = earlier.inputs[0]
        axes = tuple(earlier.params["axes"][axis] for axis in axes)
    return x if axes == tuple(range(x.rank)) else TRANSPOSE(x, axes=axes)


def moveaxis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(x.rank))
    axes.insert(axis_of(destination, x.rank), axes.pop(axis_of(source, x.rank)))
    return transpose(x, axes)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(dims.broadcast(*column) for column in columns)[::-1]


def conform(x: Value, shape: Sequence[Dim]) -> Value:
    """Make each dim either that of `shape` or the integer 1, which is all the broadcasting that primitives do."""
    wording = "cannot broadcast ", x.shape, " to ", shape
    require(int(x.rank <= len(shape)), *wording)
    for axis, (size, target) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
        if size in (1, target):
            continue
        if dims.differ(size, 1):
            check(as_truth(dims.equal(size, target)), *wording, equates=(size, target))
            x = RESHAPE(x, shape=replaced(x.shape, axis, target))
        else:
            require(dims.maximum(dims.equal(size, target), dims.equal(size, 1)), *wording)
            x = take(x, iota(target), axis)  # clamping repeats an axis that turns out to be 1
    return x


def is_open_broadcast(node: Node) -> bool:
    """Whether a node is how `conform` broadcasts an open dim."""
    return node.op is TAKE and node.inputs[1].made_by("iota") is not None


def broadcast_to(x: Value, shape: Iterable[Dim]) -> Value:
    shape = _as_shape(shape)
    x = conform(x, shape)
    return reshape(x, shape) if x.size == dims.product(shape) else BROADCAST(x, shape=shape)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """Index one axis, clamping the indices. See `gather` for indices that come from the model."""
    axis = axis_of(axis, x.rank)
    if x.shape[axis] == 0:
        return full(_take_type(x, indices, axis=axis).shape, np.zeros((), x.dtype), x.dtype)
    return TAKE(x, indices.astype(INT64), axis=axis)


def window(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """`size` elements of one axis, all of which must exist."""
    axis = axis_of(axis, x.rank)
    start, size = _as_shape([start, size])
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    starts = (0,) * x.rank
    steps = (1,) * x.rank
    shape = replaced(x.shape, axis, size)
    if earlier := x.made_by("slice"):
        x = earlier.inputs[0]
        starts = earlier.params["starts"]
        steps = earlier.params["steps"]
    starts = replaced(starts, axis, starts[axis] + start * steps[axis])  # type: ignore[assignment]
    return SLICE(x, starts=starts, steps=replaced(steps, axis, 1 if size == 1 else steps[axis] * step), shape=shape)


def slice_axis(x: Value, axis: int, start: Dim | None = None, stop: Dim | None = None, step: int = 1) -> Value:
    """Slice one axis as Python does: negative bounds count from the end, and bounds are clamped."""
    length = x.shape[axis_of(axis, x.rank)]

    def position(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= dims.MAX_SIZE and not isinstance(length, int):
            return length if bound > 0 else -1
        return bound + length * dims.less(bound, 0)

    # Each bound is clamped on one side only: past the other, the slice is empty. That keeps the size simple.
    if step > 0:
        start = dims.maximum(position(start, 0), 0)
        span = dims.minimum(position(stop, length), length) - start
    else:
        start = dims.minimum(position(start, length), length - 1)
        span = start - dims.maximum(position(stop, -1), -1)
    return window(x, axis, start, dims.maximum(dims.ceildiv(span, abs(step)), 0), step)


def subscript(x: Value, keys: tuple[Any, ...]) -> Value:
    """NumPy's basic indexing: integers or dims, slices, None and an ellipsis."""
    if Ellipsis in keys:
        at = keys.index(Ellipsis)
        skipped = x.rank - sum(key is not None and key is not Ellipsis for key in keys)
        keys = (*keys[:at], *[slice(None)] * skipped, *keys[at + 1 :])
    axis = 0
    for key in keys:
        if key is None:
            x = expand_dims(x, axis)
        elif isinstance(key, slice):
            x = slice_axis(x, axis, key.start, key.stop, key.step or 1)
        else:
            length = x.shape[axis_of(axis, x.rank)]
            position = key + length * dims.less(key, 0)
            inside = dims.minimum(dims.less(-1, position), dims.less(position, length))
            require(inside, "index ", key, " is out of range for a dim of ", length)
            x = squeeze(window(x, axis, position, 1), axis)
            continue
        axis += 1
    return x


def flip(x: Value, axis: int) -> Value:
    length = x.shape[axis_of(axis, x.rank)]
    return window(x, axis, length - 1, length, -1)


def concat(parts: Sequence[Value], axis: int = 0) -> Value:
    if len({(part.rank, part.dtype) for part in parts}) != 1:
        raise ModelError(f"cannot concatenate {', '.join(str(part.type) for part in parts) or 'nothing'}")
    axis = axis_of(axis, parts[0].rank)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    for other in range(parts[0].rank):
        if other != axis:
            size = common_dim(part.shape[other] for part in parts)
            parts = [with_dim(part, other, size, "the other dims of concatenated tensors") for part in parts]
    return parts[0] if len(parts) == 1 else CONCAT(*parts, axis=axis)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([expand_dims(part, axis) for part in parts], axis)


def _pad_type(x: Value, fill: Value, *, widths: Sequence[tuple[Dim, Dim]]) -> TensorType:
    return TensorType(tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True)), x.dtype)


@composite(_pad_type)
def _pad(x: Value, fill: Value, *, widths: Sequence[tuple[Dim, Dim]]) -> Value:
    for axis, width in enumerate(widths):
        before, after = (broadcast_to(fill, replaced(x.shape, axis, size)) for size in width)
        x = concat([before, x, after], axis)
    return x


PAD = _pad


def pad(x: Value, widths: Sequence[Sequence[Dim]], fill: Operand = 0) -> Value:
    """Surround the last `len(widths)` axes with a scalar. Widths are (before, after), and not negative."""
    widths = ((0, 0),) * (x.rank - len(widths)) + tuple(map(_as_shape, widths))
    if all(width == (0, 0) for width in widths):
        return x
    return PAD(x, as_value(fill, x.dtype).reshape(), widths=widths)


def entries(x: Value) -> list[Dim | Value]:
    """The elements of a short integer tensor of static size: dims where known, otherwise int64 scalars."""
    flat = x.reshape(x.size)
    elements = as_dims(flat) if flat.const is None else flat.const
    if elements is not None:
        return [item if isinstance(item, dims.Expr) else int(item) for item in elements]
    if (node := flat.made_by("concat")) or ((node := flat.made_by("cast")) and _widens(node.inputs[0], flat)):
        return [entry for part in node.inputs for entry in entries(part)]
    return [scalar.astype(INT64) for scalar in flat]


def _widens(source: Value, result: Value) -> bool:
    return source.dtype.kind in "iu" and np.can_cast(source.dtype, result.dtype)

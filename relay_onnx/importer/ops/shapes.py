"""Operators that read a shape, or give the same elements another one."""

from collections.abc import Sequence
from typing import Any

from relay_onnx.core import Dim, Value, dims, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.assumptions import decide
from relay_onnx.importer.operands import entries, sizes, static_dim
from relay_onnx.importer.ops.axes import axis_mask, known_axes
from relay_onnx.importer.registry import converter


@converter("Identity", widen=False)
def identity(x: Any) -> list[Any]:
    return [x]


@converter("Shape", widen=False)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.shape_of(x)[start:end]


@converter("Size", widen=False)
def size_of(x: Value) -> Value:
    return ops.constant(x.size, dtypes.INT64)


@converter("Reshape", widen=False)
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    target = entries(shape, "the shape")
    copies = () if allowzero else x.shape
    for axis, (entry, size) in enumerate(zip(target, copies, strict=False)):
        target[axis] = _copied_if_zero(entry, size)
    if not allowzero and 0 in target[x.rank :]:
        raise ModelError(f"a 0 in the shape has no dim of {x.type} to copy")
    if -1 not in target and any(isinstance(entry, Value) for entry in target):
        target = _with_inferred(target, x.size)
    return ops.reshape(x, [-1 if entry == -1 else ops.as_size(entry, "each of the shape") for entry in target])


def _copied_if_zero(entry: Dim | Value, size: Dim) -> Dim | Value:
    if isinstance(entry, Value):
        return ops.where(ops.equal(entry, 0), size, entry)
    if isinstance(entry, int):
        return entry or size
    # Choosing at run time would hide the dim from all that follows, so it stays, and the choice must not matter.
    symbol = dims.as_symbol(entry)
    if entry != size and not (symbol and dims.substitute(size, {symbol: 0}) == 0):
        wording = "an open dim is 0, which in a shape means to copy the dim of ", size, "; fix open dims with `shape`"
        ops.require(dims.maximum(dims.less(0, entry), dims.equal(size, 0)), *wording)
    return entry


def _with_inferred(target: Sequence[Dim | Value], size: Dim) -> list[Dim | Value]:
    """Replace whichever run-time entry turns out to be -1."""
    open_axes = [axis for axis, entry in enumerate(target) if isinstance(entry, Value)]
    given = ops.stack([ops.as_value(target[axis], dtypes.INT64) for axis in open_axes])
    rest = dims.product(entry for entry in target if not isinstance(entry, Value))
    if len(open_axes) == 1 and dims.le(1, rest):
        ops.check(ops.equal(given, -1) | ops.equal(given, size // rest), "the shape must hold ", size, " elements")
        return [-1 if isinstance(entry, Value) else entry for entry in target]
    is_inferred = ops.equal(given, -1)
    others = ops.reduce("prod", abs(given)) * rest
    count = ops.reduce("sum", is_inferred.astype(dtypes.INT64))
    ops.check(count <= ops.minimum(others, 1), "the size of -1 in the shape is ambiguous")
    resolved = iter(ops.where(is_inferred, size / ops.maximum(others, 1), given))
    return [next(resolved) if isinstance(entry, Value) else entry for entry in target]


@converter("Flatten", widen=False)
def flatten(x: Value, *, axis: int) -> Value:
    if axis != x.rank:
        axis = ops.axis_of(axis, x.rank)
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@converter("Squeeze", widen=False)
def squeeze(x: Value, axes: Value | None = None) -> Value:
    if axes is None:
        question = "without axes, whether an open dim is 1"
        is_one = [decide(ops.as_truth(dims.equal(size, 1)), question, usual=False) for size in x.shape]
        return ops.squeeze(x, [axis for axis in range(x.rank) if is_one[axis]])
    if (known := known_axes(axes)) is not None:
        return ops.squeeze(x, known)
    is_dropped = axis_mask(axes, x.rank)
    ops.check(~is_dropped | ops.equal(ops.shape_of(x), 1), "a squeezed dim must be 1")
    kept = ops.argsort(is_dropped)[: x.rank - axes.size]
    return ops.reshape(x, sizes(ops.take(ops.shape_of(x), kept), "the shape"))


@converter("Unsqueeze", widen=False)
def unsqueeze(x: Value, axes: Value) -> Value:
    if (known := known_axes(axes)) is not None:
        return ops.expand_dims(x, known)
    is_new = axis_mask(axes, x.rank + static_dim(axes.size, "the number of axes"))
    sources = ops.cumulative("sum", (~is_new).astype(dtypes.INT64), 0) - 1
    return ops.reshape(x, sizes(ops.where(is_new, 1, ops.take(ops.shape_of(x), sources)), "the shape"))


@converter("Transpose", widen=False)
def transpose(x: Value, *, perm: Sequence[int] = ()) -> Value:
    return ops.transpose(x, perm or reversed(range(x.rank)))


def _blocks(x: Value, blocksize: int, mode: str) -> tuple[Dim, ...]:
    if x.rank != 4 or blocksize < 1 or mode not in ("DCR", "CRD"):
        raise ModelError(f"it needs rank 4, a positive blocksize and DCR or CRD, not {x.type}, {blocksize} and {mode}")
    return x.shape


@converter("DepthToSpace", widen=False)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = _blocks(x, blocksize, mode)
    channels = _exact_quotient(depth, blocksize**2)
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


@converter("SpaceToDepth", widen=False)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _blocks(x, blocksize, mode)
    rows = _exact_quotient(height, blocksize)
    columns = _exact_quotient(width, blocksize)
    x = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    x = x.transpose(0, 3, 5, 1, 2, 4) if mode == "DCR" else x.transpose(0, 1, 3, 5, 2, 4)
    return x.reshape(batch, channels * blocksize**2, rows, columns)


def _exact_quotient(size: Dim, block: int) -> Dim:
    ops.require(dims.equal(size % block, 0), "a dim of ", size, f" does not divide into blocks of {block}")
    return size // block

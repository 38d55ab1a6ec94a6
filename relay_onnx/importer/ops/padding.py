"""Padding and cropping."""

from collections.abc import Sequence

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import entries, one_of, sizes
from relay_onnx.importer.ops.arithmetic import mod
from relay_onnx.importer.ops.axes import by_axis
from relay_onnx.importer.ops.generators import zero_like
from relay_onnx.importer.registry import converter


@converter("Pad", since=2, widen=False)
def pad(x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str) -> Value:
    one_of(mode, "mode", "constant", "edge", "reflect", "wrap")
    amounts = entries(pads, "the pads")
    count = x.rank if axes is None else axes.size
    if len(amounts) != 2 * count:
        raise ModelError(f"there must be two pads for each of the {count} axes, but there are {len(amounts)}")
    half = len(amounts) // 2
    befores, afters = (by_axis(side, axes, x.rank, default=0) for side in (amounts[:half], amounts[half:]))
    fill = zero_like(x) if value is None or value.size == 0 else value.reshape().astype(x.dtype)
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    parts = [x]
    for axis in reversed(range(x.rank)):
        before = befores[axis]
        after = afters[axis]
        if isinstance(before, Value) or isinstance(after, Value) or (mode != "constant" and _grows(before, after)):
            pad_axis = _with_margins if axis == x.rank - 1 else _pad_by_index
            parts = [piece for part in parts for piece in pad_axis(part, axis, before, after, mode, fill)]
        else:
            widths[axis] = before, after
    return _pad_or_crop(ops.concat(parts, -1) if len(parts) > 1 else parts[0], widths, fill)


@converter("Pad", until=2, widen=False)
def pad_by_paddings(x: Value, paddings: Value, value: Value, *, mode: str) -> Value:
    return pad(x, paddings, value, mode=mode)


def _grows(before: Dim, after: Dim) -> bool:
    return not (dims.le(before, 0) and dims.le(after, 0))


def _pad_or_crop(x: Value, widths: Sequence[tuple[Dim, Dim]], fill: Value) -> Value:
    """Widths may be negative."""
    result = ops.pad(x, [[dims.maximum(side, 0) for side in width] for width in widths], fill)
    for axis, (before, after) in enumerate(widths):
        if not (dims.le(0, before) and dims.le(0, after)):
            size = ops.as_size(x.shape[axis] + before + after, "a padded dim")
            result = ops.window(result, axis, dims.maximum(-before, 0), size)
    return result


def _pad_by_index(x: Value, axis: int, before: Dim | Value, after: Dim | Value, mode: str, fill: Value) -> list[Value]:
    """Read each element of the result from where the mode says. Negative pads crop before the others repeat."""
    before = ops.as_value(before, INT64)
    after = ops.as_value(after, INT64)
    size = ops.as_size(before + after + x.shape[axis], "a padded dim")
    if mode == "constant":
        sources = ops.iota(size) - before
        is_inside = (sources >= 0) & (sources < x.shape[axis])
        return [ops.where(is_inside.reshape(size, *[1] * (x.rank - axis - 1)), ops.take(x, sources, axis), fill)]
    first = ops.maximum(-before, 0)
    kept = ops.minimum(after, 0) + x.shape[axis] - first
    ops.check((kept > 0) | ops.equal(size, 0), f"an empty axis cannot be padded in the mode {mode}")
    return [ops.take(x, _folded(ops.iota(size) - ops.maximum(before, 0), kept, mode) + first, axis)]


def _with_margins(x: Value, axis: int, before: Dim | Value, after: Dim | Value, mode: str, fill: Value) -> list[Value]:
    """The same in pieces, where only the margins need indices. The rest of each row is then copied in vectors."""
    if isinstance(before, Value) or isinstance(after, Value) or not (dims.le(0, before) and dims.le(0, after)):
        return _pad_by_index(x, axis, before, after, mode, fill)
    length = ops.as_value(x.shape[axis], INT64)
    ops.check((length > 0) | ops.equal(before + after, 0), f"an empty axis cannot be padded in the mode {mode}")
    head, tail = (_folded(offsets, length, mode) for offsets in (ops.iota(before) - before, ops.iota(after) + length))
    return [ops.take(x, head, axis), x, ops.take(x, tail, axis)]


def _folded(offsets: Value, length: Value, mode: str) -> Value:
    """The positions within an axis that those beyond it stand for."""
    if mode == "edge":
        return ops.minimum(ops.maximum(offsets, 0), length - 1)
    if mode == "wrap":
        return mod(offsets, ops.maximum(length, 1))
    return length - 1 - abs(ops.rem(abs(offsets), ops.maximum(2 * length - 2, 1)) - (length - 1))


@converter("CenterCropPad", widen=False)
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    targets = sizes(shape, "the shape")
    axes = range(x.rank) if axes is None else axes
    if not len(targets) == len(axes) == len(ops.axes_of(axes, x.rank)):
        raise ModelError(f"the shape {targets} must have one size for each of the distinct axes {list(axes)}")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, target in zip(axes, targets, strict=True):
        growth = target - x.shape[axis]
        before = dims.maximum(growth, 0) // 2 - dims.maximum(-growth, 0) // 2
        widths[axis] = before, growth - before
    return _pad_or_crop(x, widths, zero_like(x))

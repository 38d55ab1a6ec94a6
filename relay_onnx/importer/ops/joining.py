"""Operators that repeat, join and split tensors."""

import numpy as np

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.operands import sizes
from relay_onnx.importer.ops.axes import by_axis
from relay_onnx.importer.registry import converter


@converter("Expand", widen=False)
def expand(x: Value, shape: Value) -> Value:
    target = sizes(shape, "the shape")
    result = ops.broadcast_shapes(x.shape, target)
    for asked, size in zip(reversed(target), reversed(result), strict=False):
        fits = dims.maximum(dims.equal(asked, size), dims.equal(asked, 1))
        ops.require(fits, "cannot broadcast ", x.shape, " with ", target)
    return ops.broadcast_to(x, result)


@converter("Tile", since=6, widen=False)
def tile(x: Value, repeats: Value) -> Value:
    return _tile(x, sizes(repeats, "the repeats"))


@converter("Tile", until=6, widen=False)
def tile_one_axis(x: Value, tiles: Value, axis: Value) -> Value:
    counts = by_axis([ops.as_size(tiles, "the repeats")], axis, x.rank, default=1)
    return _tile(x, [ops.as_size(count, "the repeats") for count in counts])


def _tile(x: Value, counts: list[Dim]) -> Value:
    if len(counts) != x.rank:
        raise ModelError(f"there must be one repeat count for each dim of {x.type}, but there are {len(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    spaced = [dim for count, size in pairs for dim in ((size,) if count == 1 else (1, size))]
    repeated = [dim for count, size in pairs for dim in ((size,) if count == 1 else (count, size))]
    return ops.broadcast_to(x.reshape(*spaced), repeated).reshape(*(count * size for count, size in pairs))


@converter("Concat", widen=False)
def concat(*parts: Value, axis: int = 1) -> Value:
    if parts and all(part.dtype.kind == "i" for part in parts):  # exporters mix int32 and int64 in shapes
        dtype = np.result_type(*{part.dtype for part in parts})
        parts = tuple(part.astype(dtype) for part in parts)
    return ops.concat(parts, axis)


@converter("Split", widen=False)
def split(
    x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, node: NodeInfo
) -> list[Value]:
    length = x.shape[ops.axis_of(axis, x.rank)]
    count = len(node.outputs)
    if split is not None and split.size != 0:
        parts = sizes(split, "the split")
    elif num_outputs is None:
        parts = [length // count] * count
    else:
        chunk = dims.ceildiv(length, num_outputs)
        parts = [*[chunk] * (num_outputs - 1), ops.as_size(length - chunk * (num_outputs - 1), "the last part")]
    if len(parts) != count:
        raise ModelError(f"it splits into {len(parts)} parts, but has {count} outputs")
    ops.require_equal(sum(parts), length, "the sum of the parts and the dim that is split")
    return [ops.window(x, axis, sum(parts[:position]), size) for position, size in enumerate(parts)]

"""The loops of a kernel that computes each element by itself."""

from collections.abc import Iterator

from relay_onnx.codegen.code import Code
from relay_onnx.codegen.loads import MergedAxes
from relay_onnx.codegen.reader import Index, Reader, flatten
from relay_onnx.codegen.transposing import by_tiles, find_crossing, tile_side
from relay_onnx.core import Dim, Shape, Value, dims
from relay_onnx.schedule.fusion import LEAST_TILE_SIDE, estimate

_TASK_ELEMENTS = 1024


def elements(code: Code, shape: Shape, work: Dim = 1) -> Iterator[Index]:
    """Visit every index in parallel, with vectors along the last axis that is not 1."""
    axis = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
    if axis is None:
        with code.parallel((), work):
            yield (0,) * len(shape)
        return
    length = shape[axis]
    trailing = (0,) * (len(shape) - axis - 1)
    if code.vector_lanes == 1:
        with code.parallel(shape, work) as index:
            yield index
        return
    has_enough_rows = estimate(dims.product(shape[:axis])) >= 16
    task = max(_TASK_ELEMENTS // max(estimate(work), 1), code.vector_lanes)
    parts = 1 if has_enough_rows else dims.maximum(dims.ceildiv(length, task), 1)
    with code.parallel((*shape[:axis], parts), work * estimate(length) // estimate(parts)) as (*outer, part):
        for position in code.vectors(length, part, parts):
            yield (*outer, position, *trailing)


def elements_of(reader: Reader, value: Value, apart: int | None = None) -> Iterator[Index]:
    """Visit every index of a value, in an order that suits what it is computed from. See `MergedAxes` for `apart`."""
    code = reader.code
    work = len(reader.kernel.members)
    axes = MergedAxes(reader, value, apart)
    crossing = find_crossing(axes) if code.vector_lanes >= LEAST_TILE_SIDE else None
    if crossing is None:
        yield from map(axes.split, elements(code, axes.shape, work))
        return
    fits = dims.minimum(*(dims.less(tile_side(code, axes.shape[axis]) - 1, axes.shape[axis]) for axis in crossing))
    with code.when(code.index(fits) > 0):
        yield from by_tiles(reader, value, axes, crossing, work)
    if fits != 1:
        with code.when(code.index(fits) < 1), code.loops(axes.shape) as position:
            yield axes.split(position)


def write_elementwise(reader: Reader) -> None:
    """The kernel of nodes without a template."""
    root = reader.kernel.root.output
    for index in elements_of(reader, root):
        reader.output[flatten(index, root.shape)] = reader.at(root, index)

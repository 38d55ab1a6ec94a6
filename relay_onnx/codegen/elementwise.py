"""The loops of a kernel that computes each element by itself."""

from collections.abc import Iterator

from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Index, Reader, flatten, unflatten
from relay_onnx.core import Dim, Shape, dims, ops
from relay_onnx.schedule.fusion import estimate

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


def write_elementwise(reader: Reader) -> None:
    """The kernel of nodes without a template."""
    root = reader.kernel.root.output
    members = reader.kernel.members
    is_flat = all(
        (node.op.is_elementwise or node.op is ops.RESHAPE) and value.size in (1, root.size)
        for node in members
        for value in node.inputs
    )
    shape = (root.size,) if is_flat and all(node.inputs for node in members) else root.shape
    for position in elements(reader.code, shape, len(members)):
        index = position if shape is root.shape else unflatten(position[0], root.shape)
        reader.output[flatten(position, shape)] = reader.at(root, index)

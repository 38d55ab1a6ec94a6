"""Reductions and running totals, in the order that the operand lies in memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from relay_onnx.backends import portable
from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.loads import MergedAxes
from relay_onnx.codegen.reader import Index, Reader, unflatten
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import StoredTotals, Total
from relay_onnx.core import Dim, Node, Shape, Value, dims, ops
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import Need, Template

_COLUMNS = 1024
"""Of a task. A page of each row keeps the hardware's prefetching going."""

_ROWS = 8
"""That a total takes in while it is in a register."""

_SCANNED_ROWS = 2
"""Fewer where each is also written. Rows that are a multiple of a page apart compete for one set of the cache."""

_SHORT_ROW = 256
"""Up to this length, combining a vector's lanes is much of a row's cost."""


def _write_reduce(reader: Reader, node: Node) -> None:
    (x,) = node.inputs
    axes = node.params["axes"]
    shape = node.output.shape
    groups = [[axis for axis in group if axis in axes or x.shape[axis] != 1] for group in MergedAxes(reader, x).groups]
    runs = _runs(axes, groups)
    extents = [dims.product(x.shape[axis] for axis in run) for run in runs]

    def element(index: Index, along: Index) -> Term:
        positions = dict(enumerate(index))
        for run, flat in zip(runs, along, strict=True):
            positions.update(zip(run, unflatten(flat, [x.shape[axis] for axis in run]), strict=True))
        return reader.at(x, list(positions.values()))

    if _last_long_axis(shape) < axes[-1]:
        _reduce_rows(reader, node, extents, element)
    elif _is_tall(reader, shape, extents[-1]):
        with _column_totals(reader, node, shape, dims.product(extents)) as (columns, totals):
            with reader.code.loops(extents[:-1]) as outer:
                for index, total, row in _down_columns(columns, totals, extents[-1], _ROWS):
                    total.add(element(index, (*outer, row)))
            for index, column in columns():
                reader.finish(index, totals.get(column))
    else:
        portable.REDUCE.write(reader, node)


def _runs(axes: Sequence[int], groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """The axes, with those together that follow each other within a group."""
    runs: list[list[int]] = []
    for group in groups:
        for previous, axis in zip([None, *group], group, strict=False):
            if axis in axes and previous in axes:
                runs[-1].append(axis)
            elif axis in axes:
                runs.append([axis])
    return runs


def _last_long_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size != 1), default=-1)


def _is_tall(reader: Reader, shape: Shape, depth: Dim) -> bool:
    """Whether following one vector down all the rows would take a new page at almost each step."""
    return estimate(depth) > 2 * _ROWS and estimate(shape[_last_long_axis(shape)]) >= 4 * reader.code.vector_lanes


def _reduce_rows(reader: Reader, node: Node, extents: Sequence[Dim], element: Callable[[Index, Index], Term]) -> None:
    code = reader.code
    shape = node.output.shape
    op = node.params["op"]
    dtype = node.output.dtype
    lanes = code.vector_lanes
    work = dims.product(extents)
    axis = _last_long_axis(shape)

    def lane_totals(index: Index) -> Term:
        return portable.fold_lanes(code, op, dtype, extents[:-1], extents[-1], lambda along: element(index, along))

    if axis < 0 or not (dims.le(work, _SHORT_ROW) and dims.le(lanes, extents[-1]) and dims.le(4 * lanes, shape[axis])):
        with code.parallel(shape, work) as index:
            reader.finish(index, arithmetic.across_lanes(arithmetic.COMBINERS[op], lane_totals(index)))
        return
    with code.parallel(ops.replaced(shape, axis, dims.ceildiv(shape[axis], lanes)), work * lanes) as task:
        # The last vector of rows moves back to fit.
        first = code.opaque(dims.minimum(task[axis] * lanes, shape[axis] - lanes), shape[axis] - lanes + 1)
        square = code.scratch(lanes * lanes, dtype)
        with code.loop(lanes) as row:
            square.store(row * lanes, lane_totals(ops.replaced(task, axis, first + row)))
        vectors = [square.load(row * lanes, lanes) for row in range(lanes)]
        results = arithmetic.across_each(arithmetic.COMBINERS[op], vectors)
        with code.vector(lanes) as lane:
            reader.finish(ops.replaced(task, axis, first + lane), results)


Columns = Callable[[], Iterator[tuple[Index, Dim]]]
"""Writes the loop over a task's columns, and yields the index of each and its place among the task's."""


@contextlib.contextmanager
def _column_totals(reader: Reader, node: Node, shape: Shape, count: Dim) -> Iterator[tuple[Columns, StoredTotals]]:
    """Tasks that cover a shape, each with a total of `count` terms for each of its elements."""
    code = reader.code
    assert isinstance(code, CpuCode)
    axis = _last_long_axis(shape)
    length = shape[axis]
    # A scan waits for its stores, and loses more by short rows than it gains by threads.
    is_split = node.op is ops.REDUCE and estimate(dims.product(shape)) < 2 * _COLUMNS
    most = _COLUMNS // 4 if is_split else _COLUMNS
    with code.parallel(
        ops.replaced(shape, axis, dims.ceildiv(length, most)), count * min(estimate(length), most)
    ) as task:
        first = task[axis] * most
        width = code.opaque(dims.minimum(length - first, most), most + 1)

        def columns() -> Iterator[tuple[Index, Dim]]:
            for column in code.vectors(width):
                yield ops.replaced(task, axis, first + column), column

        dtype = node.output.dtype
        totals = StoredTotals(node.params["op"], count, lambda: code.scratch(most, dtype))
        for _, column in columns():
            totals.clear(column)
        yield columns, totals


def _down_columns(columns: Columns, totals: StoredTotals, depth: Dim, rows: int) -> Iterator[tuple[Index, Total, Dim]]:
    """Each column's total with each row, a band of rows at a time."""
    code = totals.code
    with code.loop(dims.ceildiv(depth, rows)) as band:
        for index, column in columns():
            with totals.resumed(column) as total, code.loop(dims.minimum(depth - band * rows, rows)) as row:
                yield index, total, code.opaque(band * rows + row, depth)


def _write_cumulative(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    axis = node.params["axis"]
    length = x.shape[axis]
    lines = ops.replaced(x.shape, axis, 1)
    if _last_long_axis(lines) < axis:
        with code.parallel(lines, length) as line:
            total = Total(code, node.params["op"], x.dtype, length)
            with code.loop(length) as position:
                _accumulate(reader, x, total, ops.replaced(line, axis, position))
    elif _is_tall(reader, lines, length):
        with _column_totals(reader, node, lines, length) as (columns, totals):
            for line, total, row in _down_columns(columns, totals, length, _SCANNED_ROWS):
                _accumulate(reader, x, total, ops.replaced(line, axis, row))
    else:
        portable.CUMULATIVE.write(reader, node)


def _accumulate(reader: Reader, x: Value, total: Total, index: Index) -> None:
    total.add(reader.at(x, index))
    reader.finish(index, total.get())


REDUCE = Template(_write_reduce, (Need.ONCE,), has_epilogue=True)
CUMULATIVE = Template(_write_cumulative, (Need.ONCE,), has_epilogue=True)

"""The kernels that serve every target: they say what is parallel and what is a vector, and the target does the rest."""

from collections.abc import Callable, Sequence

from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.elementwise import elements
from relay_onnx.codegen.reader import Index, Reader, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Dim, Node, dims, ops
from relay_onnx.core.dtypes import DType
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import Need, Template


def fold_row(
    code: Code,
    op: str,
    dtype: DType,
    outer: Sequence[Dim],
    length: Dim,
    element: Callable[[Index], Term],
    combine: Callable[[Term, Term], Term] | None = None,
) -> Term:
    """Reduce `element` over some outer axes and a contiguous one, with a running total for each lane."""
    combine = combine or arithmetic.COMBINERS[op]
    widest = code.vector_lanes * (2 if estimate(length) >= 4 * code.vector_lanes > 4 else 1)  # two hide the latency
    rest = length % widest
    counts = ({rest: 1} if isinstance(rest, int) else {1: rest}) | {widest: length // widest}
    totals = {
        width: Total(code, op, dtype, dims.product(outer) * count, width, combine)
        for width, count in reversed(counts.items())
        if width and count != 0
    }
    with code.loops(outer) as index:
        for position in code.vectors(length, lanes=widest):
            totals[code.lanes].add(element((*index, position)))
    result = code.literal(ops.identity_element(op, dtype), dtype)
    for total in totals.values():
        result = combine(result, arithmetic.across_lanes(combine, total.get()))
    return result


def _write_reduce(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    op = node.params["op"]
    shape = node.output.shape
    axes = node.params["axes"]
    extents = [x.shape[axis] for axis in axes]

    def element(index: Index, along: Index) -> Term:
        positions = dict(zip(axes, along, strict=True))
        return reader.at(x, [positions.get(axis, position) for axis, position in enumerate(index)])

    if all(size == 1 for size in shape[axes[-1] :]):
        with code.parallel(shape, dims.product(extents)) as index:
            reader.finish(
                index, fold_row(code, op, x.dtype, extents[:-1], extents[-1], lambda along: element(index, along))
            )
        return
    for index in elements(code, shape, dims.product(extents)):
        total = Total(code, op, x.dtype, dims.product(extents), code.lanes)
        with code.loops(extents) as along:
            total.add(element(index, along))
        reader.finish(index, total.get())


def _write_concat(reader: Reader, node: Node) -> None:
    axis = node.params["axis"]
    shape = node.output.shape
    start: Dim = 0
    for part in node.inputs:
        for index in elements(reader.code, part.shape):
            reader.output[flatten(ops.replaced(index, axis, index[axis] + start), shape)] = reader.at(part, index)
        start += part.shape[axis]


def _write_cumulative(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    op = node.params["op"]
    axis = node.params["axis"]
    for line in elements(code, ops.replaced(x.shape, axis, 1), x.shape[axis]):
        total = Total(code, op, x.dtype, x.shape[axis], code.lanes)
        with code.loop(x.shape[axis]) as position:
            index = ops.replaced(line, axis, position)
            total.add(reader.at(x, index))
            reader.output[flatten(index, x.shape)] = total.get()


def _write_scatter(reader: Reader, node: Node) -> None:
    code = reader.code
    output = reader.output
    (x, rows, updates) = node.inputs
    op = node.params["op"]
    for (column,) in elements(code, x.shape[1:], rows.size):
        with code.loop(rows.size) as update:
            row = reader.at(rows, (update,))
            with code.when((row >= 0) & (row < code.index(x.shape[0]))):
                place = flatten((code.opaque(row), column), x.shape)
                new = reader.at(updates, (update, column))
                output[place] = new if op == "set" else arithmetic.RULES[op](output[place], new)


def _write_row(reader: Reader, node: Node) -> None:
    code = reader.code
    (_, position, row) = node.inputs
    for index in elements(code, row.shape):
        start = code.opaque(reader.at(position, (0,) * position.rank)) * row.size
        reader.output[start + flatten(index, row.shape)] = reader.at(row, index)


def sorts_before(a: Term, b: Term, i: Term, j: Term) -> Term:
    """Whether a, which is at position i, comes before b at j."""
    is_less = (a < b) | (arithmetic.isnan(b) & ~arithmetic.isnan(a))
    return is_less | ((a.equals(b) | (arithmetic.isnan(a) & arithmetic.isnan(b))) & (i < j))


REDUCE = Template(_write_reduce, (Need.ONCE,), has_epilogue=True)
CONCAT = Template(_write_concat, (Need.ONCE,))
CUMULATIVE = Template(_write_cumulative, (Need.ONCE,))
SCATTER = Template(_write_scatter, (Need.DENSE, Need.DENSE, Need.ONCE), is_in_place=True)
WRITE_ROW = Template(_write_row, (Need.DENSE, Need.STRIDED, Need.ONCE), is_in_place=True)

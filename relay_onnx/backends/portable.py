"""The kernels that serve every target: they say what is parallel and what is a vector, and the target does the rest."""

import functools
from collections.abc import Callable, Iterator, Sequence

from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.elementwise import elements, elements_of
from relay_onnx.codegen.reader import Index, Reader, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Dim, Node, Value, dims, ops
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
    """Reduce `element` over some outer axes and a contiguous one."""
    totals = fold_lanes(code, op, dtype, outer, length, element, combine)
    return arithmetic.across_lanes(combine or arithmetic.COMBINERS[op], totals)


def fold_lanes(
    code: Code,
    op: str,
    dtype: DType,
    outer: Sequence[Dim],
    length: Dim,
    element: Callable[[Index], Term],
    combine: Callable[[Term, Term], Term] | None = None,
) -> Term:
    """The same, as far as a total for each lane. There are `vector_lanes` of them, unless the axis is shorter."""
    combine = combine or arithmetic.COMBINERS[op]
    widest = code.vector_lanes * (2 if estimate(length) >= 4 * code.vector_lanes > 4 else 1)  # two hide the latency
    rest = length % widest
    widths = [rest] if isinstance(rest, int) else [width for width in (code.vector_lanes, 4, 1) if width < widest]
    counts = {}
    left = length
    for width in filter(None, dict.fromkeys([widest, *widths])):
        counts[width] = left // width
        left = length % width if isinstance(rest, dims.Expr) else rest
    totals = {
        width: Total(code, op, dtype, dims.product(outer) * count, width, combine)
        for width, count in counts.items()
        if count != 0
    }
    with code.loops(outer) as index:
        start: Dim = 0
        for width, total in totals.items():
            with code.loop(counts[width]) as vector, code.vector(width) as lane:
                first = start + vector * width
                total.add(element((*index, (first if start == 0 else code.opaque(first, length - width + 1)) + lane)))
            start += counts[width] * width
    identity = code.literal(ops.identity_element(op, dtype), dtype)
    lanes = min(max(totals, default=1), code.vector_lanes)
    pieces = [piece for total in totals.values() for piece in _pieces(total.get(), lanes, identity)]
    return functools.reduce(combine, pieces or [identity])


def _pieces(vector: Term, lanes: int, fill: Term) -> Iterator[Term]:
    """As vectors of so many lanes, the last of them filled up."""
    if vector.lanes == lanes:
        yield vector
        return
    if vector.lanes == 1:
        vector = vector.widened(2).shuffled([0, 2], fill.widened(2))
    for start in range(0, vector.lanes, lanes):
        yield vector.shuffled([min(start + lane, vector.lanes) for lane in range(lanes)], fill.widened(vector.lanes))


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
        for index in elements_of(reader, part, apart=axis):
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
            reader.finish(index, total.get())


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
                if op != "set":
                    old = output[place]
                    combined = arithmetic.RULES[op](old, new)
                    new = arithmetic.isnan(old).select(new, combined) if node.params.get("replaces_nan") else combined
                output[place] = new


def lower_scatter_extreme(_: object, node: Node, inputs: Sequence[Value]) -> Value:
    return ops.SCATTER(*inputs, **node.params, replaces_nan=True)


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

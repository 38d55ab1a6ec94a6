"""What seems serial, in parallel: running totals, sorting, and scatters in which the last update wins."""

from collections.abc import Sequence

from relay_onnx.backends import portable, ranking
from relay_onnx.backends.cuda.grid import THREADS, WARP, on_gpu
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.core.primitive import same_type
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template


def overwrites(scatter: Node) -> bool:
    return bool(scatter.params["op"] == "set")


def lower_overwriting(_: None, _scatter: Node, inputs: Sequence[Value]) -> Value:
    x, rows, updates = inputs
    return OVERWRITE(ops.COPY(x), rows, LAST_UPDATE(rows, height=x.shape[0]), updates)


def _write_overwrite(reader: Reader, node: Node) -> None:
    code = on_gpu(reader)
    (x, rows, last, updates) = node.inputs
    with code.parallel(updates.shape, 1) as (update, column):
        named = reader.at(rows, (update,))
        with code.when((named >= 0) & (named < code.index(x.shape[0]))):
            row = code.opaque(named, x.shape[0])
            with code.when(reader.at(last, (row,)).equals(code.index(update))):
                reader.output[flatten((row, column), x.shape)] = reader.at(updates, (update, column))


def _write_last_update(reader: Reader, node: Node) -> None:
    code = on_gpu(reader)
    (rows,) = node.inputs
    height = node.output.size
    with code.parallel([height], 1) as (place,):
        reader.output[place] = -1
    with code.parallel(rows.shape, 1) as (update,):
        row = reader.at(rows, (update,))
        with code.when((row >= 0) & (row < code.index(height))):
            code.call("raise_atomically", reader.output.address(code.opaque(row, height)), code.index(update).expr)


def _write_cumulative(reader: Reader, node: Node) -> None:
    """A block goes along each line, a position for each thread at a time."""
    code = on_gpu(reader)
    (x,) = node.inputs
    op = node.params["op"]
    axis = node.params["axis"]
    lines = ops.replaced(x.shape, axis, 1)
    length = x.shape[axis]
    if dims.le(length, WARP) or estimate(dims.product(lines[axis:])) >= THREADS:
        portable.CUMULATIVE.write(reader, node)
        return
    identity = code.literal(ops.identity_element(op, x.dtype), x.dtype)

    def combine(a: Term, b: Term) -> Term:
        return code.kept(arithmetic.COMBINERS[op](a, b))

    with code.teams(lines, THREADS) as (line, member):
        totals = code.local(THREADS // WARP, x.dtype, "shared")
        carried = Total(code, op, x.dtype, dims.ceildiv(length, THREADS) * (THREADS // WARP))
        with code.loop(dims.ceildiv(length, THREADS)) as turn:
            index = ops.replaced(line, axis, turn * THREADS + member)
            exists = code.within([index[axis]], [length])
            running = total = reader.guarded(x, index, exists, identity)
            for distance in (1, 2, 4, 8, 16):  # groups of lanes double, and the upper half adds the lower's total
                other = code.exchanged(total, distance)
                is_lower = (code.index(member) & distance).equals(0)
                running = code.kept(is_lower.select(running, combine(other, running)))
                total = combine(total, other)
            with code.when(code.index(member % WARP).equals(0)):
                totals[member // WARP] = total
            code.barrier()
            with code.loop(THREADS // WARP) as warp:
                with code.when(code.index(warp).equals(code.index(member // WARP)) & exists):
                    reader.output[flatten(index, x.shape)] = combine(carried.get(), running)
                carried.add(totals[warp])
            code.barrier()


def _write_argsort(reader: Reader, node: Node) -> None:
    """A block sorts each line with a bitonic network.

    Every comparison puts the lesser first, so the line behaves as if it were padded to a power of two with infinities.
    """
    code = on_gpu(reader)
    (x,) = node.inputs
    length = x.shape[-1]
    if dims.le(length, WARP // 2):
        ranking.BY_HEAP.write(reader, node)
        return
    with code.teams(x.shape[:-1], THREADS) as (line, member):
        order = reader.output.shifted(flatten((*line, 0), x.shape))
        count = code.index(length)
        for position in code.strided(length, member, THREADS):
            order[position] = code.index(position)
        half, distance = (code.variable(code.literal(1, INT64)) for _ in range(2))
        goes_on = code.variable(count > 1)
        with code.while_(goes_on):
            code.barrier()
            gap = distance.get()
            is_first = gap.equals(half.get())  # the first round of a merge compares its halves in mirror image
            for position in code.strided(length, member, THREADS):
                partner = code.index(position) ^ is_first.select(gap * 2 - 1, gap)
                with code.when((partner > code.index(position)) & (partner < count)):
                    other = code.opaque(partner, length)
                    i = order[position]
                    j = order[other]
                    a, b = (reader.at(x, (*line, code.opaque(k, length))) for k in (i, j))
                    with code.when(portable.sorts_before(b, a, j, i)):
                        order[position] = j
                        order[other] = i
            half.set(gap.equals(1).select(half.get() * 2, half.get()))
            distance.set(gap.equals(1).select(half.get(), gap >> 1))
            goes_on.set(half.get() < count)


LAST_UPDATE = KernelPrimitive(
    "last_update",
    lambda rows, height: TensorType((height,), INT64),
    template=Template(_write_last_update, (Need.ONCE,)),
)
"""For each of `height` rows, the last position at which the operand names it, or -1."""

OVERWRITE = KernelPrimitive(
    "overwrite",
    same_type,
    template=Template(_write_overwrite, (Need.DENSE, Need.DENSE, Need.DENSE, Need.ONCE), is_in_place=True),
)
"""(x, rows, their `LAST_UPDATE`, updates)"""

CUMULATIVE = Template(_write_cumulative, (Need.ONCE,))
ARGSORT = Template(_write_argsort, (Need.STRIDED,))

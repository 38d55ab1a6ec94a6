"""Running totals along an axis."""

from relay_onnx.core import Value, dims, ops
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.ops.axes import known_axes
from relay_onnx.importer.ops.maths import is_inf, log1p
from relay_onnx.importer.registry import converter


@converter("CumSum", "CumProd")
def cumulative(x: Value, axis: Value, *, exclusive: int, reverse: int, node: NodeInfo) -> Value:
    op = "sum" if node.op_type == "CumSum" else "prod"
    lines, along = _with_known_axis(x, axis.reshape())
    if reverse:
        lines = ops.flip(lines, along)
    if exclusive:
        widths = [(int(other == along), 0) for other in range(lines.rank)]
        lines = ops.window(ops.pad(lines, widths, ops.identity_element(op, x.dtype)), along, 0, lines.shape[along])
    totals = ops.cumulative(op, lines, along)
    return (ops.flip(totals, along) if reverse else totals).reshape(*x.shape)


def _with_known_axis(x: Value, axis: Value) -> tuple[Value, int]:
    """If the axis is known only at run time, view the tensor as what lies before, along and after it."""
    if known := known_axes(axis):
        return x, ops.axis_of(known[0], x.rank)
    ops.check((axis >= -x.rank) & (axis < x.rank), f"the axis is out of range for rank {x.rank}")
    if x.rank == 1:
        return x, 0
    side = ops.iota(x.rank) - ops.where(axis < 0, axis + x.rank, axis)
    groups = ops.stack([side < 0, ops.equal(side, 0), side > 0])
    return x.reshape(*map(ops.as_size, ops.reduce("prod", ops.where(groups, ops.shape_of(x), 1), 1))), 1


@converter("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int) -> Value:
    """Each pass doubles how far back an element's total reaches. No one shift would keep every prefix accurate."""
    axis = ops.axis_of(axis, x.rank)
    length = x.shape[axis]
    if x.size == 0 or dims.le(length, 1):
        return x

    def extend(reach: Value, totals: Value) -> tuple[Value, list[Value]]:
        sources = ops.iota(length) - reach
        has_source = (sources >= 0).reshape(length, *[1] * (x.rank - axis - 1))
        totals = ops.where(has_source, _log_add_exp(totals, ops.take(totals, sources, axis)), totals)
        return 2 * reach < length, [2 * reach, totals]

    return ops.while_loop(True, [ops.constant(1), x], extend)[1]


def _log_add_exp(a: Value, b: Value) -> Value:
    peak = ops.maximum(a, b)
    return ops.where(is_inf(peak), peak, peak + log1p(ops.exp(-abs(a - b))))

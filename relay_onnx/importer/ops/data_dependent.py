"""Operators whose data decides the shape of their result."""

import numpy as np

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.core.dtypes import BOOL, INT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import converter


@converter("NonZero")
def nonzero(x: Value) -> Value:
    filled = x.made_by("broadcast")  # older exporters spell a range as the NonZero of a tensor of ones
    is_dense = filled is not None and filled.inputs[0].const is not None and filled.inputs[0].const.all()
    flat = ops.iota(x.size) if is_dense else ops.true_positions(x.astype(BOOL))
    if x.rank <= 1:
        return ops.broadcast_to(flat, (x.rank, flat.size))
    sizes = [dims.maximum(size, 1) for size in x.shape]
    strides = [dims.product(sizes[axis + 1 :]) for axis in range(x.rank)]
    return ops.rem(flat / ops.constant(strides)[:, None], ops.constant(sizes)[:, None])


@converter("Compress", widen=False)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.rank != 1:
        raise ModelError(f"the condition must be a vector, but is {condition.type}")
    if axis is None:
        x = x.reshape(x.size)
        axis = 0
    length = x.shape[ops.axis_of(axis, x.rank)]
    return ops.take(x, ops.true_positions(condition.astype(BOOL)[:length]), axis)


@converter("Unique", widen=False)
def unique(x: Value, *, axis: int | None = None, sorted: int) -> tuple[Value, Value, Value, Value]:
    if axis is None:
        x = x.reshape(x.size)
        axis = 0
    count, *others = ops.moveaxis(x, axis, 0).shape
    rows = ops.moveaxis(x, axis, 0).reshape(count, dims.product(others))
    order = _lexicographic_order(rows)
    current = ops.take(rows, order)
    previous = ops.take(rows, ops.take(order, ops.iota(count) - 1))
    same = ops.equal(current, previous)
    if dtypes.is_float(x.dtype):
        same |= ops.isnan(current) & ops.isnan(previous)
    opens_run = ~ops.reduce("min", same, 1) | ops.equal(ops.iota(count), 0)
    starts = ops.true_positions(opens_run)
    first = ops.take(order, starts)
    counts = ops.concat([starts, ops.constant([count])])[1:] - starts
    inverse = ops.index_update(order, [order], ops.cumulative("sum", opens_run.astype(INT64), 0) - 1)
    if not sorted:
        arrival = ops.argsort(first)
        first = ops.take(first, arrival)
        counts = ops.take(counts, arrival)
        inverse = ops.take(ops.index_update(arrival, [arrival], ops.iota(arrival.size)), inverse)
    return ops.take(x, first, axis), first, inverse, counts


def _lexicographic_order(rows: Value) -> Value:
    """A stable sort by each column in turn, the last one first."""
    count, width = rows.shape
    if width == 1:
        return ops.argsort(rows.reshape(count))

    def by_column(step: Value, order: Value) -> tuple[list[Value], list[Value]]:
        return [ops.take(order, ops.argsort(ops.index(rows, [order, width - 1 - step])))], []

    return ops.scan([ops.iota(count)], width, by_column)[0][0]


@converter("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    if boxes.rank != 3 or scores.rank != 3:
        raise ModelError(f"boxes and scores must have rank 3, but are {boxes.type} and {scores.type}")
    batch, classes, count = scores.shape
    boxes = ops.with_shape(boxes, (batch, count, 4), "the boxes and [batch, boxes, 4] of the scores")
    if limit is None or scores.size == 0:
        return ops.constant(np.empty((0, 3), INT64))
    threshold = ops.constant(0, boxes.dtype) if iou_threshold is None else iou_threshold.reshape()
    ops.check((threshold >= 0) & (threshold <= 1), "iou_threshold must be between 0 and 1")

    most = ops.as_size(ops.minimum(ops.maximum(limit.reshape().astype(INT64), 0), count))
    least = [] if score_threshold is None else [score_threshold.reshape()]
    chosen = ops.choose_boxes(boxes, scores, threshold, *least, most=most, is_centred=bool(center_point_box))
    kept = ops.true_positions(chosen >= 0)
    groups = kept / dims.maximum(most, 1)
    classes = dims.maximum(classes, 1)
    box = ops.take(chosen.reshape(chosen.size), kept).astype(INT64)
    return ops.stack([groups / classes, ops.rem(groups, classes), box], 1)

"""Non-maximum suppression."""

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import BOOL, INT32, INT64
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import equal, maximum, minimum, rem, where
from relay_onnx.core.ops.indexing import index, index_update, true_positions
from relay_onnx.core.ops.loops import loop
from relay_onnx.core.ops.reductions import argsort, reduce
from relay_onnx.core.ops.shape import concat, full, iota, take, window
from relay_onnx.core.primitive import composite


@composite(lambda _, scores, *__, most, is_centred: TensorType((*scores.shape[:2], most), INT32), folds=False)
def choose_boxes(boxes: Value, scores: Value, overlap: Value, *least: Value, most: Dim, is_centred: bool) -> Value:
    """Of boxes[batch, n, 4] and for each row of scores[batch, classes, n], the positions chosen in order, and then -1.

    A box is passed over if its intersection over union with a chosen one is above `overlap`, or if its score is not
    above the `least`, where one is given. Both are scalars.
    """
    batch, classes, count = scores.shape
    flat = scores.reshape(scores.size)
    places = true_positions(flat > least[0]) if least else iota(flat.size)
    places = take(places, argsort(-take(flat, places)))
    groups = places / dims.maximum(count, 1)
    box = rem(places, dims.maximum(count, 1))
    corners = index(_corners(boxes, is_centred), [groups / dims.maximum(classes, 1), box])
    turns = _turns(corners, groups, batch * classes, most, overlap)
    chosen = index_update(full([batch * classes, most + 1], -1, INT32), [groups, turns], box.astype(INT32))
    return window(chosen, 1, 0, most).reshape(batch, classes, most)


def _corners(boxes: Value, is_centred: bool) -> Value:
    """Each box as its two lower bounds, then its two upper bounds."""
    a = boxes[..., :2]
    b = boxes[..., 2:]
    return concat([a - b / 2, a + b / 2] if is_centred else [minimum(a, b), maximum(a, b)], -1)


def _turns(corners: Value, groups: Value, group_count: Dim, most: Dim, threshold: Value) -> Value:
    """When each box, given best first, is chosen, or else `most`. A turn takes the best that is left in each group."""
    count = groups.size
    ranks = iota(count)
    area = (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])

    def choose(turn: Value, remains: Value, turns: Value) -> tuple[Value, list[Value], list[Value]]:
        best = index_update(full([group_count], count, INT64), [groups], where(remains, ranks, count), "min")
        leader = take(best, groups)
        other = take(corners, leader)
        sides = maximum(minimum(corners[:, 2:], other[:, 2:]) - maximum(corners[:, :2], other[:, :2]), 0)
        shared = sides[:, 0] * sides[:, 1]
        is_leader = equal(leader, ranks)
        remains &= ~(is_leader | (shared / (area + take(area, leader) - shared) > threshold))
        return reduce("max", remains), [remains, where(is_leader, turn, turns)], []

    return loop(most, [full([count], True, BOOL), full([count], most, INT64)], choose)[0][1]

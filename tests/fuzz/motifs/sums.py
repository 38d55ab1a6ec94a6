"""Reductions, norms and whatever else goes along an axis."""

import numpy as np

from tests.fuzz.draft import require
from tests.fuzz.motifs import elementwise, windows
from tests.fuzz.stepwise import HALF

_REDUCTIONS = ["Sum", "Sum", "Mean", "Mean", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]


def any_axis(g, x):
    return g.between(-x.rank, x.rank - 1)


def _mostly_last_axis(g, x):
    return -1 if g.chance(0.6) else any_axis(g, x)


def reduction(g, x):
    axes = g.shuffled(*range(x.rank))[: g.between(1, max(x.rank - 1, 1))]
    keeps = g.chance(0.6)
    y = g.op("Reduce" + g.pick(_REDUCTIONS), x, axes, keepdims=int(keeps))
    if y.peak > 1000:
        y = g.op("Div", y, 2.0 ** min(int(np.log2(y.peak)), 15))
    return g.op(g.pick(["Sub", "Mul"]), x, y) if keeps and g.chance(0.6) else y


def softmax(g, x):
    return g.op(g.pick(["Softmax", "Softmax", "LogSoftmax"]), x, axis=_mostly_last_axis(g, x))


def spelled_softmax(g, x):
    """It is one only if both axes are the same."""
    axis = _mostly_last_axis(g, x)
    weights = g.op("Exp", g.op("Sub", x, g.op("ReduceMax", x, [axis])))
    require(x.peak < 20)
    return g.op("Div", weights, g.op("ReduceSum", weights, [axis if g.chance(0.7) else any_axis(g, x)]))


def layer_norm(g, x):
    axis = _mostly_last_axis(g, x)
    shape = [x.fixed(each) for each in range(axis % x.rank, x.rank)]
    require(max(shape) > 1)  # for onnxruntime 1.23
    return g.op("LayerNormalization", x, g.normal(*shape), *[g.normal(*shape)] * g.chance(0.7), axis=axis)


def spelled_norm(g, x):
    """Layer norm or RMS norm, or nearly. In float16, the squares are beyond its range."""
    axis = _mostly_last_axis(g, x)
    if x.dtype == HALF and x.peak < 20:
        x = g.op("Mul", x, 300.0)
    centred = g.op("Sub", x, g.op("ReduceMean", x, [axis])) if g.chance(0.7) else x
    squares = g.op("Pow", centred, 2.0) if g.chance(0.5) else g.op("Mul", centred, centred)
    variance = g.op("ReduceMean", squares, [axis if g.chance(0.8) else any_axis(g, x)])
    y = g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, g.pick([1e-5, 1e-2]))))
    for op_type in g.pick([[], ["Mul"], ["Mul", "Add"], ["Add", "Mul"]]):
        y = g.op(op_type, y, g.normal(x.fixed(-1)) if g.chance(0.7) else elementwise.broadcast_constant(g, x))
    return y


def channel_norm(g, x):
    require(x.rank >= 3)
    channels = x.fixed(1)
    if g.chance(0.4):  # so that its channels are last
        x = windows.pointwise(g, x, channels)
    if g.chance(0.6):
        return g.op("InstanceNormalization", x, *g.normal(2, channels))
    groups = g.pick(groups for groups in (1, 2, 3, 4, 8) if channels % groups == 0)
    return g.op("GroupNormalization", x, *g.normal(2, channels), num_groups=groups)


def running_sum(g, x):
    axis = any_axis(g, x)
    require(x.dtype != HALF)  # onnxruntime lacks it
    y = g.op("CumSum", x, axis, exclusive=g.between(0, 1), reverse=g.between(0, 1))
    return g.op("Div", y, float(x.most(axis))) if y.peak > 1000 else y


def best(g, x):
    """The position of an extreme, as an output or to gather by."""
    axis = any_axis(g, x)
    positions = g.op(g.pick(["ArgMax", "ArgMin"]), x, axis=axis, select_last_index=g.between(0, 1))
    return g.op("GatherElements", x, positions, axis=axis) if g.chance(0.5) else x


def top(g, x):
    axis = any_axis(g, x)
    values, _ = g.op("TopK", x, [g.between(1, min(x.least(axis), 9))], results=2, axis=axis, largest=g.between(0, 1))
    return values


SHARE = 1.5
MOTIFS = {
    reduction: 12,
    softmax: 4,
    spelled_softmax: 2,
    layer_norm: 4,
    spelled_norm: 3,
    channel_norm: 5,
    running_sum: 2,
    best: 1,
    top: 1,
}

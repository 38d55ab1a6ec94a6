"""Matrix products, attention, and what only looks like attention."""

import math

import numpy as np

from tests.fuzz.draft import require
from tests.fuzz.motifs.windows import filters


def linear(g, x):
    width = x.fixed(-1) if x.fixed(-1) < 100 and g.chance(0.4) else g.width(x, -1)
    y = g.op("MatMul", x, filters(g, width, x.fixed(-1)).T)
    return g.op("Add", y, g.normal(width)) if g.chance(0.5) else y


def from_the_left(g, x):
    return g.op("MatMul", filters(g, g.between(1, 9), x.fixed(-2)), x)


def with_vector(g, x):
    return g.op("MatMul", x, filters(g, 1, x.fixed(-1))[0])


def gemm(g, x):
    matrix = x if x.rank == 2 else g.op("Flatten", x, axis=g.between(1, x.rank))
    flips_a = g.chance(0.2)
    flips_b = g.chance(0.5)
    depth_axis = 0 if flips_a else 1
    w = filters(g, g.width(matrix, depth_axis), matrix.fixed(depth_axis))
    attributes = {"alpha": g.pick([1.0, 0.5]), "beta": g.pick([1.0, -2.0]), "transA": flips_a, "transB": flips_b}
    return g.op("Gemm", matrix, w if flips_b else w.T, g.pick([g.normal(len(w)), g.normal(1), None]), **attributes)


def _swapped(g, x):
    return g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def of_two_tensors(g, x):
    """The depth may be open."""
    require(x.rank >= 2)
    other = g.partner(x, lambda x, y: y.shape[-1] == x.shape[-1] and y.ndim >= 2 and y.shape[:-2] in ((), x.shape[:-2]))
    require(x.size // x.least(-1) * other.most(-2) <= g.largest_size)
    return g.op("Mul", g.op("MatMul", x, _swapped(g, other)), 1 / x.most(-1))


def _scaled(g, scores, scale):
    return g.op("Div", scores, 1 / scale) if g.chance(0.5) else g.op("Mul", *g.shuffled(scores, scale))


def _biased(g, scores):
    dims = [g.pick([sizes, 1]) for sizes in scores.dims[:-1]] + scores.dims[-1:]
    return g.op(g.pick(["Add", "Add", "Sub"]), *g.shuffled(scores, g.random_input(dims, scores.dtype)))


def _causal(g, scores):
    mask = np.triu(np.full((scores.fixed(-2), scores.fixed(-1)), g.pick([-np.inf, -1e4])), 1)
    return g.op("Add", scores, mask)


def _selected(g, scores):
    keeps = g.random_input(scores.dims[-g.between(1, 2) :], bool)
    return g.op("Where", keeps, *g.shuffled(scores, g.pick([-np.inf, -30.0])))


def _capped(g, scores):
    return g.op("Tanh", scores)


def _rectified(g, scores):
    return g.op("Relu", scores)


def _used_twice(g, scores):
    return g.op("Add", scores, _capped(g, scores) if g.chance(0.5) else scores)


def _broadcast_up(g, scores):
    return g.op("Add", scores, g.normal(2, *[1] * scores.rank))


_SCORE_STEPS = {_biased: 4, _causal: 3, _selected: 3, _capped: 1, _rectified: 1, _used_twice: 1, _broadcast_up: 1}
"""The kernel takes in the first four, and must stand back from the others or get them right."""


def _keys_and_values(g, q):
    """The keys are transposed."""
    if g.chance(0.5):
        k, v = (g.partner(q, lambda q, y: y.shape == q.shape) for _ in range(2))
        return _swapped(g, k), v
    length = g.pick([g.between(1, 40), g.between(250, 300), g.open_dim(1, 40), g.open_dim(1, 300)])
    k_batch, v_batch = ([g.pick([sizes, sizes, 1]) for sizes in q.dims[:-2]] for _ in range(2))
    k = g.random_input([*k_batch, q.dims[-1], length], q.dtype)
    return k, g.random_input([*v_batch, length, g.pick([q.dims[-1], g.between(1, 35)])], q.dtype)


def attention(g, x):
    require(x.rank >= 2 and x.size // x.least(-1) * max(x.most(-2), 300) <= 4 * g.largest_size)
    has_heads = x.rank == 3 and x.is_fixed(-1) and x.least(-1) % 2 == 0 and g.chance(0.5)
    q = g.op("Transpose", g.op("Reshape", x, [0, 0, 2, x.least(-1) // 2]), perm=[0, 2, 1, 3]) if has_heads else x
    k, v = _keys_and_values(g, q)
    scores = g.op("MatMul", q, k)
    if scores.peak > 20 or g.chance(0.6):
        scores = _scaled(g, scores, 1 / math.sqrt(q.most(-1)))
    for _ in range(g.between(0, 2)):
        scores = g.weighted(_SCORE_STEPS)(g, scores)
    weights = g.op(g.pick(["Softmax"] * 9 + ["LogSoftmax"]), scores, axis=g.pick([-1] * 9 + [-2]))
    if math.isnan(weights.peak) or g.chance(0.1):
        weights = g.op("Where", g.op("IsNaN", weights), g.pick([0.0, 0.0, 0.5]), weights)
    if g.chance(0.1):
        weights = _scaled(g, weights, 0.9)
    y = g.op("MatMul", weights, v)
    if has_heads and y.rank == 4:
        return g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
    return y


SHARE = 1
MOTIFS = {linear: 8, from_the_left: 1, with_vector: 1, gemm: 3, of_two_tensors: 3, attention: 8}

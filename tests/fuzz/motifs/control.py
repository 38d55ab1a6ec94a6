"""Branches, loops, and ranks that depend on a size. Subgraphs use the values around them."""

import numpy as np

from tests.fuzz.draft import require
from tests.fuzz.motifs import elementwise

_DEEPEST = 2
_MOST_STEPS = 40


def _nested(g, runs=None):
    require(g.depth < _DEEPEST)
    return g.nested(runs)


def _grown(body, x, keeps_sizes=True):
    """A result of the subgraph's own, with the dtype and the rank of x."""
    y = x = body.tensor(x.name)

    def is_alike(y):
        return (y.dtype, y.rank) == (x.dtype, x.rank) and (y.dims == x.dims or not keeps_sizes)

    for _ in range(body.between(0, 2)):
        y = body.grow(y, is_alike)
    return body.op("Identity", y) if y.name == x.name else y


def _size_of(g, x, axis):
    return g.op("Gather", g.op("Shape", x), axis)


def _above_a_threshold(g, x):
    return g.op("Greater", g.op("ReduceMean", x, keepdims=0), g.normal() / 10)


def branch(g, x):
    """Each branch is made for the runs that take it, if there are any, and need not work for the others."""
    axis = g.between(0, x.rank - 1)
    if g.chance(0.4):
        condition = g.op("Less", _size_of(g, x, axis), g.pick(x.dims[axis]) + g.between(0, 1))
    else:
        condition = _above_a_threshold(g, x) if g.chance(0.5) else g.random_input([], bool, mean=-0.5)
    taken = np.array(condition.examples)
    branches = {}
    for name, runs in (("then_branch", taken), ("else_branch", ~taken)):
        body = _nested(g, runs if runs.any() else None)
        branches[name] = body.graph([_grown(body, x, keeps_sizes=g.depth > 0)])  # a loop around it may take either
    return g.op("If", condition, **branches)


def _with_rank_restored(g, x, unranked, pool_size):
    """Nothing else may use a value whose rank depends on a size."""
    for _ in range(g.between(0, 2)):
        unranked = g.pick([elementwise.activation, elementwise.swish, elementwise.clip])(g, unranked)
    del g.pool[pool_size:]
    match g.between(0, 3):
        case 0:
            return g.op("Reshape", unranked, [1, -1])
        case 1:
            return g.op("Mul", x, g.op("ReduceMean", unranked, keepdims=0))
    return g.op("Reshape", unranked, g.op("Shape", x))


def _squeezed_if_one(g, x, axis):
    """How PyTorch exports squeeze(axis)."""
    squeezing = _nested(g, [size == 1 for size in x.dims[axis]])
    keeping = _nested(g)
    branches = {
        "then_branch": squeezing.graph([squeezing.op("Squeeze", x, [axis])]),
        "else_branch": keeping.graph([keeping.op("Identity", x)]),
    }
    return g.op("If", g.op("Equal", _size_of(g, x, axis), 1), **branches)


def squeeze_if_one(g, x):
    axis = g.pick(axis for axis in range(x.rank) if x.least(axis) == 1)
    pool_size = len(g.pool)
    squeezed = _squeezed_if_one(g, x, axis)
    if x.most(axis) > 1 or x.rank < 3:
        return _with_rank_restored(g, x, squeezed, pool_size)
    del g.pool[pool_size:]
    return g.op("Transpose", squeezed, perm=g.shuffled(*range(x.rank - 1)))  # which the other branch's rank rules out


def squeeze_all(g, x):
    require(any(x.least(axis) == 1 for axis in range(x.rank)))
    pool_size = len(g.pool)
    return _with_rank_restored(g, x, g.op("Squeeze", x), pool_size)


def _trip_count(g, x, least):
    axis = g.between(0, x.rank - 1)
    if x.most(axis) <= 5 and g.chance(0.5):
        return _size_of(g, x, axis)
    return g.fed([np.int64(trips) for trips in g.open_dim(least, 4)]) if g.chance(0.4) else g.between(least, 4)


def _loop_body(g):
    """With its first two inputs: the number of the iteration, and the condition."""
    body = _nested(g)
    iteration = body.parameter([np.int64(0)] * len(g.scopes))
    return body, iteration, body.parameter([np.True_] * len(g.scopes))


def sum_of_rows(g, x):
    """The total starts as a scalar."""
    require(x.rank >= 2 and x.most(0) <= _MOST_STEPS and x.dtype == np.float32)
    body, iteration, goes_on = _loop_body(g)
    total = body.parameter([np.float32(0)] * len(g.scopes), has_rank=False)
    row = body.op("Gather", x, iteration)
    outputs = [body.op("Identity", goes_on), body.op("Add", total, _grown(body, row))]
    return g.op("Loop", _size_of(g, x, 0), np.True_, 0.0, body=body.graph(outputs))


def loop(g, x):
    """Its states may trade places or grow, and it may stop early or collect a value of each iteration."""
    collects = x.rank < 5 and g.chance(0.4)
    trips = _trip_count(g, x, least=int(collects))  # the shape of no rows is not specified
    starts = [x, *[g.partner(x, lambda x, y: x.shape == y.shape)] * g.chance(0.4)]
    body, iteration, goes_on = _loop_body(g)
    first, *others = (body.parameter(start.examples) for start in starts)
    grows = g.chance(0.2)
    if grows:
        body.pool = [y for y in body.pool if y.name != first.name]  # its example has the size of one iteration only
        row = _grown(body, x)
        state = body.op("Concat", first, row, axis=g.between(0, x.rank - 1))
    else:
        state = row = _grown(body, first)
    if g.chance(0.3):
        state = body.op("Add", state, elementwise.cast_like(body, iteration, x))
    states = [state, *(body.op("Identity", other) if grows else body.op("Sub", first, other) for other in others)]
    goes_on = body.op("Less", iteration, g.between(0, 2)) if g.chance(0.3) else body.op("Identity", goes_on)
    outputs = [*(states if grows else g.shuffled(*states)), *(body.op("Neg", row) for _ in range(collects))]
    results = g.op("Loop", trips, np.True_, *starts, results=len(outputs), body=body.graph([goes_on, *outputs]))
    return g.pick(results) if len(outputs) > 1 else results


def scan(g, x):
    require(x.rank >= 2)
    axis = g.pick(axis for axis in range(x.rank) if x.most(axis) <= _MOST_STEPS)
    start = g.op("ReduceMax", x, [axis], keepdims=0)
    body = _nested(g)
    state, row = (body.parameter(start.examples) for _ in range(2))
    state = body.op("Tanh", _grown(body, body.op("Add", body.op("Mul", state, 0.5), row)))
    attributes = {
        "body": body.graph([state, body.op("Mul", state, row)]),
        "num_scan_inputs": 1,
        "scan_input_axes": [axis],
        "scan_input_directions": [g.between(0, 1)],
        "scan_output_axes": [g.pick([0, axis])],
    }
    return g.pick(g.op("Scan", start, x, results=2, **attributes))


SHARE = 0.7
MOTIFS = {branch: 5, squeeze_if_one: 3, squeeze_all: 1, loop: 5, sum_of_rows: 1, scan: 2}

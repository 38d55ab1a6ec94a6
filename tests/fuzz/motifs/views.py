"""Moving elements about, which should cost nothing or move past a change of layout."""

import numpy as np

from tests.fuzz.draft import require
from tests.fuzz.motifs.sums import any_axis

_END = 2**63 - 1


def transpose(g, x):
    require(x.rank >= 2)
    channels_last = [0, *range(2, x.rank), 1]
    channels_first = [0, x.rank - 1, *range(1, x.rank - 1)]
    return g.op("Transpose", x, perm=g.pick([channels_last, channels_first, g.shuffled(*range(x.rank))]))


def _reshaped(g, x, first, last, middle):
    """Replaces the axes from `first` to `last`, with shape arithmetic if open dims follow."""
    after = range(last + 1, x.rank)
    if all(map(x.is_fixed, after)):
        return g.op("Reshape", x, [*[0] * first, *middle, *map(x.least, after)])
    return g.op("Reshape", x, g.op("Concat", [*[0] * first, *middle], g.op("Shape", x, start=last + 1), axis=0))


def merge_axes(g, x):
    first = g.between(0, x.rank - 2)
    return _reshaped(g, x, first, g.between(first + 1, x.rank - 1), [-1])


def _factor(g, x, axis):
    return g.pick(factor for factor in (2, 3, 4, 5, 8) if all(size % factor == 0 for size in x.dims[axis]))


def split_axis(g, x):
    axis = g.between(0, x.rank - 1)
    return _reshaped(g, x, axis, axis, g.shuffled(_factor(g, x, axis), -1))


def shuffle_channels(g, x):
    require(x.rank >= 2)
    grouped = _reshaped(g, x, 1, 1, [_factor(g, x, 1), -1])
    return g.op("Reshape", g.op("Transpose", grouped, perm=[0, 2, 1, *range(3, grouped.rank)]), g.op("Shape", x))


def unit_axis(g, x):
    ones = [axis for axis in range(x.rank) if x.most(axis) == 1]
    if ones and g.chance(0.6):
        return g.op("Squeeze", x, [g.pick(ones)])
    return g.op("Unsqueeze", x, [g.between(0, x.rank)])


def slice_(g, x):
    def bounds(axis):
        spare = min((x.least(axis) - 1) // 2, 3)
        start = g.between(0, spare)
        cut = g.between(0, spare)
        if g.chance(0.2):
            return -1 - start, cut - 1 if cut else -_END, axis, g.pick([-1, -1, -2])
        return start, g.pick([-cut or _END, start + g.between(1, 9)]), axis, g.pick([1, 1, 1, 2, 3])

    axes = g.shuffled(*range(x.rank))[: g.between(1, 2)]
    return g.op("Slice", x, *map(list, zip(*map(bounds, axes), strict=True)))


def pad(g, x):
    mode = g.pick(["constant", "constant", "constant", "reflect", "edge", "wrap"])
    axes = g.shuffled(*range(x.rank))[: g.between(1, 2)]
    most = [3 if mode in ("constant", "edge") else min(x.least(axis) - 1, 3) for axis in axes]
    pads = [g.between(0, limit) for limit in most * 2]
    if mode == "constant" and x.least(axes[0]) > 2 and g.chance(0.2):
        pads[0] = -1
    return g.op("Pad", x, pads, g.pick([None, -1.5]) if mode == "constant" else None, axes, mode=mode)


def concat(g, x):
    axis = g.between(0, x.rank - 1)

    def fits(x, y):
        return x.ndim == y.ndim and np.array_equal(np.delete(x.shape, axis), np.delete(y.shape, axis))

    parts = [x, *(g.partner(x, fits) for _ in range(g.between(1, 2)))]
    if g.chance(0.3):  # as a cache is
        parts[1] = g.random_input([*x.dims[:axis], g.open_dim(0, 5), *x.dims[axis + 1 :]], x.dtype)
    return g.op("Concat", *g.shuffled(*parts), axis=axis)


def split(g, x):
    axis = any_axis(g, x)
    require(x.least(axis) >= 2)
    if x.is_fixed(axis) and g.chance(0.5):
        first = g.between(1, x.least(axis) - 1)
        a, b = g.op("Split", x, [first, x.least(axis) - first], results=2, axis=axis)
    else:
        a, b = g.op("Split", x, results=2, axis=axis, num_outputs=2)
    if a.dims == b.dims and g.chance(0.6):
        return g.op("Mul", a, g.op("Sigmoid", b))
    return g.op("Concat", g.op("Neg", b), a, axis=axis) if g.chance(0.5) else g.pick([a, b])


def gather(g, x):
    axis = any_axis(g, x)
    shape = g.pick([(), (g.between(1, 12),), (g.between(1, 12),), (2, 3)])
    if g.chance(0.3):
        return g.op("Gather", x, g.fed([g.rng.integers(-size, size, shape) for size in x.dims[axis]]), axis=axis)
    return g.op("Gather", x, g.rng.integers(-x.least(axis), x.least(axis), shape), axis=axis)


def scatter(g, x):
    rows = g.rng.permutation(x.least(0))[:3]
    updates = g.op("Gather", g.partner(x, lambda x, y: x.shape == y.shape), rows[::-1])
    reductions = ["none", "add", "mul", "max"] if x.dtype == np.float32 else ["none"]  # all that onnxruntime has
    return g.op("ScatterND", x, rows[:, None], updates, reduction=g.pick(reductions))


def repeat(g, x):
    axis = g.between(0, x.rank - 1)
    counts = [g.between(2, 3) if each == axis else 1 for each in range(x.rank)]
    return g.op("Expand" if x.most(axis) == 1 else "Tile", x, counts)


def move_blocks(g, x):
    require(x.rank == 4 and x.dtype == np.float32)
    if all(size % 2 == 0 for size in (*x.dims[2], *x.dims[3])):
        return g.op("SpaceToDepth", x, blocksize=2)
    require(x.fixed(1) % 4 == 0)
    return g.op("DepthToSpace", x, blocksize=2, mode=g.pick(["DCR", "CRD"]))


def triangle(g, x):
    require(x.rank >= 2)
    return g.op("Trilu", x, g.between(-1, 1), upper=g.between(0, 1))


SHARE = 2.5
MOTIFS = {
    transpose: 12,
    merge_axes: 6,
    split_axis: 5,
    shuffle_channels: 2,
    unit_axis: 3,
    slice_: 8,
    pad: 6,
    concat: 8,
    split: 5,
    gather: 5,
    scatter: 1,
    repeat: 2,
    move_blocks: 3,
    triangle: 1,
}

"""From a seed to a valid graph and its inputs."""

import numpy as np

from tests.fuzz.case import Case, count, model_of, names_read
from tests.fuzz.draft import MOST_NODES, Dice, Draft
from tests.fuzz.motifs import control, elementwise, products, quantised, sums, views, windows
from tests.fuzz.stepwise import HALF, released

FEWEST_NODES = 5
_FAMILIES = (control, elementwise, products, quantised, sums, views, windows)
_USUAL_SIZE = 60_000


def _image(dice):
    longest = dice.pick([[40], [14, 20], [14, 20], [14, 20], [5, 6, 9]])
    channels = dice.pick([1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 33])
    return [dice.pick([1, 1, 2, 3]), channels, *(dice.between(3, most) for most in longest)], windows.MOTIFS


def _deep_image(dice):
    """With channels enough for Winograd's method."""
    return [dice.between(1, 2), dice.between(32, 41), dice.between(7, 19), dice.between(7, 19)], [windows.winograd]


def _large_image(dice):
    """With pixels enough that a widened one is computed in bands."""
    return [1, dice.between(3, 17), dice.between(53, 70), dice.between(53, 64)], [windows.bottleneck]


def _tokens(dice):
    batch = dice.pick([[], [1], [2], [3], [2, 3]])
    return [*batch, dice.between(2, 37), dice.pick([4, 6, 8, 12, 16, 20, 33, 48])], products.MOTIFS


def _long_axis(dice):
    length = dice.between(30_000, 200_000)
    few = dice.between(2, 5)
    return dice.pick([[1, few, length], [1, few, length // 300, 300], [length, few], [few, length]]), sums.MOTIFS


_THEMES = {_image: 46, _deep_image: 8, _large_image: 4, _tokens: 38, _long_axis: 4}
"""Each gives the first input's shape, and the motifs that suit it best."""

_NAMINGS = {
    lambda sizes: "n_" + "_".join(map(str, sizes)): 6,
    lambda sizes: None: 3,
    lambda sizes: "size": 1,
}


def generate(seed):
    dice = Dice(seed)
    theme = dice.weighted(_THEMES)
    shape, favourites = theme(dice)
    runs = dice.pick([1, 3])
    largest_size = max(_USUAL_SIZE, (40 if theme is _large_image else 3) * int(np.prod(shape)))
    g = Draft(dice.rng, runs, _motifs(dice, favourites), largest_size, _declaring(dice))
    dims = shape if runs == 1 else _opened(dice, shape, [0] if theme is _large_image else range(len(shape)))
    # A sum drifts most when its terms have one sign.
    tip = g.random_input(dims, HALF if dice.chance(0.04) else np.float32, mean=3 if theme is _long_axis else 0)
    wanted = min(dice.between(FEWEST_NODES, MOST_NODES) for _ in range(2))
    while count(g.nodes) < wanted:
        tip = g.grow(dice.pick(g.pool) if dice.chance(0.15) else tip)
    datasets = [{port.name: released(scope[port.name]) for port in g.inputs} for scope in g.scopes]
    return Case(model_of(g.graph(_outputs(g))), datasets)


def _declaring(dice):
    """A dim that differs between runs is open. Some graphs leave others open too."""
    name = dice.weighted(_NAMINGS)
    needlessly_open = dice.pick([0, 0, 0, 0, 0, 0.5])
    return lambda sizes: name(sizes) if len(set(sizes)) > 1 or dice.chance(needlessly_open) else sizes[0]


def _motifs(dice, favourites):
    """Each graph leaves some families out, so that the others meet more often."""
    weights = {}
    for family in _FAMILIES:
        emphasis = dice.pick([1, 2] if family is elementwise else [0, 0.5, 1, 2]) * family.SHARE
        weights |= {motif: emphasis * weight / sum(family.MOTIFS.values()) for motif, weight in family.MOTIFS.items()}
    return weights | {motif: 2 * weights[motif] + 3 / len(favourites) for motif in favourites}


def _opened(dice, shape, axes):
    """Some axes get a size for each of three runs. Most windows need more than 1, so that is mainly for the batch."""
    likely = [axis for axis in axes if dice.chance(0.6 if axis == 0 else 0.15 if axis == 1 and len(shape) > 3 else 0.4)]
    dims = list(shape)
    for axis in likely or [0]:
        least = 1 if axis == 0 or dice.chance(0.5) else max(shape[axis] // 2, 1)
        dims[axis] = tuple(dice.shuffled(max(shape[axis], 2), least, dice.between(least, max(shape[axis], 2))))
    return dims


def _outputs(g):
    """All that nothing reads, and now and then something that is read too."""
    read = names_read(g.nodes)
    shareable = {x.name for x in g.pool}
    names = [name for node in g.nodes for name in node.output]
    return [g.tensor(name) for name in names if name not in read or (name in shareable and g.chance(0.06))]

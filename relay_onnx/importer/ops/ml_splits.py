"""ONNX's seven kinds of split as the core's one, which asks whether a feature is greater than a threshold."""

import enum
import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from relay_onnx.core import ops
from relay_onnx.core.dtypes import FLOAT64, INT32, Array, DType


class Mode(enum.IntEnum):
    """By TreeEnsemble's codes."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Splits:
    """An element for each split. The branches are places, as `core/ops/trees.py` numbers them."""

    modes: Array
    features: Array
    values: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array
    members: Mapping[int, list[float]]
    """For the splits that test membership."""


def forest_of(splits: Splits, roots: Array, leaves: Array) -> ops.Forest:
    """For inputs of the leaves' dtype."""
    modes = splits.modes
    thresholds = _greatest_passing(splits.values, np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE)), leaves.dtype)
    is_swapped = np.isin(modes, (Mode.BRANCH_GT, Mode.BRANCH_GTE, Mode.BRANCH_NEQ))
    # Where every number takes one branch, that is the first.
    is_swapped = np.where(np.isnan(thresholds), (modes != Mode.BRANCH_GTE) | np.isnan(splits.values), is_swapped)
    is_swapped = np.where(modes >= Mode.BRANCH_EQ, modes == Mode.BRANCH_NEQ, is_swapped)
    branches = np.stack([splits.if_true, splits.if_false], 1)
    forest = ops.Forest(
        features=splits.features.astype(INT32),
        thresholds=np.where(np.isnan(thresholds), np.inf, thresholds),
        nan_is_greater=splits.nan_is_true == is_swapped,
        children=np.where(is_swapped[:, None], branches[:, ::-1], branches).astype(INT32),
        roots=roots.astype(INT32),
        leaves=leaves,
    )
    tests = np.flatnonzero(modes >= Mode.BRANCH_EQ).tolist()
    sets = {split: splits.members.get(split, [splits.values[split]]) for split in tests}
    return _with_searches(forest, _joined(forest, sets)) if sets else forest


def _greatest_passing(values: Array, is_strict: Array | bool, dtype: DType) -> Array:
    """The greatest number of the dtype that is at most each value, or strictly below it. NaN where there is none."""
    with np.errstate(over="ignore", under="ignore"):
        nearest = values.astype(dtype)
        fails = (nearest > values) | (is_strict & (nearest == values))
        below = np.where(nearest == -np.inf, np.nan, np.nextafter(nearest, dtype.type(-np.inf)))
    return np.where(fails, below, nearest)


def _joined(forest: ops.Forest, sets: dict[int, list[float]]) -> dict[int, list[float]]:
    """A chain of tests that all lead to one place, as LightGBM's categories are exported, becomes one test.

    Here a set's members take the first branch. This changes the forest's children in place.
    """
    children = forest.children
    parents = np.bincount(np.append(children, forest.roots))
    for split in np.concatenate(forest.levels()).tolist():
        while split in sets and (following := int(children[split, 1])) in sets and parents[following] == 1:
            if (forest.features[following], children[following, 0]) != (forest.features[split], children[split, 0]):
                break
            sets[split] = [*sets[split], *sets.pop(following)]
            children[split, 1] = children[following, 1]
            children[following, 1] = children[following, 0]  # nothing leads to it now, and it must add no depth
            forest.nan_is_greater[split] &= forest.nan_is_greater[following]
    return sets


def _with_searches(forest: ops.Forest, sets: Mapping[int, list[float]]) -> ops.Forest:
    """Each test of membership becomes a binary search among the numbers that bound its members."""
    dtype = forest.thresholds.dtype
    by_size = defaultdict(list)
    for split, members in sets.items():
        by_size[max(len(members), 1)].append(split)
    count = len(forest.features)
    added = sum(2 * size * len(splits) for size, splits in by_size.items())
    children, roots = (np.where(places < count, places, places + added) for places in (forest.children, forest.roots))
    tables = [(forest.features, forest.thresholds, forest.nan_is_greater, children)]
    for size, splits in by_size.items():
        values = np.sort(np.array([sets[split] or [np.nan] for split in splits], FLOAT64), 1)
        bounds = np.stack([_greatest_passing(values, is_strict, dtype) for is_strict in (True, False)], 2)
        bounds = np.where(np.isnan(values[..., None]), np.inf, bounds).reshape(len(splits), 2 * size)
        bounds = np.fmax.accumulate(bounds, 1)  # a repeated member has an empty range
        own = count + np.arange(bounds.size).reshape(bounds.shape)
        count += bounds.size
        # The ranges between the bounds lie outside and inside the set in turn. NaN is in a split of its own.
        inside, outside = children[splits].T
        ranges = np.where(np.arange(2 * size + 1) % 2, inside[:, None], outside[:, None])
        below = np.hstack([own, ranges])[:, _search(2 * size)]
        below = np.where(np.isnan(bounds)[..., None], below[..., 1:], below)  # every number is above these
        features = np.repeat(forest.features[splits], 2 * size)
        thresholds = np.where(np.isnan(bounds), np.inf, bounds).ravel()
        tables.append((features, thresholds, np.zeros(bounds.size, bool), below.reshape(-1, 2)))
        children[splits] = np.stack([own[:, size], np.where(forest.nan_is_greater[splits], outside, inside)], 1)
        forest.thresholds[splits] = np.inf
        forest.nan_is_greater[splits] = True
    features, thresholds, nan_is_greater, children = map(np.concatenate, zip(*tables, strict=True))
    return ops.Forest(features, thresholds, nan_is_greater, children.astype(INT32), roots, forest.leaves)


@functools.cache
def _search(count: int) -> Array:
    """The two children of each of so many sorted bounds. The ranges between the bounds are numbered after them."""
    children = np.empty((count, 2), INT32)

    def root(start: int, stop: int) -> int:
        if start == stop:
            return count + start
        middle = (start + stop) // 2
        children[middle] = root(start, middle), root(middle + 1, stop)
        return middle

    root(0, count)
    return children

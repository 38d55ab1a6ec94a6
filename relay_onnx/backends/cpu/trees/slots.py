"""How trees are stored. It is the same for every CPU.

The two children of a split lie in neighbouring slots, and the roots in the first ones. A slot holds three fields, which
from the lowest bit up are a column, a bound and the slot of the first child. A column names a feature and the side
that NaN takes, and gives each row a key: an unsigned integer that is ordered as the feature is. The bound is such that
adding the key to it carries into the child's field if the feature is above the threshold. So a step is two loads, an
addition and a shift, with no comparison.

A leaf is its own child, and has column 0, whose key is 0. Its bound is its value, or the number of its row of values.
"""

import math
from dataclasses import dataclass

import numpy as np

from relay_onnx.core import ops
from relay_onnx.core.dtypes import FLOAT32, INT32, UINT32, UINT64, Array, DType

CHAINS = 8
"""How many rows walk at once. A step waits 13 cycles for its loads, and x86 has registers for no more."""

_CHAINS_OF_ONE_ROW = 12
"""These walks share their keys, which frees registers, and wait longer, since each meets another tree."""

KINDS = 4

_MOST_STORED_KEYS = 1024
_KEYS_PER_STEP = 4
"""About so many keys are computed, as vectors, in the time that a step would need to compute its own."""

_STEPS_PER_MISPREDICTION = 4
_SMALL_TABLE = 1 << 13


@dataclass(frozen=True)
class Layout:
    groups: int
    trees: int
    width: int
    nan_sides: tuple[bool, ...]
    """The values that `nan_is_greater` takes."""
    column_bits: int
    is_wide: bool
    """The fields do not fit one word. So the bound has a second one, and is the threshold's key."""
    stored_keys: int
    """For each row: that of column 0, and then those of all the features for each of the sides.

    It is 0 if the features are too many for the steps that read them. Then each step computes its own key, and a column
    is the feature times `KINDS`, plus 1, plus the number of the side.
    """
    stops_early: bool
    """Some tree has leaves far below most of the others, so after its first steps a walk looks whether it is done."""
    work: int
    """About how many steps a row takes."""

    @property
    def bound_shift(self) -> int:
        return 0 if self.is_wide else self.column_bits

    @property
    def chains(self) -> int:
        """How many trees a row by itself walks at once."""
        return min(self.trees, _CHAINS_OF_ONE_ROW)

    @property
    def padded_trees(self) -> int:
        return self.trees + -self.trees % self.chains


def key_dtype(dtype: DType) -> DType:
    return UINT32 if dtype == FLOAT32 else UINT64


def key_offset(dtype: DType, nan_is_greater: bool) -> int:
    """Ordered by their bits, NaNs lie at both ends. Adding this, with overflow, moves them all to one."""
    nans = 2 ** np.finfo(dtype).nmant - 1
    return int(2 ** (8 * dtype.itemsize) - nans if nan_is_greater else nans)


def _keys(thresholds: Array, nan_is_greater: Array) -> Array:
    bits = np.where(thresholds == 0, 0, thresholds).view(key_dtype(thresholds.dtype))  # both zeros are at most -0.0
    sign = bits.dtype.type(1 << 8 * bits.itemsize - 1)
    offsets = np.array([key_offset(thresholds.dtype, side) for side in (False, True)], bits.dtype)
    return np.asarray(np.where(bits & sign, ~bits, bits | sign) + offsets[nan_is_greater.astype(INT32)])


def _first_steps(forest: ops.Forest) -> tuple[Array, bool]:
    """How far to walk each tree without looking, and whether that may fall short of a leaf."""
    places = len(forest.children) + len(forest.leaves)
    deepest = np.zeros(places, INT32)
    usual = np.zeros(places)
    log_paths = np.zeros(places)
    for level in reversed(forest.levels()):
        below = forest.children[level]
        deepest[level] = deepest[below].max(1) + 1
        log_paths[level] = np.logaddexp(*log_paths[below].T)
        usual[level] = (usual[below] * np.exp(log_paths[below] - log_paths[level, None])).sum(1) + 1
    deepest = deepest[forest.roots]
    # Paths are as long on average as `usual`, but training leaves few rows at the ends of the longest.
    usual = np.ceil(np.minimum(usual, 1.5 * log_paths / math.log(2))[forest.roots]).astype(INT32)
    is_uneven = deepest > usual + _STEPS_PER_MISPREDICTION
    return np.where(is_uneven, usual, deepest), bool(is_uneven.any())


def _layout(forest: ops.Forest, features: int, steps: int, stops_early: bool) -> Layout:
    groups, trees = forest.roots.shape
    nan_sides = tuple(np.unique(forest.nan_is_greater).tolist()) or (True,)
    keys = 1 + len(nan_sides) * features
    stores_keys = keys <= min(_MOST_STORED_KEYS, _KEYS_PER_STEP * steps)
    columns = keys if stores_keys else KINDS * features
    slot_bits = (groups * (trees + _CHAINS_OF_ONE_ROW) + forest.children.size).bit_length()
    # Whole bytes take no mask.
    fitting = [bits for bits in (8, 16, columns.bit_length()) if columns.bit_length() <= bits <= 32 - slot_bits]
    is_wide = forest.thresholds.dtype != FLOAT32 or not fitting
    return Layout(
        groups=groups,
        trees=trees,
        width=forest.leaves.shape[1],
        nan_sides=nan_sides,
        column_bits=32 if is_wide else fitting[0],
        is_wide=is_wide,
        stored_keys=keys if stores_keys else 0,
        stops_early=stops_early,
        work=1 << (steps + forest.roots.size * forest.leaves.shape[1]).bit_length(),
    )


def _rounded_up(table: Array) -> Array:
    """Some exporters write a node for each tree. With tables of one size, those share a kernel."""
    length = max(1 << (table.size - 1).bit_length(), 64) if table.size < _SMALL_TABLE else table.size
    return np.pad(table.ravel(), (0, length - table.size))


def pack(forest: ops.Forest, features: int, op: str) -> tuple[Layout, list[Array]]:
    """The tables are the slots, the first steps of each tree, and the leaves' rows of values."""
    steps, stops_early = _first_steps(forest)
    layout = _layout(forest, features, int(steps.sum()), stops_early)
    dtype = forest.leaves.dtype
    splits = len(forest.children)
    leaves = np.vstack([forest.leaves, np.full((1, layout.width), ops.identity_element(op, dtype), dtype)])
    padding = ((0, 0), (0, layout.padded_trees - layout.trees))
    roots = np.pad(forest.roots, padding, constant_values=splits + len(leaves) - 1)

    if layout.width == 1:
        payloads = leaves[:, 0].view(key_dtype(dtype))
        leaves = leaves[:0]
    else:  # most leaves of a forest are pure, so that few rows differ
        rows, payloads = np.unique(leaves.view(f"V{leaves[0].nbytes}")[:, 0], return_inverse=True)
        leaves = rows.view(dtype)
    keys = _keys(forest.thresholds, forest.nan_is_greater)
    side = np.searchsorted(layout.nan_sides, forest.nan_is_greater)
    columns = 1 + (side * features + forest.features if layout.stored_keys else KINDS * forest.features + side)

    places = np.append(roots, forest.children)
    columns = np.append(columns, np.zeros(len(payloads), INT32))[places].astype(UINT64)
    bounds = np.append((keys if layout.is_wide else ~keys).astype(UINT64), payloads.astype(UINT64))[places]
    children = np.where(places < splits, roots.size + 2 * places.astype(np.int64), np.arange(len(places))).astype(
        UINT64
    )
    if layout.is_wide:
        slots = np.stack([children << 32 | columns, bounds], 1)
    else:
        slots = (children << 32 | bounds) << layout.column_bits | columns
    return layout, [_rounded_up(table) for table in (slots, np.pad(steps, padding), leaves)]

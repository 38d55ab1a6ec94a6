"""Ensembles of decision trees.

A place in a tree is a number: that of a split, or the number of splits plus that of a leaf. Several splits may lead to
one place, but no path leads in a circle.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relay_onnx.core.dtypes import FLOAT64, INT32, Array
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.elementwise import isnan, where
from relay_onnx.core.ops.indexing import index
from relay_onnx.core.ops.loops import scan
from relay_onnx.core.ops.reductions import reduce
from relay_onnx.core.ops.shape import broadcast_to, constant, iota, take
from relay_onnx.core.primitive import composite
from relay_onnx.errors import ModelError, UnsupportedError

MAX_TREE_DEPTH = 50_000


class Forest(NamedTuple):
    """The tables of a `tree_ensemble`."""

    features: Array
    """int32[splits]: the column that each split reads."""
    thresholds: Array
    """[splits], of the input's dtype and never NaN. What is greater goes to the second child."""
    nan_is_greater: Array
    """bool[splits]."""
    children: Array
    """int32[splits, 2]."""
    roots: Array
    """int32[groups, trees]. The trees of a group are combined."""
    leaves: Array
    """[leaves, width], of the input's dtype. Each group gives `width` columns of the result."""

    @staticmethod
    def of(tables: Sequence[Value]) -> "Forest | None":
        """None unless they are constant."""
        arrays = [table.const for table in tables if table.const is not None]
        return Forest(*arrays) if len(arrays) == len(tables) else None

    def levels(self) -> list[Array]:
        """The splits, in groups that each come before those that hold their children."""
        count = len(self.children)
        parents = np.bincount(self.children.ravel(), minlength=count)[:count]
        levels = [np.flatnonzero(parents == 0)]
        while levels[-1].size:
            if len(levels) > MAX_TREE_DEPTH:
                raise UnsupportedError(f"a tree is more than {MAX_TREE_DEPTH:,} splits deep")
            below = self.children[levels[-1]]
            splits, times = np.unique(below[below < count], return_counts=True)
            parents[splits] -= times
            levels.append(splits[parents[splits] == 0])
        if parents.any():
            raise ModelError("a path through a tree leads in a circle")
        return levels[:-1]

    def apply(self, x: Value, op: str = "sum") -> Value:
        return tree_ensemble(x, *map(constant, self), op=op, depth=len(self.levels()))


def _ensemble_type(x: Value, *tables: Value, op: str, depth: int) -> TensorType:
    *_, roots, leaves = tables
    return TensorType((x.shape[0], roots.shape[0] * leaves.shape[1]), x.dtype)


@composite(_ensemble_type)
def tree_ensemble(x: Value, *tables: Value, op: str, depth: int) -> Value:
    """The sum, min or max of the leaves that each row of a matrix reaches, in at most `depth` steps."""
    features, thresholds, nan_is_greater, children, roots, leaves = tables
    rows = x.shape[0]
    groups, trees = roots.shape
    splits = features.size

    def descend(_: Value, places: Value) -> tuple[list[Value], list[Value]]:
        read = index(x, [iota(rows, 0, 2), take(features, places)])
        is_greater = (read > take(thresholds, places)) | (isnan(read) & take(nan_is_greater, places))
        below = take(children.reshape(children.size), 2 * places + is_greater.astype(INT32))
        return [where(places < splits, below, places)], []

    (places,), _ = scan([broadcast_to(roots.reshape(roots.size), (rows, roots.size))], depth, descend)
    reached = take(leaves, places - splits).reshape(rows, groups, trees, leaves.shape[1])
    # Equal votes must give equal sums, in whatever order a device adds them.
    combined = reduce(op, reached.astype(FLOAT64), 2).astype(x.dtype)
    return combined.reshape(rows, groups * leaves.shape[1])

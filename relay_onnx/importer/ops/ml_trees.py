"""The three tree operators of ai.onnx.ml."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relay_onnx.core import Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT64, Array
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.ml_scores import (
    ML,
    TRANSFORMS,
    as_rows,
    both_classes,
    class_labels,
    top_class,
    transformed,
)
from relay_onnx.importer.ops.ml_splits import Mode, Splits, forest_of
from relay_onnx.importer.registry import converter

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""In the order of TreeEnsemble's codes."""

_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_LEAF = -1
_MOST_TARGETS = 1 << 20
_MOST_LEAF_VALUES = 1 << 30


class _Attributes:
    """The many lists of a tree operator, any of which may be a tensor whose name ends in `_as_tensor`."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._unread = {name: value for name, value in given.items() if not name.startswith("nodes_hitrates")}

    def array(self, name: str, dtype: Any, count: int | None = None, *, default: Any = None) -> Array:
        forms = (self._unread.pop(name + suffix, ()) for suffix in ("", "_as_tensor"))
        given = [array for form in forms if (array := np.asarray(form, dtype).ravel()).size]
        if len(given) > 1:
            raise ModelError(f"{name} is given both as a list and as a tensor")
        if not given and default is not None:
            return np.full(count or 0, default, dtype)
        array = given[0] if given else np.zeros(0, dtype)
        if count not in (None, len(array)):
            raise ModelError(f"{name} must have {count} elements, but has {len(array)}")
        return array

    def require_all_read(self) -> None:
        if self._unread:
            raise ModelError(f"unknown attribute {min(self._unread)!r}")


@dataclass(frozen=True)
class _Trees:
    splits: Splits
    roots: Array
    leaf_count: int
    voters: Array
    """For each vote, its leaf."""
    targets: Array
    weights: Array


def _require_below(numbers: Array, limit: int, what: str) -> None:
    wrong = numbers[(numbers < 0) | (numbers >= limit)]
    if wrong.size:
        raise ModelError(f"{what} must be between 0 and {limit - 1}, but one is {wrong[0]}")


def _numbered_trees(attributes: _Attributes, votes: str) -> _Trees:
    """As the classifier and the regressor have them: nodes go by their tree's id and their own, and a root is first."""
    tree_ids = attributes.array("nodes_treeids", INT64)
    count = len(tree_ids)
    if not count:
        raise ModelError("there are no trees")
    node_ids = attributes.array("nodes_nodeids", INT64, count)
    _require_below(np.append(tree_ids, node_ids), 2**31, "the ids of trees and nodes")
    keys, order = np.unique(tree_ids << 32 | node_ids, return_index=True)
    if len(keys) < count:
        raise ModelError("two nodes of a tree have one id")

    def find(trees: Array, nodes: Array, name: str) -> Array:
        found = order[np.minimum(np.searchsorted(keys, trees << 32 | nodes), count - 1)]
        for wrong in np.flatnonzero((tree_ids[found] != trees) | (node_ids[found] != nodes))[:1]:
            raise ModelError(f"{name} names the node {nodes[wrong]} of tree {trees[wrong]}, which does not exist")
        return np.asarray(found)

    names = attributes.array("nodes_modes", object, count).tolist()
    codes = {"LEAF": _LEAF} | {mode.name: mode.value for mode in Mode if mode is not Mode.BRANCH_MEMBER}
    for name in set(names):
        one_of(name, "each of nodes_modes", *codes)
    modes = np.array([codes[name] for name in names])
    is_split = modes != _LEAF
    split_count = int(is_split.sum())
    places = np.where(is_split, is_split.cumsum(), split_count + (~is_split).cumsum()) - 1

    def branch(name: str) -> Array:
        return np.asarray(places[find(tree_ids[is_split], attributes.array(name, INT64, count)[is_split], name)])

    splits = Splits(
        modes=modes[is_split],
        features=attributes.array("nodes_featureids", INT64, count)[is_split],
        values=attributes.array("nodes_values", FLOAT64, count)[is_split],
        if_true=branch("nodes_truenodeids"),
        if_false=branch("nodes_falsenodeids"),
        nan_is_true=attributes.array("nodes_missing_value_tracks_true", bool, count, default=False)[is_split],
        members={},
    )
    voting_trees = attributes.array(f"{votes}_treeids", INT64)
    voting_nodes = attributes.array(f"{votes}_nodeids", INT64, len(voting_trees))
    voters = places[find(voting_trees, voting_nodes, f"{votes}_nodeids")] - split_count
    counts = voters >= 0  # old exporters give splits votes too
    return _Trees(
        splits,
        roots=places[np.sort(np.unique(tree_ids, return_index=True)[1])],
        leaf_count=count - split_count,
        voters=voters[counts],
        targets=attributes.array(f"{votes}_ids", INT64, len(voters))[counts],
        weights=attributes.array(f"{votes}_weights", FLOAT64, len(voters))[counts],
    )


def _indexed_trees(attributes: _Attributes) -> _Trees:
    """As TreeEnsemble has them: splits and leaves go by their positions, and a leaf has one vote."""
    modes = attributes.array("nodes_modes", INT64)
    count = len(modes)
    _require_below(modes, len(Mode), "nodes_modes")
    targets = attributes.array("leaf_targetids", INT64)
    roots = attributes.array("tree_roots", INT64)
    if not roots.size:
        raise ModelError("there are no trees")
    _require_below(roots, count, "tree_roots")

    def branch(side: str) -> Array:
        positions = attributes.array(f"nodes_{side}nodeids", INT64, count)
        is_leaf = attributes.array(f"nodes_{side}leafs", bool, count)
        _require_below(positions[is_leaf], len(targets), f"the leaves in nodes_{side}nodeids")
        _require_below(positions[~is_leaf], count, f"the splits in nodes_{side}nodeids")
        return np.asarray(positions + count * is_leaf)

    tests = np.flatnonzero(modes == Mode.BRANCH_MEMBER).tolist()
    values = attributes.array("membership_values", FLOAT64)
    sets = [part[~np.isnan(part)].tolist() for part in np.split(values, np.flatnonzero(np.isnan(values[:-1])) + 1)]
    if tests and (len(sets) != len(tests) or not values.size):
        raise ModelError(f"membership_values must hold {len(tests)} sets, each ended by NaN")
    splits = Splits(
        modes=modes,
        features=attributes.array("nodes_featureids", INT64, count),
        values=attributes.array("nodes_splits", FLOAT64, count),
        if_true=branch("true"),
        if_false=branch("false"),
        nan_is_true=attributes.array("nodes_missing_value_tracks_true", bool, count, default=False),
        members=dict(zip(tests, sets, strict=False)),
    )
    weights = attributes.array("leaf_weights", FLOAT64, len(targets))
    return _Trees(splits, roots, len(targets), np.arange(len(targets)), targets, weights)


def _aggregated(x: Value, trees: _Trees, count: int, aggregate: str) -> Value:
    """For each of `count` targets. One that gets no vote is 0."""
    x = as_rows(x)
    _require_below(trees.targets, count, "the targets of the votes")
    _require_below(trees.splits.features, 2**31, "nodes_featureids")
    needed = int(trees.splits.features.max(initial=-1)) + 1
    ops.require(dims.less(needed - 1, x.shape[1]), f"the trees read {needed} features, but the input has ", x.shape[1])
    x = x if isinstance(x.shape[1], int) else ops.window(x, 1, 0, needed)

    op = aggregate.lower() if aggregate in ("MIN", "MAX") else "sum"
    nothing = ops.identity_element(op, x.dtype)
    forest = forest_of(trees.splits, trees.roots[None], np.zeros((0, 1), x.dtype))
    roots = _grouped_by_target(forest, trees, count)
    width = count if roots is None else 1
    if (trees.leaf_count + 1) * width > _MOST_LEAF_VALUES:
        raise UnsupportedError(f"{trees.leaf_count:,} leaves by {width:,} targets is over {_MOST_LEAF_VALUES:,} values")
    leaves = np.full((trees.leaf_count + (roots is not None), width), nothing, x.dtype)
    with np.errstate(all="ignore"):
        _COMBINERS[op].at(leaves.ravel(), trees.voters * width + trees.targets % width, trees.weights.astype(x.dtype))
    scores = forest._replace(roots=forest.roots if roots is None else roots, leaves=leaves).apply(x, op)
    if op != "sum":
        return ops.where(ops.equal(scores, nothing), 0, scores)
    return scores / len(trees.roots) if aggregate == "AVERAGE" else scores


def _grouped_by_target(forest: ops.Forest, trees: _Trees, count: int) -> Array | None:
    """The roots of each target's trees, if each tree votes for one of several targets, as boosted trees do.

    A leaf after the last one fills up the groups.
    """
    if count == 1:
        return None
    splits = len(forest.children)
    least = np.full(splits + trees.leaf_count, count - 1)
    greatest = np.zeros_like(least)
    np.minimum.at(least, splits + trees.voters, trees.targets)
    np.maximum.at(greatest, splits + trees.voters, trees.targets)
    for level in reversed(forest.levels()):
        least[level] = least[forest.children[level]].min(1)
        greatest[level] = greatest[forest.children[level]].max(1)
    (roots,) = forest.roots
    owners = least[roots]
    sizes = np.bincount(owners, minlength=count)
    if (greatest[roots] > owners).any() or count * sizes.max() > 2 * len(roots):
        return None
    groups = np.full((count, sizes.max()), len(least), roots.dtype)
    groups[np.arange(sizes.max()) < sizes[:, None]] = roots[np.argsort(owners, kind="stable")]
    return groups


def _target_count(n_targets: int | None, trees: _Trees) -> int:
    count = int(trees.targets.max(initial=0)) + 1 if n_targets is None else n_targets
    if not 0 < count <= _MOST_TARGETS:
        raise ModelError(f"n_targets must be between 1 and {_MOST_TARGETS:,}, but is {count}")
    return count


def _without_repeated_votes(trees: _Trees) -> _Trees:
    """skl2onnx finds a leaf's number with a tree that repeats it for each class, which onnxruntime counts once."""
    is_new = np.ones(len(trees.voters), bool)
    is_new[1:] = (trees.voters[1:] != trees.voters[:-1]) | (trees.weights[1:] != trees.weights[:-1])
    return replace(trees, voters=trees.voters[is_new], targets=trees.targets[is_new], weights=trees.weights[is_new])


def _with_base(scores: Value, base_values: Array) -> Value:
    if len(base_values) not in (0, 1, scores.shape[1]):
        raise ModelError(f"there are {len(base_values)} base values for {scores.shape[1]} scores")
    return scores + base_values if base_values.size else scores


@converter("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Value, *, aggregate_function: int, post_transform: int, n_targets: int | None = None, **lists: Any
) -> Value:
    _require_below(np.array([aggregate_function]), len(_AGGREGATES), "the codes of aggregate_function")
    _require_below(np.array([post_transform]), len(TRANSFORMS), "the codes of post_transform")
    attributes = _Attributes(lists)
    trees = _indexed_trees(attributes)
    attributes.require_all_read()
    scores = _aggregated(x, trees, _target_count(n_targets, trees), _AGGREGATES[aggregate_function])
    return transformed(scores, TRANSFORMS[post_transform])


@converter("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    x: Value,
    *,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    n_targets: int | None = None,
    **lists: Any,
) -> Value:
    attributes = _Attributes(lists)
    trees = _numbered_trees(attributes, "target")
    base_values = attributes.array("base_values", FLOAT64)
    attributes.require_all_read()
    aggregate = one_of(aggregate_function, "aggregate_function", *_AGGREGATES)
    count = _target_count(n_targets, trees)
    trees = _without_repeated_votes(trees) if count == 1 else trees
    scores = _aggregated(x, trees, count, aggregate)
    return transformed(_with_base(scores, base_values).astype(FLOAT32), post_transform)


@converter("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> tuple[Value, Value]:
    """If all the votes are for one of two classes, they are the second class's score, whichever they name.

    That is a probability if no vote is negative and nothing transforms it, and otherwise a margin. As in onnxruntime,
    the first class gets the opposite score if the votes name it, and otherwise 0.
    """
    labels = class_labels(classlabels_int64s, classlabels_strings)
    classes = len(classlabels_int64s or classlabels_strings)
    attributes = _Attributes(lists)
    trees = _numbered_trees(attributes, "class")
    base_values = attributes.array("base_values", FLOAT64)
    attributes.require_all_read()
    _require_below(trees.targets, classes, "class_ids")
    if classes != 2 or len(voted := np.unique(trees.targets)) != 1:
        scores = _with_base(_aggregated(x, trees, classes, "SUM"), base_values)
        return ops.take(labels, top_class(scores)), transformed(scores.astype(FLOAT32), post_transform)
    own_base = base_values[voted] if len(base_values) == 2 else base_values
    score = _with_base(_aggregated(x, replace(trees, targets=np.zeros_like(trees.targets)), 1, "SUM"), own_base)
    is_probability = post_transform in ("NONE", "PROBIT") and bool((trees.weights >= 0).all())
    label = ops.take(labels, score[:, 0] > (0.5 if is_probability else 0))
    if voted[0] == 1:
        return label, transformed(ops.pad(score.astype(FLOAT32), [(1, 0)]), post_transform)
    return label, both_classes(score.astype(FLOAT32), post_transform, is_probability=is_probability)

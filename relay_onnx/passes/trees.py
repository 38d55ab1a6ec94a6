"""Making one ensemble of trees that an exporter has written one by one.

An isolation forest arrives as a node for each tree, some arithmetic on the leaf that it finds, and a sum. Whatever is
computed from one tree's result alone can be computed for each leaf beforehand.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relay_onnx.core import Graph, Node, Value, dims, ops
from relay_onnx.core.dtypes import INT32, Array
from relay_onnx.core.primitive import folding_everything, tracing
from relay_onnx.core.rewrite import rewrite, use_counts


class _ByLeaf(NamedTuple):
    """A value whose row depends only on the leaf that the same row of `x` reaches in one tree."""

    x: Value
    tree: ops.Forest
    rows: Array
    """One for each leaf."""


def merge_trees(graph: Graph) -> Graph:
    if sum(node.op is ops.tree_ensemble for node in graph.walk()) < 2:
        return graph
    uses = use_counts(graph)
    by_leaf: dict[Value, _ByLeaf] = {}
    sums: dict[Value, list[_ByLeaf]] = {}
    for node in graph.walk():
        if found := _single_tree(node) or _tabulated(node, by_leaf):
            by_leaf[node.output] = found
        elif node.op.name == "add":
            first, second = (sums.get(x, [by_leaf[x]] if x in by_leaf else []) for x in node.inputs)
            if first and second and _can_merge(node, first[0].x, second[0].x):
                sums[node.output] = first + second
                for x in node.inputs:
                    if uses[x] == 1:
                        sums.pop(x, None)
    if not sums:
        return graph

    renewed: dict[Value, Value] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        renewed.update(zip(node.inputs, inputs, strict=True))
        if node.op.name != "add" or node.output not in sums:
            return None
        terms = sums[node.output]
        return _merged(terms).apply(renewed[terms[0].x])

    return rewrite(graph, rule)


def _single_tree(node: Node) -> _ByLeaf | None:
    tree = ops.Forest.of(node.inputs[1:]) if node.op is ops.tree_ensemble else None
    if tree is None or tree.roots.size != 1:
        return None
    x = node.inputs[0]
    if (take := x.made_by("take")) and take.params["axis"] == 1:
        source, columns = take.inputs
        if columns.const is not None and source.rank == 2 and isinstance(width := source.shape[1], int):
            features = columns.const[tree.features].clip(0, width - 1).astype(INT32)
            return _ByLeaf(source, tree._replace(features=features), tree.leaves)
    return _ByLeaf(x, tree, tree.leaves)


def _tabulated(node: Node, by_leaf: dict[Value, _ByLeaf]) -> _ByLeaf | None:
    varying = [x for x in node.inputs if x.const is None]
    sources = [by_leaf[x] for x in varying if x in by_leaf]
    if not sources or len(sources) < len(varying) or any(source.tree is not sources[0].tree for source in sources):
        return None
    if not _keeps_rows_apart(node, varying):
        return None
    operands = [ops.constant(by_leaf[x].rows) if x in by_leaf else x for x in node.inputs]
    params = {"shape": (len(sources[0].rows), *node.output.shape[1:])} if node.op is ops.RESHAPE else node.params
    with tracing(), folding_everything():
        rows = node.op(*operands, **params).const
    return None if rows is None else sources[0]._replace(rows=rows)


def _keeps_rows_apart(node: Node, varying: Sequence[Value]) -> bool:
    if not (node.op.is_elementwise or node.op in (ops.RESHAPE, ops.TAKE)):
        return False
    shape = node.output.shape
    if shape[:1] != varying[0].shape[:1] or not dims.is_static(shape[1:]):
        return False
    if node.op is ops.TAKE:
        return node.inputs[0].const is not None and node.params["axis"] == 0
    has_rows = [x.rank == len(shape) and (x in varying or x.shape[0] != 1) for x in node.inputs]
    return node.op is ops.RESHAPE or has_rows == [x in varying for x in node.inputs]


def _can_merge(add: Node, x: Value, other_x: Value) -> bool:
    return x is other_x and add.output.dtype == x.dtype and all(term.type == add.output.type for term in add.inputs)


def _merged(terms: Sequence[_ByLeaf]) -> ops.Forest:
    trees = [term.tree for term in terms]
    first_splits = np.cumsum([0, *(len(tree.features) for tree in trees)])
    first_leaves = first_splits[-1] + np.cumsum([0, *(len(tree.leaves) for tree in trees)])

    def renumbered(number: int, places: Array) -> Array:
        splits = len(trees[number].features)
        shifts = np.where(places < splits, first_splits[number], first_leaves[number] - splits)
        return np.asarray(places + shifts, INT32)

    return ops.Forest(
        features=np.concatenate([tree.features for tree in trees]),
        thresholds=np.concatenate([tree.thresholds for tree in trees]),
        nan_is_greater=np.concatenate([tree.nan_is_greater for tree in trees]),
        children=np.concatenate([renumbered(number, tree.children) for number, tree in enumerate(trees)]),
        roots=np.hstack([renumbered(number, tree.roots) for number, tree in enumerate(trees)]),
        leaves=np.concatenate([term.rows.reshape(len(term.rows), -1) for term in terms]),
    )

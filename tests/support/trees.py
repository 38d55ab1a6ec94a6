"""Seeded trees as the attributes of ONNX's operators, and what the specification says that they give."""

import operator

import numpy as np
import onnx
from onnx import helper, numpy_helper

COMPARISONS = {
    "BRANCH_LEQ": operator.le,
    "BRANCH_LT": operator.lt,
    "BRANCH_GTE": operator.ge,
    "BRANCH_GT": operator.gt,
    "BRANCH_EQ": operator.eq,
    "BRANCH_NEQ": operator.ne,
}
MODES = [*COMPARISONS, "BRANCH_MEMBER"]
STEPS = np.arange(-4, 5) / 2
"""So few values that a feature often equals a threshold."""


def ml_model(inputs, nodes, version=3):
    """`inputs` maps a name to a dtype and a shape. Each of the nodes' results is an output."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if not name.startswith("_")]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(helper.make_graph(nodes, "g", ports, outputs), opset_imports=opsets, ir_version=10)


def ml_node(op_type, inputs, outputs, **attributes):
    tensors = {name: numpy_helper.from_array(x) for name, x in attributes.items() if isinstance(x, np.ndarray)}
    return helper.make_node(op_type, inputs.split(), outputs.split(), domain="ai.onnx.ml", **attributes | tensors)


class Trees:
    """A split is a dict with two children, and a leaf is a list of targets and weights."""

    def __init__(self, count, depth, features, modes=("BRANCH_LEQ",), values=STEPS, votes=None, seed=0, bushy=0.7):
        """`votes` gives the targets of a leaf from its tree's number. `bushy` is the chance of a second split."""
        rng = np.random.default_rng(seed)

        def grow(tree, depth):
            if depth == 0:
                return [(int(target), float(rng.integers(-8, 9)) / 8) for target in (votes(tree) if votes else [0])]
            children = [grow(tree, depth - 1), grow(tree, (depth - 1) * (rng.random() < bushy))]
            return {
                "mode": str(rng.choice(modes)),
                "feature": int(rng.integers(features)),
                "value": float(rng.choice(values)),
                "members": [x for x in rng.choice(values, rng.integers(1, 6)).tolist() if x == x] or [0.0],
                "nan_is_true": int(rng.integers(2)),
                "children": children[:: rng.choice([1, -1])],
            }

        self.roots = [grow(tree, depth) for tree in range(count)]

    def scores(self, x, targets=1, combine=sum):
        scores = np.zeros((len(x), targets), np.result_type(x.dtype, np.float32))
        for row, result in zip(x.tolist(), scores, strict=True):
            votes = [vote for root in self.roots for vote in _leaf(root, row)]
            result[:] = [combine([w for target, w in votes if target == own] or [0]) for own in range(targets)]
        return scores

    def numbered(self, prefix="target", as_tensors=False):
        """For the regressor, or with the prefix "class" for the classifier."""
        nodes = []
        votes = []
        for tree, root in enumerate(self.roots):
            order = [root]
            for number, node in enumerate(order):
                if isinstance(node, list):
                    nodes.append((tree, number, 0, "LEAF", 0.0, 0, 0, 0))
                    votes += [(tree, number, *vote) for vote in node]
                else:
                    split = (node["feature"], node["mode"], node["value"], node["nan_is_true"])
                    nodes.append((tree, number, *split, len(order), len(order) + 1))
                    order += node["children"]
        names = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids"
        attributes = _columns("nodes", names, nodes) | _columns(prefix, "treeids nodeids ids weights", votes)
        for name in ("nodes_values", f"{prefix}_weights") if as_tensors else ():
            attributes[f"{name}_as_tensor"] = np.array(attributes.pop(name))
        return attributes

    def indexed(self, dtype):
        """For TreeEnsemble, where a leaf has one vote."""
        order = list(self.roots)
        leaves = []
        nodes = []
        for node in order:
            branches = []
            for child in node["children"]:
                is_leaf = isinstance(child, list)
                branches += [len(leaves if is_leaf else order), int(is_leaf)]
                (leaves if is_leaf else order).append(child[0] if is_leaf else child)
            nodes.append((node["feature"], MODES.index(node["mode"]), node["value"], node["nan_is_true"], *branches))
        names = "featureids modes splits missing_value_tracks_true truenodeids trueleafs falsenodeids falseleafs"
        attributes = _columns("nodes", names, nodes) | _columns("leaf", "targetids weights", leaves)
        if members := [x for node in order if node["mode"] == "BRANCH_MEMBER" for x in (*node["members"], np.nan)]:
            attributes["membership_values"] = np.array(members, dtype)
        for name, kind in (("nodes_modes", np.uint8), ("nodes_splits", dtype), ("leaf_weights", dtype)):
            attributes[name] = np.array(attributes[name], kind)
        return attributes | {"tree_roots": list(range(len(self.roots)))}


def _columns(prefix, names, rows):
    columns = zip(names.split(), zip(*rows, strict=True), strict=True)
    return {f"{prefix}_{name}": list(column) for name, column in columns}


def _leaf(node, row):
    while isinstance(node, dict):
        x = row[node["feature"]]
        if x != x:
            holds = node["nan_is_true"]
        elif node["mode"] == "BRANCH_MEMBER":
            holds = x in node["members"]
        else:
            holds = COMPARISONS[node["mode"]](x, node["value"])
        node = node["children"][not holds]
    return node


def rows(count, features, dtype="float32", values=(*STEPS, np.nan)):
    return np.random.default_rng([count, features]).choice(values, (count, features)).astype(dtype)

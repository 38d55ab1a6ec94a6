import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper

from relay_onnx import InputError, ModelError, UnsupportedError
from relay_onnx.core import ops
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, oracle
from tests.support.trees import COMPARISONS, MODES, STEPS, Trees, ml_model, ml_node, rows

X = {"x": ("float32", ["n", 5])}
ORDERS = [mode for mode in COMPARISONS if mode != "BRANCH_NEQ"]
"""Those in which onnxruntime sends NaN where the specification does."""

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
SIDES = np.float32([[-1], [1]])


def regressor(trees, output="y", **attributes):
    return ml_node("TreeEnsembleRegressor", "x", output, **{"n_targets": 1} | trees.numbered() | attributes)


def stump(op_type="TreeEnsembleRegressor", weights=(0.25, 0.75), ids=(0, 0), **attributes):
    prefix, outputs = ("class", "label y") if "Classifier" in op_type else ("target", "y")
    votes = {"treeids": [0, 0], "nodeids": [1, 2], "ids": list(ids), "weights": list(weights)}
    attributes = STUMP | {f"{prefix}_{name}": value for name, value in votes.items()} | attributes
    return ml_model({"x": ("float32", ["n", "features"])}, [ml_node(op_type, "x", outputs, **attributes)])


def agrees(model, *inputs):
    assert_same(interpreter(model)(inputs), oracle(model, inputs))


def test_regressor():
    dense = Trees(5, 4, 5, ORDERS, votes=lambda _: [0, 2])
    nodes = [
        regressor(Trees(11, 5, 5, ORDERS), "a", base_values=[0.5]),
        regressor(
            dense, "b", n_targets=3, aggregate_function="MIN", post_transform="SOFTMAX_ZERO", base_values=[0, 0, 9.0]
        ),
    ]
    cross_check(ml_model(X, nodes), *([rows(count, 5)] for count in (1, 8, 203)))


def test_classifier():
    boosted = Trees(8, 3, 5, votes=lambda tree: [tree % 3]).numbered("class")
    binary = Trees(3, 3, 5).numbered("class")
    nodes = [
        ml_node(
            "TreeEnsembleClassifier",
            "x",
            "a p",
            classlabels_strings=["x", "ÿ", ""],
            post_transform="SOFTMAX",
            **boosted,
        ),
        ml_node("TreeEnsembleClassifier", "x", "b q", classlabels_int64s=[7, -2], post_transform="LOGISTIC", **binary),
    ]
    cross_check(ml_model(X, nodes), [rows(1, 5)], [rows(50, 5)])


def test_tree_ensemble_with_every_mode():
    """NaN goes where its node says. onnxruntime takes it to differ from everything, whatever the node says."""
    trees = Trees(9, 4, 5, MODES, votes=lambda tree: [tree % 2])
    node = ml_node("TreeEnsemble", "x", "y", n_targets=2, aggregate_function=3, **trees.indexed("float64"))
    datasets = [[rows(count, 5, "float64")] for count in (0, 3, 100)]
    expected = [[trees.scores(x, 2, max)] for (x,) in datasets]
    cross_check(ml_model({"x": ("float64", ["n", 5])}, [node], 5), *datasets, expected=expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tree_ensemble_agrees_with_onnxruntime(dtype):
    targets = itertools.cycle([0, 1, 1, 2])
    trees = Trees(6, 4, 5, MODES, range(1, 6), lambda _: [next(targets)]).indexed(dtype)
    nodes = [ml_node("TreeEnsemble", "x", f"y{a}", n_targets=3, aggregate_function=a, **trees) for a in range(4)]
    agrees(ml_model({"x": (dtype, ["n", 5])}, nodes, 5), rows(40, 5, dtype, range(7)))


def test_the_codes_of_transforms():
    """onnxruntime takes 1 for LOGISTIC, where the specification has SOFTMAX."""
    trees = Trees(4, 3, 5, votes=lambda tree: [tree % 2])
    codes = {1: "SOFTMAX", 2: "LOGISTIC", 3: "SOFTMAX_ZERO", 4: "PROBIT"}
    attributes = trees.indexed("float32")
    by_code = [ml_node("TreeEnsemble", "x", codes[c], n_targets=2, post_transform=c, **attributes) for c in codes]
    by_name = [regressor(trees, name, n_targets=2, post_transform=name) for name in codes.values()]
    x = rows(20, 5)
    assert_same(interpreter(ml_model(X, by_code, 5))([x]), oracle(ml_model(X, by_name), [x]), atol=1e-4)


def test_float16():
    trees = Trees(3, 3, 5, MODES)
    node = ml_node("TreeEnsemble", "x", "y", n_targets=1, **trees.indexed("float16"))
    x = rows(20, 5, "float16")
    assert_same(
        interpreter(ml_model({"x": ("float16", ["n", 5])}, [node], 5))([x]), [trees.scores(x).astype("float16")]
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_thresholds_at_the_edges(dtype):
    """Thresholds of float64 lie between those of float32, and beyond them."""
    tiny = np.finfo(dtype).smallest_subnormal
    largest = np.finfo(dtype).max
    edges = [0.0, -0.0, tiny, -tiny, largest, -largest, np.inf, -np.inf, np.nan, 0.1, np.float32(0.1), 1e300, -1e300]
    trees = Trees(150, 2, 1, MODES, np.array(edges, "float64"))
    node = ml_node("TreeEnsemble", "x", "y", n_targets=1, **trees.indexed("float64"))
    with np.errstate(over="ignore"):
        x = np.array([*edges, -np.nan, 1, -1], dtype)[:, None]
    cross_check(ml_model({"x": (dtype, [len(x), 1])}, [node], 5), [x], expected=[[trees.scores(x)]])


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
def test_other_inputs_and_tensors(dtype):
    trees = Trees(4, 4, 5, list(COMPARISONS), STEPS + 1e-12 * (dtype == "float64"), lambda tree: [tree % 3])
    is_double = dtype == "float64"
    base = {"base_values_as_tensor": np.array([1.0, 2, 3])} if is_double else {"base_values": [1.0, 2, 3]}
    attributes = trees.numbered("class", as_tensors=is_double) | base
    node = ml_node("TreeEnsembleClassifier", "x", "label y", classlabels_int64s=[4, 5, 6], **attributes)
    agrees(ml_model({"x": (dtype, ["n", 5])}, [node]), rows(40, 5, dtype, STEPS))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_and_transforms(aggregate):
    """Some targets get no vote, and some two from one leaf."""
    kinds = [lambda _: [0, 1, 2], lambda tree: [tree % 3], lambda tree: [tree % 2], lambda tree: [0, 0, 2][: tree + 1]]
    transforms = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
    nodes = [
        regressor(
            Trees(4, 3, 5, ORDERS, votes=votes),
            f"{transform}{number}",
            n_targets=3,
            aggregate_function=aggregate,
            post_transform=transform,
            base_values=[0.3, 0.0, 0.0],
        )
        for (number, votes), transform in itertools.product(enumerate(kinds), transforms)
    ]
    agrees(ml_model(X, nodes), rows(30, 5))


def test_sloppy_trees():
    """Trees of one leaf, ids with gaps and in any order, and one row as a vector."""
    attributes = {
        "nodes_treeids": [7, 2, 2, 2],
        "nodes_nodeids": [0, 0, 9, 4],
        "nodes_featureids": [0, 1, 0, 0],
        "nodes_modes": ["LEAF", "BRANCH_GT", "LEAF", "LEAF"],
        "nodes_values": [0.0] * 4,
        "nodes_truenodeids": [0, 4, 0, 0],
        "nodes_falsenodeids": [0, 9, 0, 0],
        "target_treeids": [2, 7, 2, 2],
        "target_nodeids": [4, 0, 9, 0],
        "target_ids": [0] * 4,
        "target_weights": [1.0, 10.0, 2.0, 100.0],
    }
    nodes = [ml_node("TreeEnsembleRegressor", "x", "a", **attributes), regressor(Trees(1, 0, 1), "b")]
    constant = Trees(1, 0, 1).scores(np.float32([[0]]))
    expected = [[np.float32([[11]]), constant], [np.float32([[12]]), constant]]
    cross_check(ml_model({"x": ("float32", [2])}, nodes), [np.float32([0, 1])], [np.float32([0, 0])], expected=expected)


@pytest.mark.parametrize(
    ("ids", "weights", "transform", "base"),
    [
        ((0, 0), (0.25, 0.75), "NONE", None),
        ((0, 0), (0.25, 0.4), "NONE", [0.2]),
        ((0, 0), (-0.3, 0.4), "NONE", None),
        ((0, 0), (-0.3, 0.4), "LOGISTIC", None),
        ((0, 0), (-0.3, 0.4), "LOGISTIC", [-0.5]),
        ((1, 1), (0.25, 0.75), "NONE", None),
        ((1, 1), (-0.3, 0.4), "LOGISTIC", None),
        ((1, 1), (-0.3, 0.4), "SOFTMAX", None),
    ],
)
def test_one_score_for_two_classes(ids, weights, transform, base):
    options = {"classlabels_int64s": [5, 7], "post_transform": transform, "base_values": base}
    agrees(stump("TreeEnsembleClassifier", weights, ids, **options), SIDES)


@pytest.mark.parametrize(
    ("options", "labels", "scores"),
    [
        ({"ids": (0, 1)}, [5, 7], [[0.25, 0], [0, 0.75]]),  # onnxruntime gives the label 1, which is neither
        ({"post_transform": "LOGISTIC"}, [7, 7], [[0.43782, 0.56218], [0.32082, 0.67918]]),  # it gives 5 for 56% on 7
        ({"weights": (-1.0, -1.0), "ids": (0, 1), "classlabels_int64s": [5, 6, 7]}, [6, 5], -np.eye(2, 3)),
    ],
)
def test_the_label_is_the_top_class_where_onnxruntime_differs(options, labels, scores):
    model = stump("TreeEnsembleClassifier", **{"classlabels_int64s": [5, 7]} | options)
    assert_same(interpreter(model)([SIDES]), [np.array(labels), np.float32(scores)], atol=1e-5)


def test_one_target_is_transformed_too():
    """onnxruntime ignores LOGISTIC there."""
    agrees(stump(n_targets=1, post_transform="PROBIT"), SIDES)
    (y,) = interpreter(stump(post_transform="LOGISTIC"))([SIDES])
    assert_same([y], [1 / (1 + np.exp(-np.float32([[0.25], [0.75]])))])


def test_two_votes_of_a_leaf_for_the_only_target():
    """onnxruntime counts only the first. skl2onnx relies on that for votes that are the same."""
    votes = {"target_treeids": [0] * 4, "target_nodeids": [1, 1, 2, 2]}
    model = stump(weights=(1.0, 1.0, 2.0, 3.0), ids=[0] * 4, n_targets=1, **votes)
    assert_same(interpreter(model)([SIDES]), [np.float32([[1], [5]])])


def test_a_target_without_votes_has_its_base_value():
    """onnxruntime leaves it out."""
    model = stump(n_targets=2, base_values=[1.0, 2.0])
    assert_same(interpreter(model)([SIDES]), [np.float32([[1.25, 2], [1.75, 2]])])


def test_a_chain_of_categories_is_one_search():
    count = 64
    attributes = {
        "nodes_treeids": [0] * (count + 2),
        "nodes_nodeids": list(range(count + 2)),
        "nodes_featureids": [0] * (count + 2),
        "nodes_modes": ["BRANCH_EQ"] * count + ["LEAF"] * 2,
        "nodes_values": [3.0 * (node % 60) for node in range(count + 2)],
        "nodes_truenodeids": [count + 1] * count + [0, 0],
        "nodes_falsenodeids": [*range(1, count + 1), 0, 0],
        "nodes_missing_value_tracks_true": [int(node == 9) for node in range(count + 2)],
        "target_nodeids": [count, count + 1],
    }
    model = stump(n_targets=1, **attributes)
    agrees(model, np.arange(-2, 200, 0.5, "float32")[:, None])
    assert interpreter(model)([np.float32([[np.nan]])]) == [0.75]  # onnxruntime heeds only the first node's flag
    (node,) = (node for node in import_model(model).graph.nodes if node.op is ops.tree_ensemble)
    assert node.params["depth"] < 10


def test_trees_that_are_summed_become_one_ensemble():
    nodes = []
    for tree in range(3):
        columns = numpy_helper.from_array(np.array([4, tree, 3]))
        nodes += [
            helper.make_node("Constant", [], [f"_columns{tree}"], value=columns),
            helper.make_node("Gather", ["x", f"_columns{tree}"], [f"_x{tree}"], axis=1),
            ml_node(
                "TreeEnsembleRegressor", f"_x{tree}", f"_a{tree}", n_targets=1, **Trees(1, 3, 3, seed=tree).numbered()
            ),
            ml_node("LabelEncoder", f"_a{tree}", f"_b{tree}", keys_floats=[0.5, -0.25], values_floats=[3.0, 4.0]),
            helper.make_node("Exp", [f"_a{tree}"], [f"_c{tree}"]),
            helper.make_node("Mul", [f"_b{tree}", f"_c{tree}"], [f"_d{tree}"]),
        ]
    model = ml_model(X, [*nodes, helper.make_node("Sum", ["_d0", "_d1", "_d2"], ["y"])])
    assert [node.op for node in import_model(model).graph.nodes] == [ops.tree_ensemble]
    agrees(model, rows(60, 5))

    others = [
        helper.make_node("Add", ["_d0", "_d1"], ["part"]),
        helper.make_node("Add", ["part", "_d2"], ["whole"]),
        helper.make_node("Mul", ["_d0", "_d1"], ["_product"]),
        helper.make_node("Add", ["_product", "_d2"], ["of_two_trees"]),
        helper.make_node("Transpose", ["_d0"], ["_across"]),
        helper.make_node("Add", ["_across", "_d1"], ["of_two_rows"]),
    ]
    agrees(ml_model(X, nodes + others), rows(60, 5))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"nodes_truenodeids": [5, 0, 0]}, "nodes_truenodeids names the node 5 of tree 0, which does not exist"),
        ({"nodes_falsenodeids": [0, 0, 0]}, "leads in a circle"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes of a tree have one id"),
        ({"nodes_values": [0.0]}, "nodes_values must have 3 elements, but has 1"),
        ({"nodes_values_as_tensor": np.zeros(3)}, "nodes_values is given both as a list and as a tensor"),
        ({"nodes_modes": ["BRANCH_ODD", "LEAF", "LEAF"]}, "BRANCH_ODD"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids must be between 0 and"),
        ({"target_ids": [0, 1], "n_targets": 1}, "the targets of the votes must be between 0 and 0, but one is 1"),
        ({"target_nodeids": [1, 3]}, "target_nodeids names the node 3"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 scores"),
        ({"n_targets": 2**40}, "n_targets must be between 1 and"),
        ({"node_values": [0.0]}, "unknown attribute 'node_values'"),
    ],
)
def test_malformed_trees(attributes, message):
    with pytest.raises(ModelError, match=message):
        interpreter(stump(**attributes))


def test_too_few_features():
    with pytest.raises(InputError, match="the trees read 3 features, but the input has 1"):
        interpreter(stump(nodes_featureids=[2, 0, 0]))([SIDES])


def test_too_deep_a_tree(monkeypatch):
    monkeypatch.setattr("relay_onnx.core.ops.trees.MAX_TREE_DEPTH", 3)
    interpreter(ml_model(X, [regressor(Trees(1, 3, 5))]))
    with pytest.raises(UnsupportedError, match="more than 3 splits deep"):
        interpreter(ml_model(X, [regressor(Trees(1, 4, 5))]))

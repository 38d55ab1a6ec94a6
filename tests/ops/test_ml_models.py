"""Linear models, support vector machines, and the operators that prepare their features."""

import itertools

import numpy as np
import pytest

from relay_onnx import ModelError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.graphs import graph, ints
from tests.support.trees import ml_model, ml_node

X = {"x": ("float32", ["n", 4])}
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def floats(count, seed=0):
    return (random(count, seed=seed) / 2).tolist()


def agrees(model, *inputs):
    assert_same(interpreter(model)(inputs), oracle(model, inputs), atol=1e-5)


def svc(outputs, counts, kernel="RBF", with_probabilities=False, **attributes):
    classes = len(counts)
    pairs = classes * (classes - 1) // 2
    if with_probabilities:
        attributes |= {"prob_a": [-2.0 - pair / 4 for pair in range(pairs)], "prob_b": floats(pairs, 4)}
    if "classlabels_strings" not in attributes:
        attributes["classlabels_ints"] = list(range(10, 10 + classes))
    return ml_node(
        "SVMClassifier",
        "x",
        outputs,
        vectors_per_class=counts,
        support_vectors=floats(4 * sum(counts), 1),
        coefficients=floats((classes - 1) * sum(counts), 2),
        rho=[rho / 4 for rho in floats(pairs, 3)],
        kernel_type=kernel,
        kernel_params=[0.25, 0.5, 3.0],
        **attributes,
    )


def svr(output, kernel="RBF", **attributes):
    vectors = {"n_supports": 21, "support_vectors": floats(84, 1), "coefficients": floats(21, 2)}
    options = {"rho": [0.1], "kernel_type": kernel, "kernel_params": [0.25, 0.5, 2.0]}
    return ml_node("SVMRegressor", "x", output, **vectors | options | attributes)


def test_linear_regressor():
    weights = "coefficients=[1.0, 2.0, -3.0, 0.5, 0.0, 1.0]"
    nodes = f"""
        a = ai.onnx.ml.LinearRegressor<{weights}, targets=2, intercepts=[1.0, -1.0]>(x)
        b = ai.onnx.ml.LinearRegressor<{weights}, targets=2, post_transform="SOFTMAX">(x)
        c = ai.onnx.ml.LinearRegressor<{weights}, targets=2, post_transform="LOGISTIC">(x)
        d = ai.onnx.ml.LinearRegressor<{weights}, targets=2, post_transform="SOFTMAX_ZERO">(x)
        e = ai.onnx.ml.LinearRegressor<coefficients=[0.0, 0.1, 0.0], intercepts=[0.5], post_transform="PROBIT">(x)"""
    x = np.float32([[1, -4, 2], [3, 3, 3], [2, 4.5, -1], [0, 0, 1]])
    cross_check(graph("float[n, 3] x", nodes, ai_onnx_ml=1), [x], atol=1e-5)
    model = graph("int64[6] x", f"y = ai.onnx.ml.LinearRegressor<{weights}>(x)", ai_onnx_ml=1)
    assert_same(interpreter(model)([np.arange(6)]), [np.array([[2.5]], "float32")])


def test_linear_classifier():
    three = {"coefficients": floats(12), "intercepts": floats(3), "classlabels_strings": ["a", "b", "ç"]}
    one = {"coefficients": floats(4), "intercepts": [0.1], "classlabels_ints": [3, -1]}
    nodes = [
        ml_node("LinearClassifier", "x", "a p", post_transform="SOFTMAX", **three),
        ml_node("LinearClassifier", "x", "b q", post_transform="LOGISTIC", **one),
    ]
    x = random(37, 4)
    x[3, 1] = np.nan
    cross_check(ml_model(X, nodes), [random(1, 4)], [x])
    for dtype in ("float32", "float64", "int32", "int64"):
        nodes = [ml_node("LinearClassifier", "x", f"a{t} p{t}", post_transform=t, **three) for t in TRANSFORMS]
        model = ml_model({"x": (dtype, ["n", 4])}, [*nodes, ml_node("LinearClassifier", "x", "b q", **one)])
        agrees(model, random(9, 4, dtype=dtype))


def test_support_vector_machines():
    nodes = [svc("a p", [5, 19, 2], with_probabilities=True, classlabels_strings=["u", "v", "w"]), svr("y")]
    cross_check(ml_model(X, nodes), [random(1, 4)], [random(37, 4)], atol=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kind_of_svm(kernel):
    variants = itertools.product([[3, 4], [4, 0, 2], [2, 3, 1, 4, 2]], [False, True], ["NONE", "LOGISTIC"])
    nodes = [
        svc(f"a{number} p{number}", counts, kernel, with_probabilities, post_transform=transform)
        for number, (counts, with_probabilities, transform) in enumerate(variants)
    ]
    agrees(ml_model(X, [*nodes, svr("y", kernel), svr("inside", kernel, one_class=1)]), random(20, 4))


def test_svms_without_support_vectors():
    common = {"rho": [0.3], "kernel_params": [0.0, 0.0, 0.0]}
    nodes = [
        ml_node("SVMClassifier", "x", "a p", coefficients=floats(12), classlabels_ints=[4, 5, 6], **common),
        ml_node("SVMRegressor", "x", "y", coefficients=floats(4), **common),
    ]
    agrees(ml_model(X, nodes), random(20, 4))


def test_distances():
    nodes = """
        a = com.microsoft.CDist<metric="euclidean">(x, y)
        b = com.microsoft.CDist<metric="sqeuclidean">(x, y)"""
    cross_check(graph("float[n, 3] x, float[m, 3] y", nodes, com_microsoft=1), [random(5, 3), random(19, 3, seed=1)])


def test_murmur_hash():
    nodes = """
        a = com.microsoft.MurmurHash3<positive=0>(text)
        b = com.microsoft.MurmurHash3<seed=42>(k)
        c = com.microsoft.MurmurHash3(x)"""
    text = np.array([["", "a", "abc"], ["abcd", "abcde", "größer als acht"]], object)
    model = graph("string[n, 3] text, int64[3] k, float[2] x", nodes, com_microsoft=1)
    cross_check(model, [text, ints(0, -5, 2**40), np.float32([1.5, -2])])


def test_preparing_features():
    nodes = """
        scaled = ai.onnx.ml.Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0]>(x)
        alike = ai.onnx.ml.Scaler<offset=[1.0], scale=[0.5]>(k)
        filled = ai.onnx.ml.Imputer<imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=nan>(x)
        nonzero = ai.onnx.ml.Imputer<imputed_value_floats=[7.0]>(x)
        counted = ai.onnx.ml.Imputer<imputed_value_int64s=[7, 8], replaced_value_int64=-1>(k)
        above = ai.onnx.ml.Binarizer<threshold=1.0>(filled)
        by_max = ai.onnx.ml.Normalizer(x)
        by_sum = ai.onnx.ml.Normalizer<norm="L1">(x)
        by_length = ai.onnx.ml.Normalizer<norm="L2">(filled)
        whole = ai.onnx.ml.Normalizer<norm="L2">(k)
        joined = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2, 3, 5]>(x, filled, scaled)"""
    x = np.float32([[1, np.nan, 2], [0, 0, 0], [-1, -2, -4], [3, -9, 1]])
    cross_check(graph("float[n, 3] x, int64[m, 2] k", nodes, ai_onnx_ml=1), [x, np.array([[-1, 4], [3, -1]])])


def test_features_of_other_types():
    nodes = """
        above = ai.onnx.ml.Binarizer<threshold=-0.5>(k)
        joined = ai.onnx.ml.FeatureVectorizer<inputdimensions=[4]>(k)
        scaled = ai.onnx.ml.Scaler<offset=[1e9], scale=[2.0]>(x)"""
    run = interpreter(graph("int32[n] k, double[1] x", nodes, ai_onnx_ml=1))
    expected = [np.int32([0, 1, 1]), np.float32([[-1, 0, 2, 0]]), np.float32([3])]
    assert_same(run([np.int32([-1, 0, 2]), np.array([1e9 + 1.5])]), expected)


def test_array_feature_extractor():
    nodes = """
        columns = ai.onnx.ml.ArrayFeatureExtractor(x, k)
        row = ai.onnx.ml.ArrayFeatureExtractor(classes, k)
        words = ai.onnx.ml.ArrayFeatureExtractor(names, k)"""
    model = graph(
        "float[n, 2, 3] x, string[m, 3] names, int64[2, 2] k", nodes, "int64[3] classes = {7, 8, 9}", ai_onnx_ml=1
    )
    names = np.array([["a", "", "ça"], ["d", "ee", "f"]], object)
    cross_check(model, [random(4, 2, 3), names, ints(2, 0, 0, 1).reshape(2, 2)])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            ml_node("Scaler", "x", "y", offset=[1.0, 2.0], scale=[1.0]),
            "length of offset must be equal, but are 4 and 2",
        ),
        (ml_node("Imputer", "x", "y", imputed_value_int64s=[1]), "an input of float32 needs imputed_value_floats"),
        (ml_node("Normalizer", "x", "y", norm="L3"), "norm must be one of MAX, L1, L2"),
        (ml_node("FeatureVectorizer", "x x", "y", inputdimensions=[4]), "the widths of the 2 inputs"),
        (ml_node("LinearRegressor", "x", "y", coefficients=floats(3)), "features and the model's must be equal"),
        (ml_node("LinearRegressor", "x", "y", coefficients=floats(7), targets=2), "2 rows of one length"),
        (ml_node("LinearClassifier", "x", "y z", coefficients=floats(8)), "either as integers or as strings"),
        (svr("y", coefficients=[1.0]), "coefficients must have 21 elements, but has 1"),
        (svc("y z", [2, 2], classlabels_strings=["a", "b", "c"]), "vectors_per_class must count"),
    ],
)
def test_malformed_models(node, message):
    with pytest.raises(ModelError, match=message):
        interpreter(ml_model(X, [node]))

"""Each operator for classical models and strings, in its plainest form.

The matrix's other columns replay the cheapest checks, and TVM takes minutes over the thorough ones.
"""

import numpy as np

from tests.support.checking import cross_check, random
from tests.support.graphs import graph, texts
from tests.support.trees import Trees, ml_model, ml_node, rows


def test_numbers():
    svm = "support_vectors=[1.0, 0.0, 0.5, -1.0], coefficients=[1.0, -0.5], rho=[0.1], kernel_params=[0.5, 0.0, 0.0]"
    nodes = f"""
        picked = ai.onnx.ml.ArrayFeatureExtractor(x, second)
        above = ai.onnx.ml.Binarizer(x)
        joined = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2, 1]>(x, picked)
        filled = ai.onnx.ml.Imputer<imputed_value_floats=[7.0]>(above)
        scaled = ai.onnx.ml.Scaler<offset=[1.0], scale=[0.5]>(x)
        shares = ai.onnx.ml.Normalizer<norm="L1">(x)
        line = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0]>(x)
        side, score = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 2.0], intercepts=[0.5], classlabels_ints=[3, 4]>(x)
        curve = ai.onnx.ml.SVMRegressor<{svm}, n_supports=2, kernel_type="RBF">(x)
        voted, decisions = ai.onnx.ml.SVMClassifier<{svm}, vectors_per_class=[1, 1], classlabels_ints=[3, 4]>(x)
        named = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 4]>(score)
        distances = com.microsoft.CDist<metric="sqeuclidean">(x, scaled)
        hashes = com.microsoft.MurmurHash3(x)"""
    model = graph("float[3, 2] x", nodes, "int64[1] second = {1}", ai_onnx_ml=2, com_microsoft=1)
    cross_check(model, [random(3, 2)], atol=1e-5)


def test_categories():
    nodes = """
        row = ai.onnx.ml.DictVectorizer<int64_vocabulary=[3, 0]>(numbered)
        spread = ai.onnx.ml.CastMap<map_form="SPARSE", max_map=4>(numbered)
        encoded = ai.onnx.ml.LabelEncoder<keys_int64s=[7, 2], values_floats=[0.5, 1.5]>(k)
        hot = ai.onnx.ml.OneHotEncoder<cats_int64s=[7, 2]>(k)"""
    model = graph("map(int64, float) numbered, int64[3] k", nodes, ai_onnx_ml=2)
    cross_check(model, [{3: 2.5, 1: -7.0}, np.array([2, 5, 7])])


def test_trees():
    trees = Trees(2, 2, 3)
    older = [
        ml_node("TreeEnsembleRegressor", "x", "y", n_targets=1, **trees.numbered()),
        ml_node("TreeEnsembleClassifier", "x", "label scores", classlabels_int64s=[3, 4], **trees.numbered("class")),
    ]
    newer = [ml_node("TreeEnsemble", "x", "y", n_targets=1, **trees.indexed("float32"))]
    for nodes, version in ((older, 3), (newer, 5)):
        cross_check(ml_model({"x": ("float32", [9, 3])}, nodes, version), [rows(9, 3, values=[-2, -0.5, 0, 1.5])])


def test_strings():
    nodes = """
        twice = StringConcat(x, x)
        is_word = RegexFullMatch<pattern="[a-z]+">(x)
        lower = StringNormalizer<case_change_action="LOWER", locale="C">(x)
        _words, word_count = StringSplit(x)
        _tokens = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="#", tokenexp="[a-z]+">(x)
        numbers = ai.onnx.ml.CategoryMapper<cats_strings=["cat", "#"], cats_int64s=[1, 2]>(_tokens)"""
    cross_check(graph("string[2] x", nodes, ai_onnx_ml=1, com_microsoft=1), [texts("A cat naps", "dog")])


def test_ngrams():
    pool = "ngram_counts=[0, 1], pool_int64s=[2, 1, 2], ngram_indexes=[0, 1]"
    lengths = "min_gram_length=1, max_gram_length=2, max_skip_count=0"
    model = graph("int64[4] x", f'counts = TfIdfVectorizer<mode="TF", {lengths}, {pool}>(x)')
    cross_check(model, [np.array([1, 2, 2, 0])])

import numpy as np

from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse
from tests.support.graphs import graph

POOL = "ngram_counts=[0,2,6], pool_int64s=[1,2, 1,2,2,0, 0,1,2], max_gram_length=3"


def test_each_mode_with_skips():
    common = f"{POOL}, ngram_indexes=[0,1,2,3,4], weights=[0.5,1.0,2.0,3.0,4.0]"
    model = parse(f"""g(int32[n,m] x) => (float[n,5] a, float[n,5] b, float[n,5] c) {{
        a = TfIdfVectorizer<mode="TF", min_gram_length=1, max_skip_count=0, {common}>(x)
        b = TfIdfVectorizer<mode="IDF", min_gram_length=2, max_skip_count=0, {common}>(x)
        c = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_skip_count=1, {common}>(x) }}""")
    rng = np.random.default_rng(0)
    cross_check(model, *([rng.integers(0, 3, shape, np.int32)] for shape in ((3, 20), (1, 2))))


def test_weights_follow_the_pool_as_the_specification_says():
    model = parse(f"""g(int64[4] x) => (float[5] y) {{ y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1,
        max_skip_count=0, {POOL}, ngram_indexes=[4,3,2,1,0], weights=[0.5,1.0,2.0,3.0,4.0]>(x) }}""")
    assert_same(interpreter(model)([np.array([0, 1, 2, 2])]), [np.float32([4, 0, 2, 2, 0.5])])


def test_strings():
    pool = 'ngram_counts=[0,2,8], pool_strings=["a","é", "a","é","é","","a","a", "a","é","", "a","é","a"]'
    common = f"{pool}, min_gram_length=1, max_gram_length=3, max_skip_count=1, weights=[1.0,2.0,3.0,4.0,5.0,6.0,7.0]"
    model = graph(
        "string[n, m] x",
        f"""spread = TfIdfVectorizer<mode="TFIDF", ngram_indexes=[9,0,3,1,2,7,5], {common}>(x)
        shared = TfIdfVectorizer<mode="TF", ngram_indexes=[1,0,1,1,2,0,2], {common}>(x)""",
    )
    words = np.array(["a", "é", "", "other"], object)
    inputs = [words[np.random.default_rng(0).integers(0, 4, (5, 40))]]
    assert_same(interpreter(model)(inputs), oracle(model, inputs))

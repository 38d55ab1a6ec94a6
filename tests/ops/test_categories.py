import numpy as np
import onnx
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.graphs import graph, ints, texts


def ml(inputs, nodes, version=2):
    lines = (line.replace(" = ", " = ai.onnx.ml.", 1) for line in nodes.splitlines())
    return graph(inputs, "\n".join(lines), ai_onnx_ml=version)


def test_categories():
    model = ml(
        "string[n, 2] s, int64[n] i, float[n] f",
        """
        a = LabelEncoder<keys_strings=["cat", "", "gâteau"], values_floats=[1.5, 2.0, 3.0], default_float=9.0>(s)
        b = LabelEncoder<keys_int64s=[7, -1, 4294967303], values_strings=["x", "", "ζ"]>(i)
        c = LabelEncoder<keys_floats=[0.0, 2.5], values_int64s=[4, 5]>(f)
        d = CategoryMapper<cats_strings=["cat", "dog", "cat"], cats_int64s=[1, 7, 3]>(s)
        e = OneHotEncoder<cats_strings=["dog", "cat", "gâteau"]>(s)
        g = OneHotEncoder<cats_int64s=[2, 0]>(f)
        """,
    )
    s = texts(["cat", "ca"], ["", "gâteau"], ["cats", "dog"])
    cross_check(model, [s, ints(7, 4294967303, 0), np.float32([-0.0, 2.5, 3])], [s[:0], ints(), np.float32([])])


def test_zip_map_gives_dicts_with_their_keys_in_order():
    model = ml(
        "float[n, 3] x, float[2] v",
        """
        named = ZipMap<classlabels_strings=["é", "a", "b"]>(x)
        repeated = ZipMap<classlabels_int64s=[5, -1, 5]>(x)
        single = ZipMap<classlabels_int64s=[0, 1]>(v)
        """,
    )
    inputs = [random(4, 3), random(2)]
    cross_check(model, inputs, [random(0, 3), random(2)])
    assert repr(interpreter(model)(inputs)) == repr(oracle(model, inputs))


def test_label_encoder_takes_tensors_and_the_last_of_equal_keys_as_the_specification_says():
    model = ml(
        "double[n] d, int16[n] i",
        """
        a = LabelEncoder<keys_tensor=double[3] {0.1, nan, 0.1}, values_tensor=int16[3] {1, 2, 3}>(d)
        b = LabelEncoder<keys_tensor=int16[1] {-5}, values_tensor=string[1] {"x"}, default_tensor=string[1] {"?"}>(i)
        """,
        version=4,
    )
    got = interpreter(model)([np.array([0.1, -np.nan, np.float32(0.1)]), np.int16([-5, 5, 0])])
    assert_same(got, [np.int16([3, 2, -1]), texts("x", "?", "?")])


def test_the_first_label_encoder_goes_by_position():
    nodes = 'a = LabelEncoder<classes_strings=["x", "y"]>(s)\nb = LabelEncoder<classes_strings=["x", "y"]>(i)'
    model = ml("string[3] s, int64[3] i", nodes, version=1)
    inputs = [texts("y", "z", "x"), ints(1, 2, -1)]
    assert_same(interpreter(model)(inputs), oracle(model, inputs))


def test_each_of_many_keys_is_found_and_nothing_else():
    numbers = np.concatenate([np.arange(-3000, 3000), np.arange(1, 3000) << 40, [-(2**63), 2**63 - 1]])
    words = texts(*(f"é{number}" for number in numbers))
    model = ml("int64[n] i, string[n] s", "a = LabelEncoder(i)\nb = LabelEncoder(s)")
    for node, name, keys in zip(model.graph.node, ("keys_int64s", "keys_strings"), (numbers, words), strict=True):
        attributes = {name: keys[::2].tolist(), "values_int64s": range(0, len(keys), 2)}
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    places = np.arange(len(numbers))
    assert_same(interpreter(model)([numbers, words]), [np.where(places % 2, -1, places)] * 2)


def test_an_unknown_category_can_be_an_error():
    run = interpreter(ml("string[n] x", 'y = OneHotEncoder<cats_strings=["a"], zeros=0>(x)'))
    with pytest.raises(InputError, match="not among the categories"):
        run([texts("a", "b")])
    with pytest.raises(ModelError, match="its keys are strings"):
        interpreter(ml("float[n] x", 'y = OneHotEncoder<cats_strings=["a"]>(x)'))


def test_maps_become_tensors():
    model = ml(
        "map(string, float) named, map(int64, float) numbered",
        """
        a = DictVectorizer<string_vocabulary=["b", "é", "b", "c"]>(named)
        b = CastMap<cast_to="TO_INT64">(numbered)
        c = CastMap<map_form="SPARSE", max_map=4>(numbered)
        """,
    )
    cross_check(model, [{"é": 1.5, "other": 2.0, "b": -1.0}, {3: 2.5, 9: 1.0, 0: -7.0}], [{"c": 1.0}, {1: 2.0}])


def test_maps_with_strings_among_their_values_or_results():
    model = ml(
        "map(int64, string) texts, map(int64, float) numbers",
        """
        a = DictVectorizer<int64_vocabulary=[4, 2, 1]>(texts)
        b = CastMap(texts)
        c = CastMap<cast_to="TO_STRING", map_form="SPARSE", max_map=4>(numbers)
        """,
    )
    inputs = [{4: "1.5", 1: "-2"}, {3: 1e10, 1: -0.1, 0: 0.0}]
    expected = [
        texts(["1.5", "", "-2"]),
        np.float32([[-2, 1.5]]),
        texts(["0.000000", "-0.100000", "0.f", "10000000000.000000"]),
    ]
    assert_same(interpreter(model)(inputs), expected)


def test_maps_stay_out_of_sequences():
    model = graph(
        "float[1, 1] x", "_m = ai.onnx.ml.ZipMap<classlabels_int64s=[0]>(x) y = SequenceLength(_m)", ai_onnx_ml=1
    )
    with pytest.raises(UnsupportedError, match="maps are supported only as ports"):
        interpreter(model)

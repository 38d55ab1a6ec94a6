import numpy as np
import onnx
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse, random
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

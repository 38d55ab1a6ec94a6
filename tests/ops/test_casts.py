import numpy as np
import pytest

from relay_onnx import ModelError
from tests.support.checking import cross_check, interpreter, oracle
from tests.support.graphs import EDGES, each, graph, ints

FLOAT, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL, FLOAT16, DOUBLE, UINT32, UINT64 = range(1, 14)


def casts(name, *types):
    return "".join(each("Cast", f"<to = {code}> ({name})") for code in types)


def test_floats_round_and_truncate():
    nodes = casts("x", BOOL, FLOAT16, DOUBLE) + casts("small", INT8, INT32, INT64)
    cross_check(graph("float[14] x, float[5] small", nodes), [EDGES, np.float32([-2.9, -0.5, 0.9, 2.5, 127])], rtol=0)


def test_integers_wrap_around():
    nodes = casts("x", FLOAT, UINT8, INT8, UINT16, INT16, INT32, BOOL, DOUBLE, UINT32, UINT64)
    nodes += casts("flag", FLOAT, INT64) + "like = CastLike (x, flag)"
    model = graph("int64[6] x, bool[2] flag", nodes)
    cross_check(model, [ints(0, -1, 200, 256, 2**31, -(2**40) - 3), np.array([True, False])], rtol=0)


def test_a_double_becomes_the_same_half_whether_or_not_it_is_constant():
    model, x = graph("double[1] x", casts("x", FLOAT16)), np.array([1 + 2**-11 + 2**-40])
    assert interpreter(model, constants={"x": x})([]) == interpreter(model)([x]) == oracle(model, [x])


def test_the_first_opsets_name_the_type():
    model = graph("float[2] x", 'y = Cast <to = "INT16"> (x)', opset=5)
    cross_check(model, [np.float32([-3.5, 9])], expected=[[np.int16([-3, 9])]])


def test_constant_strings_become_numbers():
    constants = 'string[5] real = {"1e-2", "-7", "+INF", "-inf", "NaN"}, string[2] whole = {"9007199254740993", "-4"}'
    expected = [np.float32([0.01, -7, np.inf, -np.inf, np.nan]), ints(2**53 + 1, -4)]
    cross_check(graph("", casts("real", FLOAT) + casts("whole", INT64), constants), expected=[expected])


def test_constant_numbers_become_strings():
    nodes = "_text = Cast <to = 8> (x)\n same = Equal (_text, text)"
    model = graph("", nodes, 'float[3] x = {0.1, 3, -inf}, string[3] text = {"0.1", "4", "-INF"}')
    assert interpreter(model)([])[0].tolist() == [True, False, True]


def test_strings_that_cannot_be_had():
    with pytest.raises(ModelError, match="the string 'seven'"):
        interpreter(graph("", casts("text", FLOAT), 'string text = {"seven"}'))


def test_bit_cast():
    nodes = "bits = BitCast <to = 6> (x)\n unsigned = BitCast <to = 13> (k)\n real = BitCast <to = 11> (k)"
    k = ints(-(2**62), 0, 2**62)
    expected = [EDGES.view(np.int32), k.view(np.uint64), k.view(np.float64)]
    cross_check(graph("float[14] x, int64[3] k", nodes, opset=26), [EDGES, k], expected=[expected], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["int16", "uint4"])
def test_bit_cast_keeps_the_width(name):
    with pytest.raises(ModelError, match="one width"):
        interpreter(graph(f"{name}[2] x", "y = BitCast <to = 2> (x)", opset=26))

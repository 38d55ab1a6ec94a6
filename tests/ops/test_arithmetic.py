import ml_dtypes
import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from tests.support.checking import cross_check, interpreter, random, runner
from tests.support.graphs import EDGES, each, graph, ints

COMPARISONS = "Equal Less LessOrEqual Greater GreaterOrEqual"


def test_floats_with_every_pair_of_edge_values():
    nodes = each(f"Add Sub Mul Div Min Max {COMPARISONS}", "(a, b)")
    cross_check(graph("float[n, 1] a, float[m] b", nodes), [EDGES[:, None], EDGES], [random(0, 1), random(3)])


@pytest.mark.parametrize(("name", "dtype"), [("int64", "int64"), ("uint8", "uint8"), ("double", "float64")])
def test_other_types(name, dtype):
    model = graph(f"{name}[2, 1, 4] a, {name}[3, 1] b", each(f"Add Sub Mul Div Min Max {COMPARISONS}", "(a, b)"))
    cross_check(model, [random(2, 1, 4, dtype=dtype), np.array([[1], [3], [-2]]).astype(dtype)])


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_sum_of_halves_is_rounded_once(name, dtype):
    big, one = np.array([2048], dtype), np.array([1], dtype)
    model = graph(f"{name}[1] big, {name}[1] one", f"y = Sum (big{', one' * 16})")
    cross_check(model, [big, one], expected=[[np.array([2064], dtype)]])


def test_an_open_dim_broadcasts_when_it_turns_out_to_be_one():
    model = graph("float[n] a, float[m] b", "y = Sub (a, b)")
    cross_check(model, *([random(n), random(m, seed=1)] for n, m in [(3, 3), (1, 4), (4, 1), (0, 1)]))
    with pytest.raises(InputError, match="cannot broadcast"):
        interpreter(model)([random(2), random(3)])


def test_cancelling_terms_keep_their_sign_and_their_nan():
    nodes = """
        _moved = Add (x, shift)
        back = Sub (x, _moved)
        nothing = Sub (x, x)
        vanished = Mul (x, zero)
        same = Equal (x, x)"""
    cross_check(graph("float[14] x", nodes, "float shift = {1.25}, float zero = {0}"), [EDGES])


def test_variadic_operators():
    nodes = each("Sum Mean Min Max", "(a, b, c)") + each("Sum Mean Min Max", "(a)")
    cross_check(graph("float[2, 3] a, float[3] b, float c", nodes), [random(2, 3), random(3), random()])


def test_logic_and_selection():
    nodes = each("And Or Xor", "(p, q)") + "not = Not (p)\n chosen = Where (p, a, b)"
    model = graph("bool[2, 1] p, bool[2] q, float[3, 1, 2] a, float b", nodes)
    cross_check(model, [np.array([[True], [False]]), np.array([True, False]), random(3, 1, 2), np.float32(np.nan)])


def test_bitwise_operators():
    nodes = each("BitwiseAnd BitwiseOr BitwiseXor", "(a, b)") + each("BitwiseNot", "(a)") + each("BitwiseNot", "(u)")
    model = graph("int32[4, 1] a, int32[5] b, uint8[3] u", nodes)
    cross_check(model, [random(4, 1, dtype="int32"), random(5, dtype="int32"), np.uint8([0, 129, 255])])


def test_shifts_by_any_count():
    nodes = """
        left = BitShift <direction = "LEFT"> (x, n)
        right = BitShift <direction = "RIGHT"> (x, n)
        unsigned = BitShift <direction = "RIGHT"> (u, m)"""
    model = graph("int8[5] x, int8[5] n, uint32[3] u, uint32[3] m", nodes, opset=28)
    inputs = [np.int8([65, -8, -8, 8, -8]), np.int8([1, 2, 8, 9, -1]), np.uint32([2**31] * 3), np.uint32([0, 31, 32])]
    expected = [np.int8([-126, -32, 0, 0, 0]), np.int8([32, -2, -1, 0, -1]), np.uint32([2**31, 1, 0])]
    cross_check(model, inputs, expected=[expected])


def test_integer_remainders():
    nodes = "floored = Mod (a, b)\n truncated = Mod <fmod = 1> (a, b)\n quotient = Div (a, b)"
    cross_check(graph("int64[6, 1] a, int64[4] b", nodes), [ints(-7, -6, 0, 6, 7, 2**40)[:, None], ints(-3, -1, 1, 3)])


def test_float_remainders():
    a, b = np.float32([5.5, -5.5, 4, np.inf, np.nan])[:, None], np.float32([2, -2, 0, np.inf, -np.inf])
    model = graph("float[5, 1] a, float[5] b", "floored = Mod (a, b)\n truncated = Mod <fmod = 1> (a, b)", opset=28)
    with np.errstate(all="ignore"):
        cross_check(model, [a, b], expected=[[np.mod(a, b), np.fmod(a, b)]])


def test_integer_division_never_traps():
    run = runner(graph("int32[1] a, int32[1] b", each("Div Mod", "(a, b)")))
    assert [y.item() for y in run([np.int32([-(2**31)]), np.int32([-1])])] == [-(2**31), 0]
    with pytest.raises(InputError, match="division by zero"):
        run([np.int32([1]), np.int32([0])])


def test_float_powers():
    nodes = "".join(each("Pow", f"(x, {exponent})") for exponent in ("y", "k", "two", "three", "half"))
    model = graph(
        "float[14, 1] x, float[5] y, int64[3] k", nodes, "float two = {2}, int64 three = {3}, float half = {0.5}"
    )
    cross_check(model, [EDGES[:, None], np.float32([0, -1, 2.5, 3, np.inf]), ints(-2, 5, 2**24 + 1)])


def test_integer_powers():
    nodes = each("Pow", "(x, k)") + each("Pow", "(x, y)") + each("Pow", "(x, cube)")
    model = graph("int32[5, 1] x, int64[5] k, float[2] y", nodes, "float[1, 1, 1] cube = {3}")
    cross_check(model, [np.int32([[-3], [-1], [1], [2], [7]]), ints(-3, -2, 0, 1, 9), np.float32([2, 3])])


def test_integer_powers_are_exact_where_onnxruntime_rounds():
    model = graph("int64[4] x, int64[4] k", "y = Pow (x, k)")
    cross_check(model, [ints(3, -2, -1, 0), ints(39, 63, 1001, 64)], expected=[[ints(3**39, -(2**63), -1, 0)]])


def test_broadcasting_from_an_axis_before_opset_7():
    x, row, tail = random(2, 3, 3), random(3), random(3, seed=1)
    nodes = each("Add Sub Mul Div Less Greater", "<broadcast = 1, axis = 1> (x, row)")
    nodes += "suffix = Add <broadcast = 1> (x, tail)"
    column = row[:, None]
    expected = [x + column, x - column, x * column, x / column, x < column, x > column, x + tail]
    model = graph("float[2, 3, 3] x, float[3] row, float[3] tail", nodes, opset=6)
    cross_check(model, [x, row, tail], expected=[expected])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = Add (x, k)", "one dtype"),
        ("y = Add (x, longer)", "cannot broadcast"),
        ("y = Where (x, x, x)", "must be bool"),
        ('y = BitShift <direction = "UP"> (k, k)', "one of LEFT, RIGHT"),
    ],
)
def test_malformed_nodes(node, message):
    with pytest.raises(ModelError, match=message):
        interpreter(graph("float[2] x, int64[2] k, float[3] longer", node))

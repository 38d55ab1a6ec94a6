from decimal import Decimal

import numpy as np
import pytest

from relay_onnx import InputError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, runner
from tests.support.graphs import EDGES, graph, ints, texts

SPELLINGS = texts(
    *("0", "-0", "+1", "1.", ".5", "-12.75", "007", "1e3", "1E+2", "25e-1", "0.000", "1e-5", "0e999", " 3.5\t"),
    *("INF", "+inf", "-Infinity", "NaN", "1e999", "-1e-999", "1.7976931348623157e308", "5e-324", "1e99999999999"),
    *("9007199254740993.0000001", "1e0000000000002", "0." + "0" * 300 + "1", "1" * 40),
)


def any_floats(dtype, count=3000):
    bits = np.random.default_rng(0).bytes(count * np.dtype(dtype).itemsize)
    floats = np.frombuffer(bits, dtype)
    return floats[np.isfinite(floats)]


def test_numbers_and_strings_at_run_time():
    model = graph(
        "float[a] f, int64[b] i, string[c] real, string[d] whole",
        "sf = Cast<to=8>(f) si = Cast<to=8>(i) parsed = Cast<to=11>(real) counted = Cast<to=7>(whole)",
    )
    floats = np.float32([0.1, 0.3, -3, 314.15926, 0, -0.0, np.nan, np.inf, -np.inf, 1234567.25, 0.001])
    integers = ints(0, 7, -10, 2**63 - 1, -(2**63))
    inputs = [floats, integers, texts("3.14", "-1e-5", "1E8", "+INF", "nan"), texts(*map(str, integers), "100.5", " 2")]
    cross_check(model, inputs, [x[:0] for x in inputs], rtol=0, atol=0)


def test_a_numeral_has_a_limit():
    with pytest.raises(InputError, match="at most 1000 characters"):
        runner(graph("string[1] x", "y = Cast<to=7>(x)"))([texts("0" * 1001)])


@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("float", "f4"), ("double", "f8")])
def test_floats_have_onnxruntimes_digits_in_plain_notation_as_the_specification_says(name, dtype):
    decimals = [float(f"{digits}5e{power}") for digits in (12345678, 99999999, 10000001) for power in range(-12, 9)]
    with np.errstate(over="ignore"):
        x = np.concatenate([any_floats(dtype), EDGES, decimals, 10.0 ** np.arange(-323, 309)]).astype(dtype)
    x = x[np.isfinite(x)]
    model = graph(f"{name}[n] x", "y = Cast<to=8>(x)")
    expected = texts(*(f"{Decimal(text):f}" for text in oracle(model, [x])[0]))
    assert_same(interpreter(model)([x]), [expected])
    assert_same(interpreter(model, constants={"x": x})([]), [expected])


def test_integers_of_every_kind_are_printed():
    model = graph("bool[2] a, int8[2] b, uint64[2] c", "x = Cast<to=8>(a) y = Cast<to=8>(b) z = Cast<to=8>(c)")
    inputs = [np.array([True, False]), np.int8([-128, 100]), np.uint64([2**64 - 1, 10**19])]
    assert_same(interpreter(model)(inputs), oracle(model, inputs))


def test_floats_are_read_exactly():
    normal = [x for x in any_floats("f8").tolist() if abs(x) > 1e-307]
    ties = [f"{2**53 + odd}{zeros}" for odd in (1, 3, 5) for zeros in ("", ".0")] + [f"{2**52 + 1}.5", f"{2**52}.5"]
    x = texts(*SPELLINGS, *map(repr, normal), *(f"{number:.6e}" for number in normal), *ties)
    (got,) = interpreter(graph("string[n] x", "y = Cast<to=11>(x)"))([x])
    assert list(map(repr, got.tolist())) == [repr(float(text)) for text in x]


@pytest.mark.parametrize(
    ("to", "text", "message"),
    [
        *((1, text, "cannot be converted to float32") for text in ("", "1,5", "1e", ".")),
        (7, "inf", "cannot be converted to int64"),
        *((7, text, "more than 64 bits") for text in (str(2**63), str(-(2**63) - 1), "1e20")),
        (13, str(2**64), "more than 64 bits"),
    ],
    ids=lambda item: str(item)[:20],
)
def test_what_is_no_such_number_is_an_error(to, text, message):
    with pytest.raises(InputError, match=message):
        interpreter(graph("string[n] x", f"y = Cast<to={to}>(x)"))([texts("1", text)])

"""Casts to and from the types that compiled code holds as bits."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

from relay_onnx import ModelError
from tests.support.checking import cross_check, interpreter, parse, runner

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = [*FLOAT8, "bfloat16", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
E8M0 = "float8_e8m0fnu"


def code(dtype):
    return np_dtype_to_tensor_dtype(np.dtype(dtype))


def casts(source, targets, opset=28):
    """One output for each target, which is a dtype or a (dtype, attributes) pair."""
    targets = [(target, "") if isinstance(target, str) else target for target in targets]
    nodes = [f"y{at} = Cast<to={code(dtype)}{rest}>(x)" for at, (dtype, rest) in enumerate(targets)]
    outputs = ", ".join(f"y{at}" for at in range(len(targets)))
    model = parse(f"g (float[n] x) => ({outputs}) {{ {' '.join(nodes)} }}", opset)
    model.graph.input[0].type.tensor_type.elem_type = code(source)
    return model


def every(dtype):
    info = ml_dtypes.iinfo(dtype) if dtype in INTEGERS else ml_dtypes.finfo(dtype)
    return np.arange(2**info.bits).astype(f"uint{8 * np.dtype(dtype).itemsize}").view(dtype)


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype("float64"), expected.astype("float64")
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def float32_boundaries():
    """Every pattern of the upper 16 bits, with lower bits at and beside each point where rounding can change."""
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    return (np.arange(2**16, dtype="uint32")[:, None] << 16 | lower).ravel().view("float32")


def test_float32_rounds_to_every_narrow_float_as_ml_dtypes_does():
    x = float32_boundaries()
    for dtype, y in zip(FLOATS, runner(casts("float32", [(t, ", saturate=0") for t in FLOATS]))([x]), strict=True):
        has_nan = np.isnan(every(dtype).astype("float32")).any()
        defined = np.full(x.shape, True) if has_nan else ~np.isnan(x)
        assert_identical(y[defined], x[defined].astype(dtype))


def test_saturation_applies_to_float8_and_not_to_bfloat16():
    x = float32_boundaries()
    *eights, sixteen = runner(casts("float32", [*FLOAT8, "bfloat16"]))([x])
    for dtype, y in zip(FLOAT8, eights, strict=True):
        largest = float(ml_dtypes.finfo(dtype).max)
        assert_identical(y, np.clip(x, -largest, largest).astype(dtype))
    assert_identical(sixteen, x.astype("bfloat16"))


def test_infinity_is_nan_in_the_fnuz_types_before_opset_24():
    x = np.array([np.inf, -np.inf, 1e9, -1e9, 2], "float32")
    expected = [np.array([np.nan, np.nan, 240, -240, 2], FLOAT8[1]), np.array([448, -448, 448, -448, 2], FLOAT8[0])]
    cross_check(casts("float32", [FLOAT8[1], FLOAT8[0]], opset=21), [x], expected=[expected])


@pytest.mark.parametrize("dtype", [*FLOATS, E8M0, *INTEGERS])
def test_every_narrow_value_widens_exactly(dtype):
    x = every(dtype)
    single, double = runner(casts(dtype, ["float32", "float64"]))([x])
    assert_identical(single, x.astype("float32"))
    assert_identical(double, x.astype("float64"))


def test_wide_sources_are_rounded_only_once():
    just_above_ties = np.array([1 + 2**-8 + 2**-40, 1 + 2**-4 + 2**-40, 1e300, -1e-300])
    half, eighth = runner(casts("float64", ["bfloat16", FLOAT8[0]]))([just_above_ties])
    assert_identical(half, np.array([1 + 2**-7, 1 + 2**-4, np.inf, -0.0], "bfloat16"))
    assert_identical(eighth, np.array([1, 1.125, 448, -0.0], FLOAT8[0]))
    (y,) = interpreter(casts("int32", ["bfloat16"]))([np.array([2**30 + 2**22 + 1], "int32")])
    assert float(y[0]) == 2**30 + 2**23


def test_powers_of_two_round_in_each_mode():
    least, greatest, nan = 2.0**-127, 2.0**127, np.nan
    x = np.array([0, least / 2, least, 1.25 * least, 1, 1.25, 1.5, greatest, 1.25 * greatest, np.inf, nan], "float32")
    expected = {
        ', round_mode="up"': [least, least, least, 2 * least, 1, 2, 2, greatest, greatest, greatest, nan],
        ', round_mode="down"': [least, least, least, least, 1, 1, 1, greatest, greatest, greatest, nan],
        ', round_mode="nearest", saturate=0': [nan, nan, least, least, 1, 1, 2, greatest, nan, nan, nan],
    }
    results = runner(casts("float32", [(E8M0, attributes) for attributes in expected]))([x])
    for y, values in zip(results, expected.values(), strict=True):
        np.testing.assert_array_equal(y.astype("float64"), values)
    with pytest.raises(ModelError, match="round_mode must be"):
        interpreter(casts("float32", [(E8M0, ', round_mode="sideways"')]))


def test_integers_wrap_around_into_narrow_integers():
    x = np.arange(-40, 40)
    for dtype, y in zip(INTEGERS, runner(casts("int64", INTEGERS))([x]), strict=True):
        assert y.dtype == dtype
        np.testing.assert_array_equal(y.view("uint8"), x % 2 ** ml_dtypes.iinfo(dtype).bits)


def test_floats_round_to_the_nearest_even_narrow_integer():
    """As the specification of int4 says. onnx.reference truncates."""
    x = np.array([-7.6, -2.5, -0.4, 0.5, 1.5, 2.7, 7], "float32")
    cross_check(casts("float32", ["int4"]), [x], expected=[[np.array([-8, -2, 0, 0, 2, 3, 7], "int4")]])


def test_floats_beyond_a_narrow_integer_wrap_around():
    """As in onnxruntime. The specification leaves it open, and releases of ml_dtypes disagree."""
    x = np.array([-9, 8, 15, 100, np.nan, 1e20], "float32")
    cross_check(casts("float32", ["int4"]), [x], expected=[[np.array([7, -8, -1, 4, 0, 0], "int4")]])


def test_narrow_types_convert_among_themselves_and_as_constants():
    model = parse("""g (int4[3] x) => (y, z, truth) <float[3] c = {0.3, -1000, 17}> {
        y = Cast<to=17>(x)  eight = Cast<to=17>(c)  z = Cast<to=16>(eight)  truth = Cast<to=9>(x)
    }""")
    expected = [np.array([-8, 0, 7], FLOAT8[0]), np.array([0.3125, -448, 16], "bfloat16"), np.array([1, 0, 1], bool)]
    cross_check(model, [np.array([-8, 0, 7], "int4")], expected=[expected])

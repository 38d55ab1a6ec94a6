import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_onnx import InputError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse, random


def test_nonzero():
    model = parse("""g (float[n] x, bool[2, n, m] y) => (int64[1, ?] a, int64[3, ?] b) {
        a = NonZero(x)
        b = NonZero(y)
    }""")
    cross_check(
        model,
        [np.array([0, -0.0, np.nan, 2, 1e-30], "float32"), random(2, 5, 3, dtype="bool")],
        [np.zeros(2, "float32"), np.ones((2, 2, 1), bool)],
        [random(0), np.ones((2, 0, 3), bool)],
    )


def test_nonzero_of_a_scalar_has_no_rows():
    """So the specification says. onnxruntime gives one row."""
    model = parse("g (int32 x) => (int64[0, ?] y) { y = NonZero(x) }")
    expected = [[np.empty((0, 1), "int64")], [np.empty((0, 0), "int64")]]
    cross_check(model, [np.array(3, "int32")], [np.array(0, "int32")], expected=expected)


def test_nonzero_of_ones_is_a_range_of_known_length():
    model = parse("""g (float[n] x) => (int64[1, n] y) {
        shape = Shape(x)
        ones = ConstantOfShape<value = int64[1] {1}>(shape)
        y = NonZero(ones)
    }""")
    assert import_model(model).signature.outputs[0].shape == (1, "n")
    assert_same(interpreter(model)([random(3)]), [np.array([[0, 1, 2]])])


def test_compress():
    model = parse("""g (float16[3, n] x, bool[k] mask) => (float16[?] flat, float16[?, n] rows, float16[3, ?] columns,
        float16[2, n] fixed) <bool[3] known = {1, 0, 1}> {
        flat = Compress(x, mask)
        rows = Compress<axis = 0>(x, mask)
        columns = Compress<axis = -1>(x, mask)
        fixed = Compress<axis = 0>(x, known)
    }""")
    masks = [[0, 1], [1, 0, 1, 1, 1], [0, 0, 0]]
    cross_check(model, *([random(3, 4, dtype="float16"), np.array(mask, bool)] for mask in masks))


def unique(declaration, attributes):
    dtype = declaration.partition("[")[0]
    return parse(f"""g ({declaration} x) => ({dtype}[] y, int64[?] first, int64[?] inverse, int64[?] counts) {{
        y, first, inverse, counts = Unique<{attributes}>(x)
    }}""")


@pytest.mark.parametrize("attributes", ["sorted = 1", "sorted = 0, axis = -1"])
def test_unique(attributes):
    data = [[[2, 1, 2, 1, -3], [0, 5, 0, 4, 9]], [[7]], [[1, 1], [1, 1]]]
    cross_check(unique("float[n, m]", attributes), *([np.array(x, "float32")] for x in data))


def test_unique_takes_nans_for_one_value_as_numpy_does():
    x = np.array([np.nan, 1, -np.inf, np.nan, 1], "float32")
    expected = [list(np.unique(data, True, True, True)) for data in (x, x[:0])]
    cross_check(unique("float[n]", "sorted = 1"), [x], [x[:0]], expected=expected)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.tuples(*[st.integers(1, 4)] * 3), st.integers(-3, 3), st.booleans(), st.booleans())
def test_unique_agrees_with_onnxruntime(shape, axis, is_sorted, is_fixed):
    model = unique("int64[a, b, c]", f"sorted = {int(is_sorted)}" + (f", axis = {axis}" if axis < 3 else ""))
    inputs = [random(*shape, dtype="int64") // 8]
    assert_same(interpreter(model, shape={"x": shape} if is_fixed else {})(inputs), oracle(model, inputs))


def suppression(centred=0, inputs="boxes, scores, limit, overlap, least"):
    return parse(f"""g (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] limit, float[1] overlap, float[1] least)
        => (int64[?, 3] y) {{ y = NonMaxSuppression<center_point_box = {centred}>({inputs}) }}""")


def detections(batch, classes, count, limit, overlap=0.3, least=-0.5):
    scores = np.round(random(batch, classes, count), 1)  # with ties
    return [random(batch, count, 4), scores, np.array([limit]), *np.array([[overlap], [least]], "float32")]


def test_non_max_suppression():
    cases = [(2, 3, 20, 4), (1, 1, 30, 2**63 - 1), (1, 2, 5, 0), (1, 2, 5, 3, 0.5, 100), (2, 1, 9, 9, 0)]
    cross_check(suppression(), *(detections(*case) for case in cases))


def test_non_max_suppression_of_centred_boxes_without_thresholds():
    cross_check(suppression(1, "boxes, scores, limit"), detections(2, 2, 12, 5))


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(0, 15), st.integers(-1, 9)),
    st.floats(0, 1),
    st.booleans(),
)
def test_non_max_suppression_agrees_with_onnxruntime(sizes, overlap, is_centred):
    model, inputs = suppression(int(is_centred)), detections(*sizes, overlap)
    assert_same(interpreter(model)(inputs), oracle(model, inputs))


def test_non_max_suppression_selects_nothing_by_default():
    assert interpreter(suppression(0, "boxes, scores"))(detections(1, 1, 3, 3))[0].shape == (0, 3)


def test_non_max_suppression_checks_its_threshold():
    with pytest.raises(InputError, match="iou_threshold"):
        interpreter(suppression())(detections(1, 1, 3, 3, 1.5))

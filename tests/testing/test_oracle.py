import ml_dtypes
import numpy as np
import onnx
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from relay_onnx.seeding import random_array, seeded_inputs
from relay_onnx.signature import Port
from relay_onnx.testing.comparison import assert_same, relative_error
from relay_onnx.testing.oracle import by_name, consult, run_reference
from tests.support.caches import scattered_model
from tests.support.checking import parse

X = np.array([-1, 2], np.float32)


@pytest.mark.parametrize(
    ("dtype", "name", "opset", "oracle"),
    [
        (np.float32, "float", 21, "onnxruntime"),
        (np.float32, "float", 6, "onnx.reference"),
        (ml_dtypes.bfloat16, "bfloat16", 21, "onnx.reference"),
    ],
)
def test_the_reference_answers_where_onnxruntime_lacks_the_opset_or_dtype(dtype, name, opset, oracle):
    answer = consult(parse(f"g ({name}[2] x) => ({name}[2] y) {{ y = Add(x, x) }}", opset), {"x": X.astype(dtype)})
    assert answer.oracle == oracle
    assert_same(answer.outputs, [np.array([-2, 4], dtype)])


def test_a_narrow_output_keeps_its_dtype():
    answer = consult(parse("g (float[2] x) => (float8e4m3fn[2] y) { y = Cast<to = 17>(x) }"), {"x": X})
    assert_same(answer.outputs, [X.astype(ml_dtypes.float8_e4m3fn)])


def test_what_onnxruntime_rejects_gets_no_second_opinion():
    with pytest.raises(InputError, match="onnxruntime rejects the inputs"):
        consult(parse("g (float[3] x) => (float[3] y) { y = Relu(x) }"), {"x": X})
    with pytest.raises(ModelError, match="onnxruntime rejects the model"):
        consult(parse("g (float[2] x) => (int64[2] y) { y = Relu(x) }"), {"x": X})


def test_an_operator_that_neither_knows():
    with pytest.raises(UnsupportedError, match=r"Nor can onnx\.reference"):
        consult(parse("g (float[2] x) => (float[2] y) { y = my.Own(x) }", my=1), {"x": X})


@pytest.mark.parametrize("opset", [6, 21])
def test_external_data_is_read_from_beside_the_model(tmp_path, opset):
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", opset)
    model.graph.initializer.append(onnx.numpy_helper.from_array(10 * X, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(consult(tmp_path / "model.onnx", {"x": X}).outputs, [11 * X])


@pytest.mark.parametrize("shared", [(), ("model.onnx", "weights")])
def test_external_data_is_read_through_links(tmp_path, shared):
    path = scattered_model(tmp_path, shared)
    answer = consult(path, {"x": X})
    assert answer.oracle == "onnxruntime"
    assert_same([*answer.outputs, *run_reference(path, {"x": X})], [X + 1111] * 2)


def test_weights_too_large_to_embed_are_left_to_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setattr("relay_onnx.testing.oracle._MOST_EMBEDDED_BYTES", 0)
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(10 * X, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(consult(tmp_path / "model.onnx", {"x": X}).outputs, [11 * X])


def test_weights_listed_as_inputs_are_not_fed():
    model = parse("g (float[1] w = {1}, float[2] x) => (float[2] y) { y = Add(x, w) }")
    assert list(by_name(model, [X])) == ["x"]
    with pytest.raises(InputError, match=r"takes 1 inputs \(x\), not 2"):
        by_name(model, [X, X])


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (X[None], X),
        (X.astype(np.float64), X),
        (X * 1.001, X),
        (np.array([np.nan]), np.array([1.0])),
        (np.array([-np.inf]), np.array([np.inf])),
        (np.array([2**60 + 1]), np.array([2**60])),
        ([X], [X, X]),
        ([X[0], X[1]], X),
        (X[:0], []),
        (X, None),
    ],
)
def test_differences_are_noticed(got, want):
    assert_same([want], [want])
    with pytest.raises(AssertionError):
        assert_same([got], [want])


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([3e200, 4.5e200, np.nan, np.inf], [3e200, 4e200, np.nan, np.inf], 0.1),
        ([0], [0], 0),
        ([], [], 0),
        ([1], [0], np.inf),
        ([np.nan], [1], np.inf),
        ([-np.inf], [np.inf], np.inf),
        ([[1]], [1], np.inf),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(np.array(got), np.array(want)) == pytest.approx(error)


def test_seeded_inputs_fit_their_ports():
    ports = [Port("x", "float16", ("n", "m")), Port("y", "float16", ("n", 1)), Port("ids", "int64", (64,))]
    feeds = seeded_inputs(ports, {"n": 5})
    assert [(x.dtype.name, x.shape) for x in feeds.values()] == [("float16", (5, 1))] * 2 + [("int64", (64,))]
    assert set(feeds["ids"]) == {0, 1}
    assert not np.array_equal(feeds["x"], feeds["y"])
    assert_same(feeds.values(), seeded_inputs(ports, {"n": 5}).values(), 0, 0)


@pytest.mark.parametrize(("dtype", "values"), [("uint8", range(8)), ("int2", range(-2, 2)), ("bool", range(2))])
def test_random_integers_cover_what_the_dtype_holds(dtype, values):
    assert set(random_array([200], dtype).astype(int)) == set(values)

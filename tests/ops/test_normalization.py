import ml_dtypes
import numpy as np
import pytest

from relay_onnx import ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, random
from tests.support.graphs import graph
from tests.support.releases import IS_OLD_ONNXRUNTIME, expected_if_old

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
STATISTICS = "float[3] scale, float[3] bias, float[3] mean, float[3] variance"


def statistics(*shape):
    return [random(*shape, seed=1), random(*shape, seed=2), random(*shape, seed=3), np.abs(random(*shape, seed=4))]


def standardized(x, axes, epsilon=1e-5):
    x = x.astype("float64")
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def test_batch_normalization():
    nodes = """
        a = BatchNormalization<epsilon=0.01>(x, scale, bias, mean, variance)
        b = BatchNormalization(matrix, scale, bias, mean, variance)
        c, running_mean, running_variance = BatchNormalization<training_mode=1, momentum=0.7>(x, scale, bias, m, v)"""
    model = graph(f"float[n,3,h,4] x, float[n,3] matrix, {STATISTICS}, float[3] m, float[3] v", nodes)
    rest = [*statistics(3), *statistics(3)[2:]]
    cross_check(model, [random(2, 3, 5, 4), random(2, 3), *rest], [random(1, 3, 1, 4), random(1, 3), *rest], **CLOSE)


def test_batch_normalization_of_a_vector_with_wider_statistics():
    constants = "float[1] scale = {2}, float[1] bias = {1}, double[1] mean = {3}, double[1] variance = {4}"
    model = graph("float16[3] x", "y = BatchNormalization<epsilon=0.0>(x, scale, bias, mean, variance)", constants)
    cross_check(model, [np.float16([1, 3, 7])], expected=[[np.float16([-1, 1, 5])]])


def test_batch_normalization_per_element_in_opset_7():
    inputs = f"float[2,3,4] x, {STATISTICS.replace('[3]', '[3,4]')}"
    model = graph(inputs, "y = BatchNormalization<spatial=0>(x, scale, bias, mean, variance)", opset=7)
    cross_check(model, [random(2, 3, 4), *statistics(3, 4)], **CLOSE)


def test_outputs_select_training_before_opset_14():
    nodes = "y, a, b, c, d = BatchNormalization<momentum=0.75>(x, scale, bias, mean, variance)"
    x, (scale, bias, mean, variance) = random(5, 3), statistics(3)
    running = [0.75 * mean + 0.25 * x.mean(0), 0.75 * variance + 0.25 * x.var(0)]
    expected = [(standardized(x, 0) * scale + bias).astype("float32"), *running, x.mean(0), x.var(0)]
    cross_check(graph(f"float[5,3] x, {STATISTICS}", nodes, opset=9), [x, *statistics(3)], expected=[expected], **CLOSE)


def test_layer_normalization():
    nodes = """
        last = LayerNormalization(x, row, row)
        unbiased = LayerNormalization<epsilon=0.1>(x, row)
        two, mean, inverse = LayerNormalization<axis=-2>(x, matrix, matrix)
        stretched = LayerNormalization<axis=1>(x, row, matrix)
        by_token = LayerNormalization(x, matrix, row)"""
    model = graph("float[n,3,5] x, float[5] row, float[3,5] matrix", nodes)
    datasets = [[random(n, 3, 5), random(5), random(3, 5)] for n in (2, 1)]
    expected = expected_if_old(model, datasets)  # it does not broadcast every scale
    cross_check(model, *datasets, expected=expected, **CLOSE)


def test_a_large_mean_does_not_cancel_the_variance():
    nodes = """
        a = LayerNormalization(x, four)  b = InstanceNormalization(x, ones, zeros)
        c = GroupNormalization<num_groups=2>(x, ones, zeros)  d = MeanVarianceNormalization<axes=[2]>(x)"""
    constants = "float[4] four = {1, 1, 1, 1}, float[2] ones = {1, 1}, float[2] zeros = {0, 0}"
    x = np.float32([[[40001, 39999, 40003, 39997], [-70002, -70000, -69998, -70000]]])
    expected = [standardized(x, 2, epsilon).astype("float32") for epsilon in (1e-5, 1e-5, 1e-5, 0)]
    cross_check(graph("float[1,2,4] x", nodes, constants), [x], expected=[expected])


@pytest.mark.parametrize(
    ("name", "dtype", "rtol"), [("float16", np.float16, 1e-3), ("bfloat16", ml_dtypes.bfloat16, 8e-3)]
)
def test_half_statistics_are_taken_in_float32(name, dtype, rtol):
    model = graph(f"{name}[2,8] x, {name}[8] scale", "y, mean = LayerNormalization(x, scale)")
    x = (1000 * random(2, 8)).astype(dtype)
    expected = [standardized(x, 1).astype(dtype), x.astype("float32").mean(1, keepdims=True)]
    cross_check(model, [x, np.ones(8, dtype)], expected=[expected], rtol=rtol)


def test_instance_group_and_local_normalization():
    nodes = """
        a = InstanceNormalization<epsilon=0.01>(x, scale, bias)
        b = GroupNormalization<num_groups=2>(x, scale, bias)
        c = LRN<size=3, alpha=0.5, beta=0.6, bias=2.0>(x)
        d = MeanVarianceNormalization(x)  e = MeanVarianceNormalization<axes=[1, 3]>(x)"""
    model, rest = graph("float[n,6,h,3] x, float[6] scale, float[6] bias", nodes), statistics(6)[:2]
    cross_check(model, [random(2, 6, 4, 3), *rest], [random(1, 6, 2, 3), *rest], **CLOSE)


def test_an_even_lrn_window_reaches_further_ahead():
    model = graph("float[1,3,1] x", "y = LRN<size=2, alpha=2.0, beta=1.0, bias=0.0>(x)")
    assert_same(interpreter(model)([np.float32([[[1], [2], [3]]])]), [np.float32([[[1 / 5], [2 / 13], [3 / 9]]])])


def test_group_normalization_scales_each_group_in_opset_18():
    x, scale, bias = random(2, 6, 3), random(2, seed=1), random(2, seed=2)
    expected = standardized(x.reshape(2, 2, 9), 2) * scale[:, None] + bias[:, None]
    model = graph("float[2,6,3] x, float[2] s, float[2] b", "y = GroupNormalization<num_groups=2>(x, s, b)", opset=18)
    cross_check(model, [x, scale, bias], expected=[[expected.reshape(x.shape).astype("float32")]], **CLOSE)


def test_rms_and_lp_normalization():
    rms = "a = RMSNormalization(x, row)  b = RMSNormalization<axis=1, epsilon=0.1>(x, row)"
    lp = "c = LpNormalization(x)  d = LpNormalization<p=1, axis=1>(x)"
    sparse = random(2, 3, 4) * np.float32([0, 1])[:, None, None]
    datasets = [[random(1, 3, 4), random(4)], [sparse, random(4)]]
    model = graph("float[n,3,4] x, float[4] row", rms, opset=23)
    cross_check(model, *datasets, expected=expected_if_old(model, datasets))  # it does not broadcast every scale
    # The old onnxruntime lacks the later version, and the evaluator of its time forgets the absolute values.
    cross_check(graph("float[n,3,4] x, float[4] row", lp, opset=21 if IS_OLD_ONNXRUNTIME else 23), *datasets)


def test_mean_variance_normalization_has_an_epsilon_in_opset_29():
    model = graph("float[2] x", "y = MeanVarianceNormalization<axes=[0], epsilon=1.0>(x)", opset=29)
    cross_check(model, [np.float32([1, 7])], expected=[[np.float32([-0.75, 0.75])]])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("GroupNormalization<num_groups=2>(x, v, v)", "3 channels cannot be split into 2 groups"),
        ("LayerNormalization(x, v)", "cannot broadcast"),
        ("LayerNormalization<axis=3>(x, v)", "out of range"),
        ("InstanceNormalization(x, x, v)", "number of channels"),
        ("LpNormalization<p=3>(x)", "1 or 2"),
    ],
)
def test_malformed(node, message):
    with pytest.raises(ModelError, match=message):
        import_model(graph("float[2,3,4] x, float[3] v", f"y = {node}"))

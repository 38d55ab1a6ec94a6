import numpy as np
import pytest

from relay_onnx import InputError
from tests.support.checking import assert_same, cross_check, interpreter, random
from tests.support.graphs import graph


def labels(*shape, dtype="int64"):
    return (random(*shape, dtype="uint8") % 4).astype(dtype)


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_reductions_weights_and_ignored_labels(op):
    nodes = f"""
        a = {op}(x, target)  b = {op}<reduction="sum">(x, target, weight)
        c = {op}<ignore_index=2>(x, target, weight)  d = {op}<reduction="none", ignore_index=1>(x, target)"""
    model, weight = graph("float[n,4,m] x, int64[n,m] target, float[4] weight", nodes), np.float32([1, 2, 3, 0.5])
    cross_check(model, [random(3, 4, 5), labels(3, 5), weight], [random(1, 4, 7), labels(1, 7), weight])


def test_log_probabilities_and_an_ignored_label_that_is_no_class():
    nodes = "loss, log_prob = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, target)"
    model = graph("float[3,4] x, int32[3] target", nodes, opset=12)
    cross_check(model, [random(3, 4), np.int32([3, -100, 0])])
    with pytest.raises(InputError, match="out of range"):
        interpreter(model)([random(3, 4), np.int32([4, -100, 0])])


def test_an_ignored_row_may_hold_anything():
    model = graph("float[2,2] x, int64[2] target", "y = NegativeLogLikelihoodLoss<ignore_index=0>(x, target)")
    assert_same(interpreter(model)([np.float32([[np.nan, np.inf], [-np.inf, -2]]), np.array([0, 1])]), [np.float32(2)])

import numpy as np
import pytest

from relay_onnx import ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, random
from tests.support.graphs import graph


def test_batches_of_open_order():
    needs_pivoting = np.float32([[[0, 1, 0], [0, 0, 2], [3, 0, 0]], [[1e-20, 1, 0], [1, 1, 0], [0, 0, 1]]])
    singular = np.float32([[[1, 2], [2, 4]], [[0, 0], [0, 5]]])
    datasets = [random(3, 6, 6)], [random(1, 1, 1)], [needs_pivoting], [singular]
    cross_check(graph("float[b,n,n] x", "y = Det(x)"), *datasets, rtol=1e-4)


def test_one_matrix_of_doubles():
    x = random(9, 9, dtype="float64")
    cross_check(graph("double[9,9] x", "y = Det(x)"), [x], expected=[[np.linalg.det(x)]], rtol=1e-12)


@pytest.mark.parametrize("order", ["0", "n"])
def test_an_empty_matrix_has_determinant_one(order):
    run = interpreter(graph(f"float[2,{order},{order}] x", "y = Det(x)"))
    assert_same(run([random(2, 0, 0)]), [np.float32([1, 1])])


def test_a_matrix_must_be_square():
    with pytest.raises(ModelError, match="height and the width"):
        import_model(graph("float[2,3] x", "y = Det(x)"))

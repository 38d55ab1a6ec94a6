import random as standard_random

import numpy as np
import onnx
import pytest

from relay_onnx.tuning import race, run
from tests.support.checking import parse, random


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    """No test goes by a timing, so races are as short as can be."""
    monkeypatch.setattr(race, "_TURN_SECONDS", 0)
    monkeypatch.setattr(run.Run, "_confirming_seconds", 0)


@pytest.fixture(autouse=True)
def seeded():
    """AutoTVM draws from both global generators."""
    standard_random.seed(0)
    np.random.seed(0)


@pytest.fixture
def dense():
    model = parse("g(float[13,40] x) => (float[13,24] y) { p = MatMul(x, w) y = Relu(p) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(40, 24), "w"))
    return model

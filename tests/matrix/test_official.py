import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

from tests.matrix.cases import Case, simple_cases
from tests.matrix.official import judge, run_cases
from tests.support.checking import parse

X = np.array([[-1, 2]], np.float32)


def case(text, inputs, outputs, name="test"):
    return Case("node", name, parse(text, my=1).SerializeToString(), [(inputs, outputs)], 1e-3, 1e-7)


NEG = "g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"
AXES = "g (float[1, 2] x, int64[n] axes) => (float[2] y) { y = Squeeze(x, axes) }"


@pytest.mark.parametrize(
    ("given", "outcome"),
    [
        (case(NEG, [X], [-X]), "pass"),
        (case(NEG, [X], [X]), "wrong"),
        (case(NEG, [X], [X], "test_bernoulli"), "exempt"),
        (case(NEG, [X], [X[0]], "test_bernoulli"), "wrong"),
        (case(NEG, [X[0]], [-X]), "error"),
        (case(AXES, [X, np.array([0])], [X[0]]), "frozen"),
        (case(NEG.replace("Neg", "my.Own"), [X], [X]), "refused"),
    ],
)
def test_outcomes(given, outcome):
    assert judge(given, "llvm")[0] == outcome


def test_the_simple_models_are_read():
    relu = {given.name: given for given in simple_cases()}["test_single_relu_model"]
    (([x], [y]),) = relu.datasets
    np.testing.assert_array_equal(y, np.maximum(x, 0))


def unreliable(given, target):
    if given.name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    while given.name == "hang":
        time.sleep(1)
    return "pass", ""


def test_a_run_survives_crashes_and_hangs():
    cases = [replace(case(NEG, [X], [-X]), name=name) for name in ("crash", "hang", "pass")]
    results = run_cases(cases, "llvm", workers=1, timeout=2, judge=unreliable)
    assert [(result.case, result.outcome) for result in results] == [(given.name, given.name) for given in cases]

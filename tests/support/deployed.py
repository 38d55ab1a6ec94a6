"""What the tests of the runtime and of the command line share: a few small models, and new processes."""

import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest

from relay_onnx.runtime.installed import installed_dialect
from tests.support.checking import parse, random

relax_only = pytest.mark.skipif(installed_dialect() != "relax", reason="this is a feature of the Relax runtime")

WEIGHTS = random(64, 96) / 8

LOOKUP = parse("""g (float[n] x, int64[n] index) => (float[n] y) <int64[1] first = {0}, int64 one = {1}> {
    picked = Gather(x, index)
    pair = Unsqueeze(x, first)
    other = Unsqueeze(picked, first)
    both = Concat<axis = 0>(pair, other)
    y = Gather(both, one)
}""")
"""What interface.c takes: y = x[index], with inputs that must be equally long."""

LOG = parse("""g (float[2, length] past, float[2, new] x, int64 index) => (float[2, ?] present, float[2] y)
    { present = Concat<axis = 1>(past, x) y = Gather<axis = 1>(present, index) }""")
"""What state.c takes."""


def lacking(reason):
    """CI installs the tools, so there a test that cannot run is a failure."""
    (pytest.fail if os.environ.get("RELAY_TEST_ALL_TOOLS") else pytest.skip)(reason)


def tool(name):
    """Its path."""
    return shutil.which(name) or lacking(f"needs {name}")


def dense(rows="n", weights=WEIGHTS):
    """Relu(x @ weights + bias). With an open number of rows, its kernel is parallel."""
    model = parse(
        f"g (float[{rows}, 64] x, float[{rows}, 1] bias) => (float[{rows}, 96] y)"
        "{ product = MatMul(x, w) total = Add(product, bias) y = Relu(total) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def dense_case(rows, weights=WEIGHTS):
    """Inputs for `dense`, and the right output."""
    x, bias = random(rows, 64), random(rows, 1)
    return {"x": x, "bias": bias}, np.maximum(x.astype(np.float64) @ weights + bias, 0)


def assert_runs_dense(model, rows=5, weights=WEIGHTS):
    inputs, expected = dense_case(rows, weights)
    np.testing.assert_allclose(model.run(inputs)[0], expected, rtol=1e-5, atol=1e-5)


def python(code, *arguments, **options):
    """Run code in a new process, which must succeed in good time, and give what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False, **options)
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout[-2000:]}\n{result.stderr[-4000:]}"
    return result.stdout

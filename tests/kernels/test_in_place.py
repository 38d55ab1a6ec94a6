"""A scatter writes into its operand where nothing else needs that, and only there."""

import numpy as np
import pytest

import relay_onnx
from relay_onnx.building import compile_module
from relay_onnx.core import ops
from relay_onnx.schedule.fusion import Kernel
from tests.support.checking import cross_check, parse, random

LOOP = """y = Loop(three, "", START) <body = b (int64 i, bool go, float[6, 4] s) => (bool on, float[6, 4] t) {
    on = Identity(go) t = ScatterND<reduction = "add">(TARGET, rows, u) }>"""

# The nodes, and how many times the operand is certainly copied.
GRAPHS = {
    "dead": ("a = Softmax(x) y = ScatterND(a, rows, u) z = Neg(u)", 0),
    "twice": ('a = Softmax(x) b = ScatterND(a, rows, u) y = ScatterND<reduction = "add">(b, rows, u) z = Neg(u)', 0),
    "an input": ("y = ScatterND(x, rows, u) z = Neg(u)", 0),
    "needed later": ("a = Softmax(x) y = ScatterND(a, rows, u) z = Sub(y, a)", 1),
    "an output too": ("z = Softmax(x) y = ScatterND(z, rows, u)", 1),
    "read by its updates": ("a = Softmax(x) v = Gather(a, others) y = ScatterND(a, rows, v) z = Neg(u)", 1),
    "seen through a view": ("a = Softmax(x) t = Transpose(a) y = ScatterND(a, rows, u) z = MatMul(t, y)", 1),
    "returned by a branch": (
        """a = Softmax(x)
        b = If(flag) <then_branch = p () => (r) { r = Identity(a) }, else_branch = q () => (s) { s = Neg(a) }>
        v = Gather(b, others) y = ScatterND(a, rows, v) z = Sub(y, b)""",
        0,
    ),
    "a loop's state": (f"z = Softmax(x) {LOOP.replace('START', 'z').replace('TARGET', 's')}", 0),
    "captured by a loop": (f"a = Softmax(x) z = Neg(u) {LOOP.replace('START', 'x').replace('TARGET', 'a')}", 1),
}


@pytest.mark.parametrize(("nodes", "copies"), GRAPHS.values(), ids=GRAPHS)
def test_scatters(nodes, copies):
    model = parse(f"""g (float[6, 4] x, int64[2, 1] rows, float[2, 4] u, bool flag) => (y, z)
        <int64 three = {{3}}, int64[2] others = {{4, 1}}> {{ {nodes} }}""")
    inputs = [random(6, 4), np.array([[1], [4]]), random(2, 4), np.array(True)]
    cross_check(model, inputs, inputs)
    assert np.array_equal(inputs[0], random(6, 4))
    schedule = compile_module(relay_onnx.from_onnx(model)[0], "llvm", {}).schedule
    assert sum(isinstance(step, Kernel) and step.root.op is ops.COPY for step, _ in schedule.walk()) == copies

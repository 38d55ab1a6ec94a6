import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError, register_op
from relay_onnx.importer import registry
from tests.support.checking import assert_same, interpreter, oracle, parse, random, runner

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    registry.load_builtins()
    monkeypatch.setattr(registry, "_converters", copy.deepcopy(registry._converters))


def using(node, outputs="y", version=1, opset=21):
    return parse(f"g (float[n, 4] x) => ({outputs}) {{ {outputs} = {node} }}", opset, com_example=version)


def test_the_examples_of_the_manual():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-an-operator.md").read_text(), re.DOTALL)
    x = random(3, 4)
    tanh_gelu = oracle(using('Gelu<approximate="tanh">(x)'), [x])
    exec("\n".join(example for example in examples if "register_op" in example), {})
    gated = runner(using("com.example.GatedUnit<sharpness=2.0>(x, x)", opset=11))([x])
    assert_same(gated, [2 * x[:, :2] / (1 + np.exp(-4 * x[:, 2:]))])
    assert_same(interpreter(using("Gelu(x)"))([x]), tanh_gelu)


def test_it_wins_over_built_in_converters_that_have_not_loaded_yet():
    script = """
import relay_onnx, onnx
relay_onnx.register_op("Relu")(lambda op, x: -x)
from relay_onnx.importer import import_model
model = onnx.parser.parse_model('<opset_import: ["": 21]> g (float[2] x) => (y) { y = Relu(x) }')
print(*(node.op.name for node in import_model(model).graph.nodes))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "neg\n"


def test_versions_and_the_order_of_registration():
    register_op("Step", domain="com.example", since=2)(lambda op, x: x + 1)
    register_op("Step", domain="com.example", since=3, until=4)(lambda op, x: x + 2)
    zeros = np.zeros((1, 4), "float32")
    assert [interpreter(using("com.example.Step(x)", version=v))([zeros])[0].max() for v in (2, 3, 4)] == [1, 2, 1]
    with pytest.raises(UnsupportedError, match=r"register_op.*\n.*com\.example\.Step"):
        interpreter(using("com.example.Step(x)", version=1))


def test_inputs_and_attributes_of_standard_operators():
    @register_op("Mixed", domain="com.example", opset=11)
    def mixed(op, x, *, table):
        flat = op.Reshape(op.Clip(x, None, 0), [x.shape[0] * 4])
        _, order = op.TopK(x, [1])
        total = op.ReduceSum(x, axes=[1], keepdims=0) * op.Constant(value=table)
        return flat, op.Cast(op.Add(order, np.int64(1)), to=x.dtype), total, op.Mish(x[0])

    x = random(3, 4)
    results = interpreter(using("com.example.Mixed<table=float[1] {2}>(x)", "a, b, c, d"))([x])
    order = (x.argmax(1)[:, None] + 1).astype("float32")
    assert_same(results, [np.minimum(x, 0).ravel(), order, 2 * x.sum(1), x[0] * np.tanh(np.log1p(np.exp(x[0])))])


def refuse(op, x):
    raise UnsupportedError("not today")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (refuse, UnsupportedError, "not today"),
        (lambda op, x: op.Sigmoidal(x), InputError, "op.Sigmoidal is not a standard ONNX operator"),
        (lambda op, x: x if x > 0 else -x, InputError, "no truth value"),
        (lambda op, x: None, InputError, "must return tensors, not None"),
        (lambda op, x: np.ones(2), InputError, "must return tensors"),
        (lambda op, x: op.Relu(x, slope=2), ModelError, "in op.Relu: unknown attribute 'slope'"),
        (lambda op, x, w: x, ModelError, "the input 'w' is missing"),
        (lambda op, x, *, k: x, ModelError, "the attribute 'k' is missing"),
        (lambda op: op, ModelError, "takes at most 0"),
    ],
)
def test_a_faulty_converter_is_reported_with_its_node(function, error, message):
    register_op("Faulty", domain="com.example")(function)
    with pytest.raises(error, match=rf"^node '\w+' \(com.example.Faulty, opset 1\): .*{message}") as caught:
        interpreter(using("com.example.Faulty(x)"))
    assert str(caught.value).count("node '") == 1


def test_the_converters_own_exception_is_the_cause():
    register_op("Faulty", domain="com.example")(lambda op, x: 1 // 0)
    with pytest.raises(InputError) as caught:
        interpreter(using("com.example.Faulty(x)"))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: register_op(refuse), "takes the name of an operator"),
        (lambda: register_op("A", since=3, until=3), "a range of versions"),
        (lambda: register_op("A", opset=999), "`opset` must be"),
        (lambda: register_op("A")("text"), "a converter is a function"),
        (lambda: register_op("A")(lambda: None), "first parameter is `op`"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse()

"""Long graphs. Work is counted in Python calls, which unlike time does not depend on the machine."""

import cProfile

import numpy as np

from relay_onnx.core import dims
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, interpreter, oracle, parse, random

LINKS = [
    "v{next} = Add(v{k}, x)",
    "s{k} = Shape(v{k}) v{next} = Reshape(v{k}, s{k})",
    "v{next} = Neg(v{k})",
    "v{next} = Abs(v{k})",
]


def chain(nodes):
    """Four links hold five nodes, and add x to a positive value."""
    links = nodes * 4 // 5
    body = "\n".join(LINKS[k % 4].format(k=k, next=k + 1) for k in range(links))
    return parse(f"g (float[n] v0, float[n] x) => (float[n] v{links}) {{ {body} }}")


def calls(model):
    with cProfile.Profile() as profile:
        import_model(model)
    return sum(entry.callcount for entry in profile.getstats())


def test_a_long_chain_needs_no_recursion():
    x = np.float32([1, 2])
    assert_same(interpreter(chain(5000))([x, x]), [1001 * x])


def test_sizes_stay_simple_however_many_layers_write_them():
    layers = {
        "halving": "v{next} = MaxPool<kernel_shape = [3], pads = [1, 1], strides = [2]>(v{k})",
        "nesting": "v{next} = MaxPool<kernel_shape = [3], pads = [2, 2], strides = [2], ceil_mode = 1>(v{k})",
        "branching": """down{k} = MaxPool<kernel_shape = [1], strides = [2]>(v{k})
            twice{k} = Concat<axis = 2>(down{k}, v{k})
            v{next} = MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(twice{k})""",
    }
    for layer in layers.values():
        body = " ".join(layer.format(k=k, next=k + 1) for k in range(150))
        model = parse(f"g (float[1, 2, t] v0) => (v150) {{ {body} }}")
        sizes = [size for node in import_model(model).graph.nodes for x in node.outputs for size in x.shape]
        assert max(map(dims.complexity, sizes)) < 150
        assert_same(interpreter(model)([random(1, 2, 99)]), oracle(model, [random(1, 2, 99)]))


def test_arithmetic_on_sizes_stays_simple_too():
    step = "a{k} = Div(v{k}, two) b{k} = Div(v{k}, three) c{k} = Add(a{k}, b{k}) v{next} = Add(c{k}, three)"
    body = " ".join(step.format(k=k, next=k + 1) for k in range(40))
    model = parse(f"g (float[n] x) => (v40) <int64 two = {{2}}, int64 three = {{3}}> {{ v0 = Size(x) {body} }}")
    assert_same(interpreter(model)([random(1000)]), oracle(model, [random(1000)]))


def test_work_grows_linearly():
    import_model(chain(5))  # loads the converters
    assert calls(chain(2000)) < 8.5 * calls(chain(250))

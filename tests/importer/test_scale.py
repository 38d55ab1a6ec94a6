"""Long graphs. Work is counted in Python calls, which unlike time does not depend on the machine."""

import cProfile

import numpy as np

from relay_onnx.importer import import_model
from tests.support.checking import assert_same, interpreter, parse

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


def test_work_grows_linearly():
    import_model(chain(5))  # loads the converters
    assert calls(chain(2000)) < 8.5 * calls(chain(250))

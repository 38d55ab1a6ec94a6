import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from tests.support.checking import cross_check, interpreter, parse, random

BODY = """body = b (float[2] sum, float[2] p, float[2] q) => (float[2] next, float[2] running, float[2] product) {
    product = Mul(p, q)
    next = Add(sum, product)
    running = Identity(next)
}"""


def scan(attributes):
    return parse(f"""g (float[2] start, float[n, 2] x, float[2, m] y) => (float[2] z, float[?, ?] u, float[?, ?] v) {{
        z, u, v = Scan<{attributes}, {BODY}>(start, x, y)
    }}""")


def batched(lengths):
    return parse(
        f"""g ({"int64[b] lengths, " if lengths else ""}float[b, 2] start, float[b, n, 2] x, float[b, n, 2] y)
            => (float[b, 2] z, float[b, n, 2] u, float[b, n, 2] v) {{
            z, u, v = Scan<num_scan_inputs = 2, directions = [0, 1], {BODY}>({lengths or '""'}, start, x, y)
        }}""",
        opset=8,
    )


def test_axes_and_directions():
    model = scan(
        "num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [0, 1], "
        "scan_output_axes = [-1, 0], scan_output_directions = [1, 0]"
    )
    cross_check(model, *([random(2), random(n, 2), random(2, n)] for n in (5, 1)))


def test_nothing_to_scan():
    empty = np.empty((0, 2), "float32")
    model = scan("num_scan_inputs = 2, scan_input_axes = [0, 1]")
    for shape in ({}, {"n": 0, "m": 0}):
        cross_check(model, [random(2), empty, empty.T], expected=[[random(2), empty, empty]], shape=shape)


def test_lengths_must_agree():
    with pytest.raises(InputError, match="lengths of the scan inputs"):
        interpreter(scan("num_scan_inputs = 2, scan_input_axes = [0, 1]"))([random(2), random(3, 2), random(2, 4)])


def test_opset_8_has_a_batch():
    cross_check(batched(""), [random(3, 2), random(3, 4, 2), random(3, 4, 2, seed=1)])


def test_opset_8_pads_short_sequences():
    data = [random(3, 2), random(3, 4, 2), random(3, 4, 2, seed=1)]
    cross_check(batched("lengths"), [np.array([4, 1, 3]), *data])
    with pytest.raises(InputError, match="sequence_lens"):
        interpreter(batched("lengths"))([np.array([4, 5, 3]), *data])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [("num_scan_inputs = 4", "between 1 and 3"), ("num_scan_inputs = 2, scan_input_axes = [0]", "must have 2 entries")],
)
def test_malformed(attributes, message):
    with pytest.raises(ModelError, match=message):
        import_model(scan(attributes))

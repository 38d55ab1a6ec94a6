import ml_dtypes
import numpy as np
import pytest

import relay_onnx
from relay_onnx.runtime.containers import pack, unpack
from relay_onnx.signature import ANY_RANK, Port
from tests.support.checking import assert_same, parse, random

ROWS = Port("s", "float32", ("n", 3), "sequence")


def test_the_layout():
    port = Port("s", "int8", ANY_RANK, "optional_sequence")
    assert [tensor.name for tensor in port.tensors] == ["s.present", "s.data", "s.table"]
    expected = [np.array(True), np.int8([7, 1, 2]), np.array([[1, -1, -1], [2, 1, 2], [0, 0, -1]])]
    assert_same(pack(port, [np.int8(7), np.int8([[1, 2]]), np.int8([])]), expected)


def test_unpacking_undoes_packing():
    optional, plain = Port("o", "float32", (), "optional"), Port("x", "float32", (2,))
    ports, values = (
        [ROWS, optional, plain, optional, ROWS],
        [[random(0, 3), random(2, 3)], None, random(2), random(), []],
    )
    assert_same(
        unpack(ports, [x for port, value in zip(ports, values, strict=True) for x in pack(port, value)]), values
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (random(2, 3), "pass a list of arrays, not ndarray"),
        (None, "pass a list of arrays, not NoneType"),
        ([random(2, 4)], r"takes arrays of float32\[n, 3\], not float32\[2, 4\]"),
        ([random(3)], r"not float32\[3\]"),
        ([random(2, 3, dtype="float64")], "not float64"),
        (["text"], "not str"),
    ],
)
def test_what_does_not_fit(value, message):
    with pytest.raises(relay_onnx.InputError, match=f"the input 's' .*{message}"):
        pack(ROWS, value)


def test_through_an_exported_library(tmp_path):
    model = parse("""g (seq(bfloat16[?]) s, optional(bfloat16[2]) x) => (seq(bfloat16[?]) t, optional(bfloat16[2]) y) {
        t = SequenceErase(s)
        y = Identity(x)
    }""")
    relay_onnx.compile(model).export(tmp_path / "model.so")
    library = relay_onnx.load(tmp_path / "model.so")
    assert [port.kind for port in library.inputs] == [port.kind for port in library.outputs] == ["sequence", "optional"]
    items = [np.arange(n).astype(ml_dtypes.bfloat16) for n in (3, 1, 2)]
    assert_same(library.run({"s": items, "x": items[2]}), [items[:2], items[2]])
    assert_same(library.run({"s": items[:1]}), [[], None])

"""A failed check gives the sizes that it failed on, and made-up inputs fail none."""

import onnx
import pytest

import relay_onnx
from relay_onnx import InputError
from relay_onnx.cli import main
from relay_onnx.importer import import_model
from tests.support.checking import parse, random
from tests.support.graphs import graph, ints


def test_errors_print_sizes_rather_than_formulas(tmp_path):
    model = graph(
        "float[1, 1, t] x, int64[1] at",
        """_frames = MaxPool<kernel_shape = [256], strides = [64]>(x)
        rows = Reshape(_frames, triples)
        picked = Gather<axis = 2>(_frames, at)""",
        "int64[2] triples = {-1, 3}",
    )
    model.graph.node[1].name = "{rows} 100%s"
    relay_onnx.compile(model).export(tmp_path / "model.so")
    run = relay_onnx.load(tmp_path / "model.so").run
    for length, at, message in [
        (10, 0, "node '_frames': the number of windows that fit the input must not be negative, but is -3"),
        (896, 0, "node '{rows} 100%s': cannot reshape [1, 1, 11] to [3, 3]"),
        (960, 12, "node 'picked': an index is out of range for a dim of 12"),
    ]:
        with pytest.raises(InputError) as raised:
            run({"x": random(1, 1, length), "at": ints(at)})
        assert str(raised.value) == message


@pytest.mark.parametrize(
    ("inputs", "nodes", "sizes"),
    [
        ("float[n, 3] x", "y = Relu(x)", {}),
        ("float[n, k] x, float[37, 2] w", "y = MatMul(x, w)", {"k": 37}),
        ("float[n, 1, h, w] x", "y = MaxPool<kernel_shape = [7, 3], strides = [4, 4]>(x)", {"h": 7, "w": 3}),
        ("float[n, 1, h, w] x", "y = SpaceToDepth<blocksize = 16>(x)", {"h": 16, "w": 16}),
        (
            "float[n, 1, t] x",
            """_down = MaxPool<kernel_shape = [1], strides = [8]>(x)
            _up = Resize(_down, "", eight)
            y = Concat<axis = 1>(x, _up)""",
            {"t": 8},
        ),
        (
            "float[n, 1, t] x, bool c",
            """y = If(c) <
                then_branch = a () => (p) { p = MaxPool<kernel_shape = [3]>(x) },
                else_branch = b () => (q) { q = MaxPool<kernel_shape = [6]>(x) }>""",
            {"t": 6},
        ),
    ],
)
def test_example_sizes(inputs, nodes, sizes):
    signature = import_model(graph(inputs, nodes, "float[3] eight = {1, 1, 8}")).signature
    assert dict(signature.example_sizes) == sizes


def test_commands_generate_valid_inputs(tmp_path, capsys):
    onnx.save(parse("g (float[n, 1, t] x) => (y) { y = MaxPool<kernel_shape = [200]>(x) }"), tmp_path / "m.onnx")
    assert main(["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.so")]) == 0
    assert main(["check", str(tmp_path / "m.onnx"), "--library", str(tmp_path / "m.so")]) == 0
    assert "generated with n = 1, t = 200" in capsys.readouterr().err

"""The shape arithmetic that exporters write folds away, even over open dims."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, parse, random
from tests.support.graphs import graph, ints

NUMBERS = """
    int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, int64[1] third = {2},
    int64[1] minus = {-1}, int64[1] start = {-9223372036854775807}, int64[2] pairs = {-1, 2}"""

MERGE_LEADING_DIMS = """
    _shape = Shape (x)
    _batch = Gather (_shape, zero)
    _length = Gather (_shape, one)
    _rows = Mul (_batch, _length)
    _head = Unsqueeze (_rows, first)
    _width = Slice (_shape, third, fourth)
    _half = Div (_width, third)
    _target = Concat <axis = 0> (_head, _half, minus)
    y = Reshape (x, _target)"""

EXPAND_AS_TORCH_DOES = """
    _leading = Shape <end = 1> (x)
    _asked = Concat <axis = 0> (_leading, minus, minus, minus)
    _rank = Shape (_asked)
    _ones = ConstantOfShape <value = int64[1] {1}> (_rank)
    _minuses = Mul (_ones, minus)
    _is_kept = Equal (_asked, _minuses)
    _target = Where (_is_kept, _ones, _asked)
    y = Expand (x, _target)"""

PAD_AS_TORCH_DOES = """
    _length = Shape <start = 1, end = 2> (x)
    _given = Concat <axis = 0> (first, second, _length, first)
    _rest = ConstantOfShape <value = int64[1] {0}> (third)
    _all = Concat <axis = 0> (_given, _rest)
    _pairs = Reshape (_all, pairs)
    _reversed = Slice (_pairs, minus, start, first, minus)
    _sides = Transpose (_reversed)
    _flat = Reshape (_sides, minus)
    _pads = Cast <to = 7> (_flat)
    y = Pad (x, _pads)"""

POSITIONS = """
    _shape = Shape (x)
    _length = Gather (_shape, one)
    y = Range (zero, _length, one)"""

FLOAT_POSITIONS = """
    _shape = Shape (x)
    _length = Gather (_shape, one)
    _start = Cast <to = 1> (zero)
    _limit = Cast <to = 1> (_length)
    _delta = Cast <to = 1> (one)
    y = Range (_start, _limit, _delta)"""


@pytest.mark.parametrize(
    ("nodes", "left", "result"),
    [
        (MERGE_LEADING_DIMS, ["reshape"], "float32[b*t, 2, 2]"),
        (EXPAND_AS_TORCH_DOES, ["broadcast"], "float32[b, b, t, 4]"),
        (PAD_AS_TORCH_DOES, ["pad"], "float32[b, 2*t, 5]"),
        (POSITIONS, ["iota"], "int64[t]"),
        (FLOAT_POSITIONS, ["iota", "cast"], "float32[t]"),
    ],
    ids=["reshape", "expand", "pad", "range", "float range"],
)
def test_only_the_operator_itself_is_left(nodes, left, result):
    model = graph("float[b, t, 4] x", nodes, f"{NUMBERS}, int64[1] fourth = {{3}}")
    imported = import_model(model).graph
    assert [node.op.name for node in imported.nodes if node.op.name != "check"] == left
    assert all(node.inputs[0].is_known for node in imported.nodes if node.op.name == "check")
    assert str(imported.outputs[0].type) == result
    cross_check(model, [random(2, 3, 4)], [random(1, 5, 4)])


def test_shapes_broadcast_and_index_like_any_tensor():
    nodes = """
        _matrix = Shape (x)
        _vector = Shape (table)
        _scalar = Shape (scalar)
        _sum = Add (_matrix, _vector)
        _nothing = Add (_scalar, _vector)
        filled = ConstantOfShape (_sum)
        single = ConstantOfShape (_nothing)
        picked = Gather (table, _matrix)"""
    model = graph("float[n, 2] x, float[5] table, float scalar", nodes)
    cross_check(model, [random(4, 2), random(5), random()], [random(0, 2), random(5), random()])


def test_shapes_fold_through_functions():
    text = """
        g (float[n, 1] x, float[1, m] like) => (y) { size = own.Size (like)  y = Expand (x, size) }
        <domain: "own", opset_import: ["": 21]> Size (tensor) => (size) { size = Shape (tensor) }"""
    model = parse(text, own=1)
    assert [node.op.name for node in import_model(model).graph.nodes] == ["broadcast"]
    cross_check(model, [random(2, 1), random(1, 3)])


STEPS = [
    *(f"{{out}} = {name} ({{a}}, {{b}})" for name in ("Add", "Sub", "Min", "Max")),
    *(f"{{out}} = {name} ({{a}})" for name in ("Neg", "Abs", "Sign", "Relu")),
    "{out} = Mul ({a}, numbers)",
    "{out} = Mul ({a}, _sizes)",
    "{out} = Div ({a}, divisors)",
    "{out} = Mod ({a}, divisors)",
    "{out} = Mod <fmod = 1> ({a}, divisors)",
    "{out} = Gather ({a}, order)",
    "_{out} = Add (_sizes, one)\n {out} = Div ({a}, _{out})",
    "_{out} = Add (_sizes, one)\n {out} = Mod ({a}, _{out})",
    "_{out} = Less ({a}, {b})\n {out} = Where (_{out}, {b}, numbers)",
    "_{out} = Equal ({a}, {b})\n {out} = Cast <to = 7> (_{out})",
    "_{out} = Cast <to = 3> ({a})\n {out} = Cast <to = 7> (_{out})",
    "_{out} = ReduceSum ({a})\n {out} = Sub ({b}, _{out})",
]


@st.composite
def programs(draw):
    names, lines = ["_sizes", "numbers"], []
    for position, step in enumerate(draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5))):
        lines.append(
            step.format(out=f"v{position}", a=names[-1] if position else "_sizes", b=draw(st.sampled_from(names)))
        )
        names.append(f"v{position}")
    return "\n".join(lines)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(programs(), st.lists(st.sampled_from([0, 1, 2, 3, 7, 130]), min_size=3, max_size=3))
def test_folding_agrees_with_running(program, shape):
    """The same arithmetic on a run-time tensor, on open dims and on fixed ones."""
    constants = (
        "int64[3] numbers = {-2, 0, 5}, int64[3] divisors = {2, -3, 4}, int64[3] order = {2, -3, 1}, int64 one = {1}"
    )
    ran = interpreter(graph("int64[3] _sizes", program, constants))([ints(*shape)])
    model = graph("bool[a, b, c] x", f"_sizes = Shape (x)\n{program}", constants)
    x = np.zeros(shape, bool)
    assert_same(interpreter(model)([x]), ran)
    assert_same(interpreter(model, shape={"x": shape})([x]), ran)
    assert not import_model(model, shape={"x": shape}).graph.nodes

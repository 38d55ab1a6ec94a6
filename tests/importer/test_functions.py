"""A model's own functions."""

import numpy as np
import pytest

from relay_onnx import ModelError, UnsupportedError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, parse, random

HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def with_functions(graph, *functions):
    return parse("\n".join([graph, *(f"{HEADER} {function}" for function in functions)]), local=1)


def test_attribute_references_defaults_and_nested_calls():
    model = with_functions(
        """g (float[n] x) => (given, default, omitted, passed) {
            given = local.Leak<slope = 0.5>(x)
            default = local.Leak(x)
            omitted = local.Twice(x)
            passed = local.Twice<factor = 3.0>(x)
        }""",
        "Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }",
        """Twice <factor> (x) => (y) {
            once = local.Leak<slope: float = @factor>(x)
            y = LeakyRelu<alpha: float = @factor>(once)
        }""",
    )
    expected = [np.float32([-8 * slope, 2]) for slope in (0.5, 0.25, 0.25 * 0.01, 9)]
    cross_check(model, [np.float32([-8, 2])], expected=[expected])


def test_optional_inputs_and_outputs():
    model = with_functions(
        "g (float[3] x, float top) => (a, b) { a = local.Limit(x) _, b = local.Limit(x, top) }",
        'Limit (x, top) => (y, negated) { y = Clip(x, "", top) negated = Neg(y) }',
    )
    x = np.float32([-1, 2, 5])
    assert_same(interpreter(model)([x, np.float32(3)]), [x, np.float32([1, -2, -3])])


def test_shapes_fold_through_functions_and_into_subgraphs():
    model = with_functions(
        """g (bool c, float[b, t, 4] x) => (y) {
            rows = local.Rows(x)
            y = If(c) <
                then_branch = p () => (u) { u = local.Fold<width = [4]>(x, rows) },
                else_branch = q () => (v) { n = Neg(x) v = local.Fold<width = [-1]>(n, rows) }>
        }""",
        "Rows (x) => (rows) { leading = Shape<end = -1>(x) rows = ReduceProd(leading) }",
        """Fold <width> (x, rows) => (y) {
            last = Constant<value_ints: ints = @width>()
            shape = Concat<axis = 0>(rows, last)
            y = Reshape(x, shape)
        }""",
    )
    imported = import_model(model)
    assert imported.signature.outputs[0].shape == ("b*t", 4)
    assert {node.op.name for node in imported.graph.walk()} <= {"cond", "neg", "reshape", "check"}
    x = random(2, 3, 4)
    cross_check(model, [np.array(True), x], [np.array(False), x], expected=[[x.reshape(6, 4)], [-x.reshape(6, 4)]])


def test_a_subgraph_within_a_function_sees_its_attributes():
    model = with_functions(
        "g (int64 n, float[2] x) => (a, b) { a = local.Repeat<step = 2.0>(n, x) b = local.Repeat<step = -1.0>(n, x) }",
        """Repeat <step> (n, x) => (y) {
            y = Loop(n, "", x) <body = b (i, c, v) => (c, w) {
                k = Constant<value_float: float = @step>()
                w = Add(v, k)
            }>
        }""",
    )
    assert_same(interpreter(model)([np.array(3), np.float32([0, 1])]), [np.float32([6, 7]), np.float32([-3, -2])])


def test_a_function_does_not_see_its_callers_names():
    model = with_functions("g (float[2] x) => (y) { y = local.Peek(x) }", "Peek (a) => (b) { b = Add(a, x) }")
    with pytest.raises(ModelError, match="'x' is used but never defined"):
        import_model(model)


def test_functions_that_expand_exponentially_are_refused_unexpanded():
    def doubling(levels):
        calls = (f"F{k + 1} (a) => (c) {{ b = local.F{k}(a) c = local.F{k}(b) }}" for k in range(levels))
        top = f"g (float[1] x) => (y) {{ y = local.F{levels}(x) }}"
        return with_functions(top, "F0 (a) => (b) { b = Add(a, a) }", *calls)

    assert_same(interpreter(doubling(3))([np.float32([1])]), [np.float32([256])])
    with pytest.raises(UnsupportedError, match=f"expand to {3 * 2**40 - 2:,} nodes; the limit is 1,000,000"):
        import_model(doubling(40))


def test_recursion_is_an_error():
    model = with_functions("g (float[2] x) => (y) { y = local.Again(x) }", "Again (a) => (b) { b = local.Again(a) }")
    with pytest.raises(ModelError, match="recursive"):
        import_model(model)

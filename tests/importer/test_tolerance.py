"""Models that break the specification, but can mean only one thing."""

import numpy as np
import pytest

from tests.support.checking import assert_same, cross_check, interpreter, parse, random


def test_int32_where_int64_is_specified():
    model = parse(
        """g (float[3, 4] x, int32[2, 2] k, int32[2] target) => (picked, scattered, reshaped, expanded, filled)
        <int32[3] wider = {2, 1, 1}, float[2, 2] updates = {1, 2, 3, 4}> {
            picked = GatherND(x, k)
            scattered = ScatterElements<axis = 1>(x, k, updates)
            reshaped = Reshape(x, target)
            expanded = Expand(x, wider)
            filled = ConstantOfShape<value = float[1] {2.5}>(target)
        }""",
        opset=11,
    )
    x, k = random(3, 4), np.int32([[2, 0], [1, 3]])
    scattered = x.copy()
    scattered[[0, 0, 1, 1], k.ravel()] = [1, 2, 3, 4]
    expected = [x[[2, 1], [0, 3]], scattered, x.reshape(2, 6), np.stack([x, x]), np.full((2, 6), 2.5, "float32")]
    cross_check(model, [x, k, np.int32([2, 6])], expected=[expected])


def test_an_output_declared_as_int32_stays_int64():
    model = parse("g (int32[2, 2] x) => (int32[1, 2] y) { y = ArgMax(x) }", opset=11)
    with pytest.warns(UserWarning, match="declared as int32"):
        assert_same(interpreter(model)([np.int32([[1, 9], [5, 2]])]), [np.array([[1, 0]])])


def test_shapes_of_unequal_ranks_broadcast_even_with_a_scalars():
    model = parse("""g (float[2, 3, 1] x, float[2] y, float z) => (block, scalar) {
        a = Shape(x)
        b = Shape(y)
        c = Shape(z)
        sum = Add(a, b)
        none = Add(c, b)
        block = ConstantOfShape<value = int32[1] {3}>(sum)
        scalar = ConstantOfShape<value = int32[1] {3}>(none)
    }""")
    assert_same(
        interpreter(model)([random(2, 3, 1), random(2), random()]), [np.full((4, 5, 3), 3, "int32"), np.int32(3)]
    )


def test_nodes_out_of_order_and_a_dead_node_that_is_unknown():
    model = parse("g (float[2] x) => (z) { z = Neg(y) unused = NoSuchOperator(x) y = Abs(x) }")
    assert_same(interpreter(model)([random(2)]), [-abs(random(2))])


def test_a_loop_that_declares_its_index_and_condition_as_vectors():
    model = parse("""g (int64[1] count, bool[1] go) => (rows) {
        rows = Loop(count, go) <body = b (int64[1] i, bool[1] c) => (bool[1] c, int64[2] row) {
            row = Concat<axis = 0>(i, i)
        }>
    }""")
    assert_same(interpreter(model)([np.array([2]), np.array([True])]), [np.array([[0, 0], [1, 1]])])

import numpy as np
import pytest

from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, parse, random, runner

YES, NO = np.array(True), np.array(False)


def test_an_optional_input_with_a_default():
    model = parse("""g (float[n] x, optional(float[n]) bias) => (float[n] y) {
        given = OptionalHasElement(bias)
        y = If(given) <
            then_branch = a () => (float[n] p) { b = OptionalGetElement(bias) p = Add(x, b) },
            else_branch = b () => (float[n] q) { q = Neg(x) }>
    }""")
    cross_check(model, [random(3), random(3, seed=1)], [random(3), None])
    assert_same(interpreter(model, constants={"bias": None})([random(3)]), [-random(3)])


def test_optional_outputs():
    model = parse("""g (bool c, float[n] x) => (optional(float[n]) tensor, optional(seq(float[n])) sequence) {
        tensor, sequence = If(c) <
            then_branch = a () => (optional(float[n]) p, optional(seq(float[n])) q) {
                p = Optional(x)
                q = Optional<type = seq(float[n])>()
            },
            else_branch = b () => (optional(float[n]) r, optional(seq(float[n])) s) {
                r = Optional<type = float[n]>()
                pair = SequenceConstruct(x, x)
                s = Optional(pair)
            }>
    }""")
    cross_check(model, [YES, random(3)], [NO, random(3)])


def test_empty_is_not_absent():
    model = parse("""g (optional(seq(float[])) s, optional(float[]) x)
        => (optional(seq(float[])) t, optional(float[]) y) {
        t = Identity(s)
        y = Identity(x)
    }""")
    datasets = [[[], random(0)], [None, None], [[random(2, 1), random()], random(1, 2)]]
    cross_check(model, *datasets, expected=datasets)


def test_optional_state_that_the_first_iteration_fills():
    model = parse("""g (int64 count, float[2] x) => (optional(float[2]) y) {
        nothing = Optional<type = float[2]>()
        y = Loop(count, "", nothing) <body = b (int64 i, bool c, optional(float[2]) before)
            => (bool c, optional(float[2]) after) {
            started = OptionalHasElement(before)
            total = If(started) <
                then_branch = p () => (float[2] more) { sum = OptionalGetElement(before) more = Add(sum, x) },
                else_branch = q () => (float[2] first) { first = Identity(x) }>
            after = Optional(total)
        }>
    }""")
    x = np.array([1, 2], "float32")
    cross_check(model, [np.array(3), x], [np.array(0), x], expected=[[3 * x], [None]])


def test_plain_values_and_missing_inputs():
    model = parse("""g (float[2] x) => (bool has, bool lacks, float[2] y) {
        has = OptionalHasElement(x)
        lacks = OptionalHasElement()
        y = OptionalGetElement(x)
    }""")
    cross_check(model, [random(2)], expected=[[YES, NO, random(2)]])


def test_getting_from_an_empty_optional():
    model = parse("g (optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }", opset=15)
    with pytest.raises(InputError, match="the optional is empty"):
        runner(model)([None])
    with pytest.raises(ModelError, match="the optional is empty"):
        import_model(model, constants={"x": None})

import numpy as np
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, parse, random, runner

YES, NO = np.array(True), np.array(False)

SQUEEZE_IF_ONE = """g (float[2, n, 3] x) => (float[?] y) <int64[1] one = {1}, int64[1] flat = {-1}> {
    shape = Shape(x)
    size = Gather(shape, one)
    single = Equal(size, one)
    z = If(single) <
        then_branch = a () => (float[2, 3] squeezed) { squeezed = Squeeze(x, one) },
        else_branch = b () => (float[2, n, 3] same) { same = Identity(x) }>
    y = Reshape(z, flat)
}"""


def test_branches_capture_nest_and_differ_in_size():
    model = parse("""g (bool c, bool[1] d, float[n] x) => (float[?] y, float[n] z, int64[1] size)
        <float[1] w = {10}> {
        twice = Add(x, x)
        y, z = If(c) <
            then_branch = a () => (float[?] p, float[n] q) { p = Concat<axis = 0>(x, w) q = Identity(x) },
            else_branch = b () => (float[?] r, float[n] s) <float[2] own = {1, 2}> {
                less = Sub(w, twice)
                r = If(d) <
                    then_branch = aa () => (float[2] t) { t = Identity(own) },
                    else_branch = bb () => (float[n] u) { u = Mul(less, x) }>
                s = Neg(less)
            }>
        size = Shape(y)
    }""")
    cross_check(model, *([c, d[None], random(n)] for c, d in [(YES, NO), (NO, YES), (NO, NO)] for n in (3, 0)))


def test_a_constant_condition_leaves_no_branch_and_lets_ranks_differ():
    for n in (1, 4):
        assert not any(node.subgraphs for node in import_model(parse(SQUEEZE_IF_ONE), {"n": n}).graph.nodes)
    cross_check(parse(SQUEEZE_IF_ONE), [random(2, 1, 3)], shape={"n": 1})


def test_ranks_that_differ_at_run_time_are_refused_with_the_remedy():
    model = parse("""g (bool c, float[1] x) => (float[] y) {
        y = If(c) <
            then_branch = a () => (float p) { p = Squeeze(x) },
            else_branch = b () => (float[1] q) { q = Neg(x) }>
    }""")
    with pytest.raises(UnsupportedError, match=r"constants=\{'c': array\}"):
        import_model(model)


def test_a_branch_that_cannot_work_fails_only_when_taken():
    run = runner(
        parse("""g (bool c, float[3] x, float[2] other) => (float[3] y) {
        y = If(c) <
            then_branch = a () => (float[3] p) { p = Add(x, other) },
            else_branch = b () => (float[3] q) { q = Neg(x) }>
    }""")
    )
    assert_same(run([NO, random(3), random(2)]), [-random(3)])
    with pytest.raises(InputError, match="broadcast"):
        run([YES, random(3), random(2)])


def test_a_check_in_the_other_branch_does_not_fire():
    run = interpreter(
        parse("""g (bool c, float[3] x, int64 i) => (float y) {
        y = If(c) <
            then_branch = a () => (float p) { p = Gather(x, i) },
            else_branch = b () => (float q) { q = ReduceMax<keepdims = 0>(x) }>
    }""")
    )
    assert_same(run([NO, random(3), np.array(9)]), [random(3).max()])
    with pytest.raises(InputError, match="out of range"):
        run([YES, random(3), np.array(9)])


@pytest.mark.parametrize(
    ("condition", "other", "message"),
    [
        ("bool", "(int64[1] q) { q = Shape(x) }", "must have one type, but have float32 tensor and int64 tensor"),
        ("bool", "(seq(float) q) { q = SequenceConstruct(x) }", "float32 tensor and float32 sequence"),
        ("bool", "(float[2] q, float[2] r) { q = Neg(x) r = Abs(x) }", "give 1 and 2 results"),
        ("float", "(float[2] q) { q = Neg(x) }", "must be bool"),
        ("bool[2]", "(float[2] q) { q = Neg(x) }", "cannot reshape"),
    ],
)
def test_malformed(condition, other, message):
    model = parse(f"""g ({condition} c, float[2] x) => (float[2] y) {{
        y = If(c) <then_branch = a () => (float[2] p) {{ p = Abs(x) }}, else_branch = b () => {other}>
    }}""")
    with pytest.raises(ModelError, match=message):
        import_model(model)

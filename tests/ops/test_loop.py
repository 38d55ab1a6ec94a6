import numpy as np
import pytest

import relay_onnx
from relay_onnx import InputError, ModelError, UnsupportedError
from relay_onnx.importer import import_model
from tests.matrix.results import kernels_under_test
from tests.support.checking import assert_same, cross_check, interpreter, parse, random

YES, NO = np.array(True), np.array(False)
FOREVER = np.array(2**63 - 1)

COUNT_UP = """g (int64 count, int64 stop) => (int64 total, int64[?] indices) <int64 zero = {0}, bool go = {1}> {
    total, indices = Loop(count, go, zero) <body = b (int64 i, bool c, int64 sum)
        => (bool more, int64 next, int64 row) {
        next = Add(sum, i)
        row = Identity(i)
        more = Less(i, stop)
    }>
}"""


def primitives(model):
    return [node.op.name for node in import_model(model).graph.walk()]


def test_by_count_at_run_time():
    model = parse("""g (int64 count, bool go, float[n] x) => (float[n] y, float[?, n] rows, float[?] steps) {
        y, rows, steps = Loop(count, go, x) <body = b (int64 i, bool c, float[n] v)
            => (bool same, float[n] next, float[n] row, float step) {
            same = Identity(c)
            step = Cast<to = 1>(i)
            next = Add(v, step)
            row = Mul(next, x)
        }>
    }""")
    cross_check(model, *([np.array(count), YES, random(n)] for count, n in [(5, 3), (1, 3), (40, 1)]))
    assert "cond" not in primitives(model), "a known trip count needs no buffer that grows"


def test_no_iterations_give_the_initial_state_and_empty_scan_outputs():
    text = """g (int64 count, bool go, float[2] x) => (float[2] y, float[?, 2] rows) {
        y, rows = Loop(count, go, x) <body = b (int64 i, bool c, float[2] v) => (bool c, float[2] next, float[2] row) {
            next = Add(v, v)
            row = Neg(v)
        }>
    }"""
    x = random(2)
    nothing = [x, np.empty((0, 2), "float32")]
    datasets = [[np.array(0), YES, x], [np.array(-3), YES, x], [FOREVER, NO, x]]
    cross_check(parse(text), *datasets, expected=[nothing] * 3)
    for count, go, _ in datasets:
        assert_same(interpreter(parse(text), constants={"count": count, "go": go})([x]), nothing)


def test_by_count_and_condition_takes_memory_only_for_what_runs():
    counts = [(FOREVER, 0), (FOREVER, 15), (FOREVER, 16), (FOREVER, 200), (7, 200), (2**40, 3)]
    cross_check(parse(COUNT_UP), *([np.array(count), np.array(stop)] for count, stop in counts))


@pytest.mark.parametrize("count", [1, 50, 2**31 - 1, 2**63 - 1])
def test_a_constant_count_with_an_early_exit(count):
    datasets = [[np.array(0)], [np.array(20)], [np.array(70)]]
    cross_check(parse(COUNT_UP), *datasets, constants={"count": count})


@pytest.mark.skipif(kernels_under_test() == "tvm", reason="TVM cannot write a row in place")
def test_a_million_iterations():
    """Copying the scan output in each iteration would take hours, and recursing would overflow the stack."""
    total, indices = relay_onnx.compile(parse(COUNT_UP)).run({"count": FOREVER, "stop": np.array(999_999)})
    assert_same([total, indices], [np.array(499_999_500_000), np.arange(1_000_000)])


def test_by_condition_with_untyped_state_and_a_vector_for_a_condition():
    model = parse("""g (float[n] x) => (float[n] y) <bool go = {1}, float cap = {100}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[n] v) => (bool[1] more, float[n] next) {
            next = Add(v, x)
            sum = ReduceSum(next)
            more = Less(sum, cap)
        }>
    }""")
    body = model.graph.node[0].attribute[0].g
    for info in (body.input[2], body.output[1]):
        info.ClearField("type")
    x = np.array([1, 2, 4], "float32")
    cross_check(model, [x], [x * 100], expected=[[x * 15], [x * 200]])


def test_without_a_condition_input_the_body_cannot_stop_the_loop():
    """So the specification says. onnxruntime stops."""
    model = parse("""g (int64 count) => (bool[?] seen) {
        seen = Loop(count, "") <body = b (int64 i, bool c) => (bool flipped, bool row) {
            flipped = Not(c)
            row = Identity(c)
        }>
    }""")
    cross_check(model, [np.array(4)], expected=[[np.array([True, False, True, False])]])


def test_state_that_grows_and_shrinks():
    model = parse("""g (int64 count, float[2, 1] x, float[n] queue) => (float[2, ?] y, float[?] rest, int64[?, 2] sizes)
        <int64[1] one = {1}, int64[1] end = {1000}> {
        y, rest, sizes = Loop(count, "", x, queue) <body = b (int64 i, bool c, float[2, ?] v, float[?] q)
            => (bool c, float[2, ?] wider, float[?] shorter, int64[2] size) {
            sum = ReduceSum(v, one)
            wider = Concat<axis = 1>(v, sum)
            shorter = Slice(q, one, end)
            size = Shape(wider)
        }>
    }""")
    cross_check(model, *([np.array(count), random(2, 1), random(n)] for count, n in [(4, 6), (1, 1), (5, 2)]))


def test_scan_outputs_whose_shape_only_the_body_knows():
    model = parse("""g (int64 count, int64 stop, int64[?] ends, float[6] x) => (float[?, ?] exact, float[?, ?] early)
        <int64[1] zero = {0}, bool go = {1}> {
        exact = Loop(count, go) <body = a (int64 i, bool c) => (bool c, float[?] row) {
            at = Unsqueeze(i, zero)
            end = Gather(ends, at)
            row = Slice(x, zero, end)
        }>
        early = Loop(count, go) <body = b (int64 j, bool d) => (bool more, float[?] scaled) {
            first = Gather(ends, zero)
            head = Slice(x, zero, first)
            factor = Cast<to = 1>(j)
            scaled = Mul(head, factor)
            more = Less(j, stop)
        }>
    }""")
    datasets = [(3, 9, 2), (40, 35, 4), (2, 0, 6), (0, 0, 1)]
    cross_check(
        model, *([np.array(count), np.array(stop), np.full(40, end), random(6)] for count, stop, end in datasets)
    )
    with pytest.raises(InputError, match="same shape in every iteration"):
        interpreter(model)([np.array(2), np.array(0), np.array([2, 3]), random(6)])


def test_nested_loops_capture_from_every_level():
    model = parse("""g (float[n, 3] x) => (float[3] y, float[n, 2, 3] rows)
        <int64 two = {2}, int64 zero = {0}, float[3] start = {1, 2, 3}> {
        shape = Shape(x)
        count = Gather(shape, zero)
        y, rows = Loop(count, "", start) <body = outer (int64 i, bool c, float[3] v)
            => (bool c, float[3] w, float[2, 3] pair) {
            row = Gather(x, i)
            w, pair = Loop(two, "", v) <body = inner (int64 j, bool d, float[3] u) => (bool d, float[3] t, float[3] s) {
                same = Equal(i, j)
                t = If(same) <
                    then_branch = a () => (float[3] p) { p = Mul(u, row) },
                    else_branch = b () => (float[3] q) { q = Add(u, start) }>
                s = Sub(t, row)
            }>
        }>
    }""")
    cross_check(model, [random(4, 3)], [random(1, 3)])


def test_a_slice_at_the_index_has_a_known_size():
    model = parse("""g (float[2, n] x) => (float[n, 2, 1] columns) <int64[1] one = {1}, int64[1] zero = {0}> {
        shape = Shape(x)
        count = Gather(shape, one)
        columns = Loop(count, "") <body = b (int64 i, bool c) => (bool c, float[2, 1] column) {
            start = Unsqueeze(i, zero)
            end = Add(start, one)
            column = Slice(x, start, end, one)
        }>
    }""")
    assert import_model(model).signature.outputs[0].shape == ("n", 2, 1)
    cross_check(model, [random(2, 5)])


def test_state_that_is_passed_through_stays_constant():
    model = parse("""g (int64 count, float[2, 3] x) => (float[2, 3] y, int64[1] kept) <int64[1] axes = {1}> {
        y, kept = Loop(count, "", x, axes) <body = b (int64 i, bool c, float[2, 3] v, int64[1] a)
            => (bool c, float[2, 3] w, int64[1] same) {
            total = ReduceSum<keepdims = 0>(v, a)
            column = Unsqueeze(total, a)
            w = Sub(v, column)
            same = Identity(a)
        }>
    }""")
    cross_check(model, [np.array(3), random(2, 3)])


def test_an_int32_count_and_index_and_half_state():
    model = parse(
        """g (float16[3] x) => (float16[3] y, int32[4] indices) <int32 count = {4}, bool go = {1}> {
        y, indices = Loop(count, go, x) <body = b (int32 i, bool c, float16[3] v) => (bool c, float16[3] w, int32 row) {
            w = Add(v, x)
            row = Identity(i)
        }>
    }""",
        opset=11,
    )
    x = np.array([1, 2, 3], "float16")
    cross_check(model, [x], expected=[[5 * x, np.arange(4, dtype="int32")]])


def test_the_graph_does_not_grow_with_the_count():
    sizes = [len(list(import_model(parse(COUNT_UP), constants={"count": n}).graph.walk())) for n in (3, 3000)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("inputs", "body", "error", "message"),
    [
        ('n, ""', "(bool c, float[1, 2] w) { w = Unsqueeze(v, zero) }", UnsupportedError, "ranks 1 and 2"),
        ('n, ""', "(bool c, int64[1] w) { w = Shape(v) }", ModelError, "float32 tensor and int64 tensor"),
        ('n, ""', "(bool d) { d = Not(c) }", ModelError, "the body must take"),
        ('"", ""', "(bool c, float[2] w) { w = Neg(v) }", ModelError, "never ends"),
    ],
)
def test_refusals(inputs, body, error, message):
    model = parse(f"""g (int64 n, float[2] x) => (float[2] y) <int64[1] zero = {{0}}> {{
        y = Loop({inputs}, x) <body = b (int64 i, bool c, float[2] v) => {body}>
    }}""")
    with pytest.raises(error, match=message):
        import_model(model)

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_onnx import InputError, ModelError, UnsupportedError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, parse, random, runner

YES, NO = np.array(True), np.array(False)
RAGGED = [random(2, 3), random(0, 3), random(1, 3), random(4, 3)]

EDITS = """g (seq(float[?, 3]) s, float[n, 3] x, int64 i)
    => (float[?, 3] picked, seq(float[?, 3]) inserted, seq(float[?, 3]) erased, seq(float[?, 3]) swapped,
        int64 length) {
    picked = SequenceAt(s, i)
    inserted = SequenceInsert(s, x, i)
    erased = SequenceErase(s, i)
    shorter = SequenceErase(s)
    swapped = SequenceInsert(shorter, x)
    length = SequenceLength(inserted)
}"""


def test_a_sequence_of_known_length_leaves_only_tensors():
    model = parse("""g (float[2] a, float[3] b, float[n, 1] c) => (float[?] joined, float[n, 1] last, int64 length)
        <int64 zero = {0}, int64 back = {-1}> {
        empty = SequenceEmpty()
        one = SequenceInsert(empty, a)
        two = SequenceInsert(one, b, zero)
        three = SequenceInsert(two, c)
        last = SequenceAt(three, back)
        length = SequenceLength(three)
        again = SequenceErase(three)
        joined = ConcatFromSequence<axis = 0>(again)
    }""")
    assert [node.op.name for node in import_model(model).graph.nodes] == ["concat"]
    cross_check(model, [random(2), random(3), random(4, 1)])


def test_edits_at_run_time_positions():
    cross_check(parse(EDITS), *([RAGGED, random(5, 3), np.array(i)] for i in (0, 1, 3, -1, -4)))


def test_run_time_positions_in_a_constructed_sequence():
    model = parse("""g (int32[2] a, int32[3] b, int32 i) => (int32[?] picked, seq(int32[?]) more, seq(int32[?]) fewer) {
        s = SequenceConstruct(a, b, a)
        picked = SequenceAt(s, i)
        more = SequenceInsert(s, b, i)
        fewer = SequenceErase(s, i)
    }""")
    cross_check(model, *([random(2, dtype="int32"), random(3, dtype="int32"), np.array(i, "int32")] for i in (1, -1)))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(0, 2), st.integers(0, 99))
def test_edits_act_as_on_a_list(heights, height, pick):
    items, x = [random(n, 3, seed=k) for k, n in enumerate(heights)], random(height, 3, seed=9)
    i = pick % (2 * len(items)) - len(items)
    inserted, erased = list(items), list(items)
    inserted.insert(i, x)
    del erased[i]
    expected = [items[i], inserted, erased, [*items[:-1], x], len(inserted)]
    assert_same(interpreter(parse(EDITS))([items, x, np.array(i)]), expected)


def test_a_position_outside_the_sequence():
    run = runner(parse(EDITS))
    for items, i in [(RAGGED, 4), (RAGGED, -5), ([], 0)]:
        with pytest.raises(InputError, match="outside the sequence"):
            run([items, random(1, 3), np.array(i)])
    with pytest.raises(ModelError, match="outside the sequence"):
        import_model(parse(EDITS), constants={"s": RAGGED, "i": 4})


def test_dims_that_all_elements_share_stay_known():
    assert [port.shape for port in import_model(parse(EDITS)).signature.outputs[:2]] == [
        ("picked[0]", 3),
        ("inserted[0]", 3),
    ]


def test_concatenating_a_run_time_sequence():
    model = parse("""g (seq(float[2, ?, 3]) ragged, seq(float[?, ?]) even, seq(float[2, 3]) fixed)
        => (float[2, ?, 3] a, float[?, ?] b, float[?, ?, ?] c, float[2, ?] d, float[2, ?, 3] e) {
        a = ConcatFromSequence<axis = 1>(ragged)
        b = ConcatFromSequence<axis = 0>(even)
        c = ConcatFromSequence<axis = -1, new_axis = 1>(even)
        d = ConcatFromSequence<axis = -1>(fixed)
        e = ConcatFromSequence<axis = 1, new_axis = 1>(fixed)
    }""")
    ragged, fixed = [random(2, n, 3) for n in (2, 0, 1, 4)], [random(2, 3, seed=k) for k in range(3)]
    cross_check(model, [ragged, fixed, fixed], [ragged[:1], [random(1, 5)], fixed[:1]])
    with pytest.raises(InputError, match="differ in axis 1"):
        interpreter(model)([ragged, [random(2, 3), random(3, 2)], fixed])
    with pytest.raises(InputError, match="empty"):
        interpreter(model)([ragged, fixed, []])


@pytest.mark.parametrize("length", [7, "n"])
def test_splitting(length):
    model = parse(f"""g (float[2, {length}, 3] x) => (seq(float[]) a, seq(float[]) b, seq(float[]) c, seq(float[]) d)
        <int64 three = {{3}}, int64[2] sizes = {{1, 2}}> {{
        a = SplitToSequence<axis = 1>(x)
        b = SplitToSequence<axis = -2, keepdims = 0>(x)
        c = SplitToSequence<axis = 1>(x, three)
        d = SplitToSequence<axis = 2, keepdims = 0>(x, sizes)
    }}""")
    cross_check(model, [random(2, 7, 3)])


def test_splitting_by_run_time_sizes():
    model = parse("""g (int64[n, m] x, int64 chunk, int64[k] sizes) => (seq(int64[?, ?]) a, seq(int64[?, ?]) b) {
        a = SplitToSequence(x, chunk)
        b = SplitToSequence<axis = 1>(x, sizes)
    }""")
    x = random(5, 4, dtype="int64")
    cross_check(model, [x, np.array(2), np.array([1, 0, 3])], [x, np.array(9), np.array([4])])
    for chunk, sizes, message in [(0, [4], "positive"), (1, [2, 1], "add up"), (1, [5, -1], "negative")]:
        with pytest.raises(InputError, match=message):
            interpreter(model)([x, np.array(chunk), np.array(sizes)])


def test_a_long_split_stays_small():
    model = parse("g (float[1000, 2] x, int64 i) => (float[1, 2] y) { s = SplitToSequence(x) y = SequenceAt(s, i) }")
    assert len(import_model(model).graph.nodes) < 20
    assert_same(interpreter(model)([random(1000, 2), np.array(-2)]), [random(1000, 2)[998:999]])


MAP = """g (seq(float[?, 3]) s, seq(float[?, 3]) t, float[3] bias) => (seq(float[?, 3]) sums, seq(int64[2]) shapes) {
    sums, shapes = SequenceMap(s, t, bias) <body = b (float[?, 3] x, float[?, 3] y, float[3] w)
        => (float[?, 3] z, int64[2] shape) {
        product = Mul(x, y)
        z = Add(product, w)
        shape = Shape(z)
    }>
}"""


def test_mapping():
    cross_check(parse(MAP), [RAGGED, RAGGED, random(3)], [RAGGED[:1], RAGGED[2:3], random(3)])
    assert interpreter(parse(MAP))([[], [], random(3)]) == [[], []]
    with pytest.raises(InputError, match="lengths of the sequences"):
        interpreter(parse(MAP))([RAGGED, RAGGED[:2], random(3)])


def test_mapping_a_sequence_of_known_length():
    expected = [[x * x + random(3) for x in RAGGED], [np.array(x.shape) for x in RAGGED]]
    assert_same(interpreter(parse(MAP), constants={"s": RAGGED})([RAGGED, random(3)]), expected)
    assert interpreter(parse(MAP), constants={"s": [], "t": []})([random(3)]) == [[], []]


def test_sequences_through_branches():
    model = parse("""g (bool c, float[2] x, float[n] y) => (seq(float[?]) alike, seq(float[]) unlike, float[?] first)
        <int64 zero = {0}> {
        alike, unlike = If(c) <
            then_branch = a () => (seq(float[?]) p, seq(float[]) q) {
                p = SequenceConstruct(x, y)
                q = SequenceEmpty()
            },
            else_branch = b () => (seq(float[?]) r, seq(float[]) s) {
                r = SequenceConstruct(y, y)
                scalar = ReduceSum<keepdims = 0>(x)
                s = SequenceConstruct(scalar, y)
            }>
        first = SequenceAt(alike, zero)
    }""")
    cross_check(model, [YES, random(2), random(3)], [NO, random(2), random(3)])


def test_appending_in_a_loop_copies_nothing():
    model = parse("""g (int64 count, float[n] x) => (float[?, n] y) {
        start = SequenceConstruct(x)
        last, s = Loop(count, "", x, start) <body = b (int64 i, bool c, float[n] v, seq(float[n]) before)
            => (bool c, float[n] w, seq(float[n]) after) {
            w = Add(v, x)
            after = SequenceInsert(before, w)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(s)
    }""")
    (loop,) = (node for node in import_model(model).graph.nodes if node.subgraphs)
    assert "concat" not in [node.op.name for node in loop.params["body"].walk()]
    cross_check(model, [np.array(4), random(3)], [np.array(0), random(3)])


def test_a_loop_that_reads_the_sequence_that_it_builds():
    model = parse("""g (int64 count, float[1] x) => (seq(float[?]) s) <int64 back = {-1}, int64 zero = {0}> {
        start = SequenceEmpty()
        s = Loop(count, "", start) <body = b (int64 i, bool c, seq(float[?]) before) => (bool c, seq(float[?]) after) {
            length = SequenceLength(before)
            any = Greater(length, zero)
            item = If(any) <
                then_branch = p () => (float[?] longer) {
                    last = SequenceAt(before, back)
                    longer = Concat<axis = 0>(last, x)
                },
                else_branch = q () => (float[1] first) { first = Neg(x) }>
            after = SequenceInsert(before, item)
        }>
    }""")
    cross_check(model, [np.array(4), random(1)], [np.array(0), random(1)])


def test_a_loop_keeps_the_tensors_of_a_sequence_of_fixed_length_apart():
    model = parse("""g (int64 count, float[2] x, float[3] y) => (float[?] z) <int64 zero = {0}> {
        start = SequenceConstruct(x, y)
        s = Loop(count, "", start) <body = b (int64 i, bool c, seq(float[?]) before) => (bool c, seq(float[?]) after) {
            head = SequenceAt(before, zero)
            tail = SequenceErase(before, zero)
            after = SequenceInsert(tail, head)
        }>
        z = ConcatFromSequence<axis = 0>(s)
    }""")
    assert "take" not in [node.op.name for node in import_model(model).graph.walk()]
    cross_check(model, *([np.array(count), random(2), random(3)] for count in (2, 3)))


def test_elements_of_any_rank():
    model = parse("""g (seq(float[]) s, float[1, 2] x, int64 i) => (seq(float[]) more, seq(float[]) fewer) {
        more = SequenceInsert(s, x, i)
        fewer = SequenceErase(more)
    }""")
    cross_check(
        model, [[random(), random(2, 1, 2), random(3)], random(1, 2), np.array(1)], [[], random(1, 2), np.array(0)]
    )


def test_reading_an_element_needs_its_rank():
    model = parse("g (seq(float[]) s, int64 i) => (float[] y) { y = SequenceAt(s, i) }")
    with pytest.raises(UnsupportedError, match=r"SequenceAt.*give the shape of that input's elements with `shape`"):
        import_model(model)
    assert_same(interpreter(model, shape={"s": (None, 3)})([RAGGED, np.array(3)]), [RAGGED[3]])


def test_an_empty_sequence_takes_the_dtype_of_its_first_element():
    model = parse("g (int64[2] x) => (seq(int64[2]) s) { empty = SequenceEmpty() s = SequenceInsert(empty, x) }")
    assert_same(interpreter(model)([np.array([1, 2])]), [[np.array([1, 2])]])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SequenceConstruct(x, i)", "one dtype"),
        ("s = SequenceConstruct(x) y = SequenceInsert(s, i)", "cannot put int64 tensors into a sequence of float32"),
        ("y = SequenceErase(x)", "takes a sequence"),
        ("s = SequenceEmpty() y = SequenceAt(s, i)", "empty"),
        ("s = SequenceConstruct(x) y = Add(s, x)", "Add"),
    ],
)
def test_malformed(nodes, message):
    with pytest.raises(ModelError, match=message):
        import_model(parse(f"g (float[2] x, int64 i) => (seq(float[]) y) {{ {nodes} }}"))

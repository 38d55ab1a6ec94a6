"""Inputs and outputs: open dims, overrides, and declarations that are sloppy or wrong."""

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx import InputError, UnsupportedError
from relay_onnx.importer import import_model
from relay_onnx.signature import Port, Signature
from tests.support.checking import assert_same, cross_check, interpreter, parse, random, runner

ADD = "g (float[batch, 3] x, float[batch, 3] y) => (float[batch, 3] z) { z = Add(x, y) }"
LOOKUP = """g (int64[n] ids) => (int64[n] scaled) <int64 big = {4294967296}> { scaled = Mul(ids, big) }"""


def shapes(model, **options):
    signature = import_model(model, **options).signature
    return [port.shape for port in (*signature.inputs, *signature.outputs)]


def test_one_library_serves_every_size_and_checks_a_shared_dim():
    run = runner(parse(ADD))
    for batch in (0, 1, 5):
        assert_same(run([random(batch, 3), random(batch, 3)]), [2 * random(batch, 3)])
    with pytest.raises(
        InputError, match=r"cannot broadcast \[5, 3\] to \[2, 3\]|cannot broadcast \[2, 3\] to \[5, 3\]"
    ):
        run([random(2, 3), random(5, 3)])


def test_unnamed_dims_and_minus_one_are_open_and_unrelated_but_zero_is_a_size():
    model = parse("g (float[?, 7] x, float[?, 0] y) => (int64[2] a, int64[2] b) { a = Shape(x) b = Shape(y) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = -1
    assert shapes(model)[:2] == [("x[0]", "x[1]"), ("y[0]", 0)]
    cross_check(model, [random(2, 5), random(3, 0)], expected=[[np.array([2, 5]), np.array([3, 0])]])


def test_a_name_is_any_text():
    model = parse("""g (float["batch-size", batch, size] "feat.0", float[1] feat_0, float[1] "7/in:0")
        => (float[?, ?, ?] "head/out:0") { d = Sub("feat.0", feat_0) "head/out:0" = Mul(d, "7/in:0") }""")
    compiled = relay_onnx.compile(model)
    assert [port.name for port in compiled.inputs] == ["feat.0", "feat_0", "7/in:0"]
    assert compiled.outputs == (Port("head/out:0", "float32", ("batch-size", "batch", "size")),)
    x, a, b = random(4, 2, 3), random(1), random(1, seed=1)
    assert_same(compiled.run({"7/in:0": b, "feat_0": a, "feat.0": x}), [(x - a) * b])


def test_output_dims_follow_from_the_inputs_or_have_names_of_their_own():
    model = parse("""g (float[b, t] x, int64[2] s) => (flat, any) <int64[1] all = {-1}> {
        flat = Reshape(x, all)
        any = ConstantOfShape(s)
    }""")
    assert shapes(model)[2:] == [("b*t",), ("any[0]", "any[1]")]


def test_shape_fixes_inputs_or_dims():
    assert shapes(parse(ADD), shape={"batch": 4}) == [(4, 3)] * 3
    assert shapes(parse(ADD), shape={"x": (2, 3), "y": ["rows", None]}) == [(2, 3), ("rows", "y[1]"), (2, 3)]
    with pytest.warns(UserWarning, match="declared as"):
        assert shapes(parse(ADD), shape={"x": (2, 5), "y": (2, 5)}) == [(2, 5)] * 3


def test_a_missing_shape_and_type_come_from_the_caller():
    model = parse("g (x) => (y) { y = Neg(x) }")
    with pytest.raises(InputError, match=r"shape=\{'x': \(\.\.\.\)\}"):
        import_model(model)
    assert import_model(model, {"x": [2]}, "int16").signature.outputs == (Port("y", "int16", (2,)),)


def test_a_dtype_by_name_changes_what_is_fed_and_not_what_is_computed():
    ids = np.array([1, -3], "int32")
    cross_check(parse(LOOKUP), [ids], expected=[[ids.astype("int64") << 32]], dtype={"ids": "int32"})
    assert import_model(parse(LOOKUP), dtype="int32").signature.inputs[0].dtype == "int64"


def test_overrides_reach_into_sequences():
    model = parse("g (seq(float[n]) s) => (float[?] y) { y = ConcatFromSequence<axis = 0>(s) }")
    signature = import_model(model, {"n": 2}, {"s": "int8"}).signature
    assert signature.inputs == (Port("s", "int8", (2,), "sequence"),)
    assert Signature.from_json(signature.to_json()) == signature
    assert_same(interpreter(model, dtype={"s": "int8"})([[np.int8([1]), np.int8([2, 3])]]), [np.float32([1, 2, 3])])


def test_constants_freeze_inputs():
    model = parse("g (float[2, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    assert shapes(model, constants={"axes": [1]}) == [(2, 3), (2,)]


def test_a_sequence_that_must_be_constant_is_named_as_the_model_names_it():
    model = parse("""g (seq(bool) flags, float[1, 2] x) => (y) <int64 first = {0}> {
        c = SequenceAt(flags, first)
        y = If(c) <then_branch = a () => (p) { p = Squeeze(x) }, else_branch = b () => (q) { q = Neg(x) }>
    }""")
    with pytest.raises(UnsupportedError, match=r"the graph input 'flags'; freeze it with constants=\{'flags': array\}"):
        import_model(model)
    assert shapes(model, constants={"flags": [True]}) == [(1, 2), (2,)]


def test_weights_that_decide_a_size_stay_frozen():
    model = parse("""g (float[1, 1, h, 2] x) => (y, where) <float[2] w = {1, -1}, float[4] scales = {1, 1, 2, 1.5}> {
        scaled = Mul(x, w)
        y = Resize(scaled, "", scales)
        where = NonZero(scaled)
    }""")
    imported = import_model(model, freeze_params=False)
    assert (list(imported.params), imported.signature.outputs[0].shape) == (["w"], (1, 1, "2*h", 3))


def test_initializers_listed_as_inputs_are_not_fed_whatever_they_are_declared_as():
    model = parse(
        """g (float[3, 2] w, float[9, 9] s, float[6] x) => (float[2, 2] y)
        <float[3, 2] w = {1, 2, 3, 4, 5, 6}, int64[2] s = {2, 3}> { m = Reshape(x, s) y = MatMul(m, w) }""",
        opset=8,
    )
    cross_check(model, [random(6)], expected=[[random(6).reshape(2, 3) @ np.float32([[1, 2], [3, 4], [5, 6]])]])


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ("float[2]", r"declared as float32\[2\], but is int64\[2\]"),
        ("int64[5, 6]", r"declared as int64\[5, 6\], but is int64\[2\]"),
        ("seq(int64[2])", r"declared as sequence of int64\[2\], but is int64\[2\]"),
    ],
)
def test_the_computed_type_overrules_the_declared_one(declared, message):
    with pytest.warns(UserWarning, match=f"'y' is {message}"):
        run = interpreter(parse(f"g (float[5, 6] x) => ({declared} y) {{ y = Shape(x) }}"))
    assert_same(run([random(5, 6)]), [np.array([5, 6])])


@pytest.mark.filterwarnings("error")
def test_declarations_that_are_vague_or_right_draw_no_warning():
    assert (
        shapes(parse("g (float[n] x) => (float[3] a, float[] b, c) { a = Neg(x) b = Abs(x) c = Exp(x) }"))
        == [("n",)] * 4
    )


def test_outputs_that_are_inputs_constants_or_repeats():
    model = parse("g (float[2] x) => (float[2] x, int64 k, float[2] y, float[2] y) <int64 k = {7}> { y = Neg(x) }")
    cross_check(model, [random(2)], expected=[[random(2), np.array(7), -random(2), -random(2)]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2, 3)}, "must be a dict"),
        ({"shape": {"z": (2, 3)}}, "'z', which is not an input; the inputs are 'x', 'y'"),
        ({"shape": {"size": 2}}, "not an open dim; those are 'batch'"),
        ({"shape": {"batch": -2}}, "non-negative"),
        ({"shape": {"x": (3,)}}, "must have the rank"),
        ({"shape": {"x": (2.5, 3)}}, "is not a size"),
        ({"shape": {"x": "2x3"}}, "sequence of sizes"),
        ({"dtype": {"x": "real"}}, "is not a dtype"),
        ({"dtype": {"x": "complex64"}}, "not a numeric dtype"),
        ({"constants": {"x": np.ones(3)}}, "has the shape"),
        ({"constants": {"x": "many"}}, "not an array of float32"),
        ({"constants": {"x": None}}, "cannot hold"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(InputError, match=message):
        import_model(parse(ADD), **options)


def test_a_constant_is_never_rounded_to_an_integer():
    with pytest.raises(InputError, match="cannot hold"):
        import_model(parse(LOOKUP), constants={"ids": [1.5]})


@pytest.mark.parametrize(
    ("declared", "message"),
    [("seq(map(int64, float))", "is a sequence of maps"), ("seq(seq(float))", "holds a sequence")],
)
def test_types_that_are_refused(declared, message):
    with pytest.raises(UnsupportedError, match=f"the input 'x' {message}"):
        import_model(parse(f"g ({declared} x) => (y) {{ y = Identity(x) }}"))


def test_sparse_initializers():
    def sparse(name, indices):
        values = onnx.numpy_helper.from_array(np.float32([5, 7]), name)
        return onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array(indices)), [2, 3])

    model = parse("g (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { y = Add(x, flat) z = Mul(x, nested) }")
    model.graph.sparse_initializer.extend([sparse("flat", [1, 5]), sparse("nested", [[0, 0], [1, 1]])])
    x = random(2, 3)
    cross_check(model, [x], expected=[[x + np.float32([[0, 5, 0], [0, 0, 7]]), x * np.float32([[5, 0, 0], [0, 7, 0]])]])
    model.graph.sparse_initializer[0].CopyFrom(sparse("flat", [1, 6]))
    with pytest.raises(relay_onnx.ModelError, match="sparse tensor 'flat'"):
        import_model(model)

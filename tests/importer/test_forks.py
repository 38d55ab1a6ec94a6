"""Ranks that depend on a size or on the data."""

import numpy as np
import pytest

import relay_onnx.backend
from relay_onnx import InputError, ModelError, UnsupportedError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, oracle, parse, random
from tests.support.graphs import ints

CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[2] rows = {-1, 4},
    int64 first = {0}, int64 single = {1}, float nothing = {0}, bool yes = {1}"""


def model(signature, nodes, functions="", **domains):
    return parse(f"g {signature} <{CONSTANTS}> {{ {nodes} }} {functions}", opset=17, **domains)


def squeeze(result, x, axis):
    """What PyTorch writes for `x.squeeze(axis)`."""
    return f"""
        {result}_dims = Shape({x})
        {result}_size = Gather({result}_dims, {axis})
        {result}_is_one = Equal({result}_size, one)
        {result} = If({result}_is_one) <
            then_branch = a () => (float[] {result}_p) {{ {result}_p = Squeeze({x}, {axis}) }},
            else_branch = b () => (float[] {result}_q) {{ {result}_q = Identity({x}) }}>"""


def agrees(graph, *datasets):
    """Without compiling."""
    run = interpreter(graph)
    for inputs in datasets:
        assert_same(run(inputs), oracle(graph, inputs))


def branches(graph):
    return [node for node in import_model(graph).graph.walk() if node.op.name == "cond"]


def test_nodes_are_carried_into_both_branches_until_the_ranks_agree():
    graph = model(
        "(float[n, t, 4] x, float[4, 4] w) => (float[?, 4] y)",
        f"""{squeeze("s", "x", "one")}
        z = MatMul(s, w)
        apart = Tanh(w)
        e = Softmax(z)
        flat = Reshape(e, rows)
        y = MatMul(flat, apart)""",
    )
    cross_check(graph, [random(2, 1, 4), random(4, 4)], [random(2, 3, 4), random(4, 4)])
    (branch,) = branches(graph)
    assert "tanh" not in {node.op.name for arm in branch.subgraphs for node in arm.nodes}


def test_a_case_that_cannot_work_fails_only_when_it_comes_about():
    graph = model(
        "(float[n, 3, t] x, float[1, 8, 3] w, float[1, 8, 2] r) => (float[n, 2] h)",
        f"""{squeeze("flat", "x", "last")}
        dims = Shape(flat)
        rank = Size(dims)
        is_unbatched = Equal(rank, single)
        batch = If(is_unbatched) <
            then_branch = c () => (float[] p) {{ p = Unsqueeze(flat, zero) }},
            else_branch = d () => (float[] q) {{ q = Identity(flat) }}>
        steps = Unsqueeze(batch, zero)
        every, final = LSTM<hidden_size = 2>(steps, w, r)
        h = Squeeze(final, zero)""",
    )
    weights = random(1, 8, 3), random(1, 8, 2)
    cross_check(graph, [random(1, 3, 1), *weights], [random(4, 3, 1), *weights])
    assert not branches(graph)
    with pytest.raises(InputError, match="LSTM"):
        interpreter(graph)([random(4, 3, 2), *weights])


def test_a_model_fails_to_import_if_no_case_can_work():
    with pytest.raises(ModelError, match="MatMul"):
        import_model(model("(float[n, 3] x, float[4, 4] w) => (y)", "s = Squeeze(x) y = MatMul(s, w)"))


def test_squeeze_without_axes():
    graph = model("(float[n, t, 4] x) => (float[?, ?, 4] y)", "s = Squeeze(x) r = Relu(s) y = Add(x, r)")
    cross_check(graph, *([random(n, t, 4)] for n, t in [(2, 5), (1, 5), (3, 1), (1, 1)]))


def test_outputs_lose_their_axes_of_one():
    graph = model(
        "(float[n, t] x) => (float[n] all, float[n] some, float[n, t] same, int64[?] dims)",
        f"""s = Squeeze(x)
        all = Sigmoid(s)
        dims = Shape(s)
        same = Neg(x)
        {squeeze("some", "x", "last")}""",
    )
    cross_check(graph, *([random(n, t)] for n, t in [(2, 5), (1, 5), (3, 1), (1, 1), (0, 1)]))
    assert [port.shape for port in import_model(graph).signature.outputs[:3]] == [("n", "t")] * 3


def test_an_output_that_was_resized_after_its_squeeze():
    graph = model("(float[n, 4] x) => (float[?] y)", "s = Squeeze(x) y = Concat<axis = 0>(s, s)")
    cross_check(graph, [random(1, 4)], [random(3, 4)])


def test_what_has_been_checked_needs_no_fork():
    nodes = "c = Concat<axis = 1>(x, h) s = Squeeze(x) y = Concat<axis = 0>(s, s)"
    graph = model("(float[n, 4] x, float[1, 4] h) => (y)", nodes)
    graph.graph.output.add(name="c")
    assert import_model(graph).signature.outputs[0].shape == (8,)


def test_a_question_passes_out_of_a_branch_and_a_function():
    graph = model(
        "(bool c, float[n, 4] x) => (float[?, 4] y)",
        """s = If(c) <
            then_branch = a () => (float[] p) { p = local.squeezed(x) },
            else_branch = b () => (float[] q) { minus = Neg(x) q = Squeeze(minus) }>
        y = Reshape(s, rows)""",
        '<domain: "local", opset_import: ["": 17]> squeezed (a) => (b) { b = Squeeze(a) }',
        local=1,
    )
    agrees(graph, *([np.array(c), random(n, 4)] for c in (True, False) for n in (1, 3)))


def test_the_data_may_decide():
    graph = model(
        "(bool c, float[n, 4] x) => (float[?, 4] y, int64[1] z)",
        """s = If(c) <
            then_branch = a () => (float[] p) { p = Unsqueeze(x, zero) },
            else_branch = b () => (float[] q) { q = Neg(x) }>
        e = Softmax<axis = 0>(s)
        y = Reshape(e, rows)
        positive = Greater(y, nothing)
        found = NonZero(positive)
        column = ReduceMax<axes = [0]>(found)
        kept = Squeeze(column)
        total = ReduceSum(kept)
        z = Reshape(total, one)""",
    )
    cross_check(graph, *([np.array(c), random(3, 4)] for c in (True, False)))


def test_forks_one_after_another_do_not_multiply():
    nodes = " ".join(f"s{k} = Squeeze(x{k}) x{k + 1} = Reshape(s{k}, rows)" for k in range(30))
    graph = model("(float[n, 4] x0) => (float[?, 4] x30)", nodes)
    agrees(graph, [random(1, 4)], [random(3, 4)])
    assert len(list(import_model(graph).graph.walk())) < 300


def test_past_the_limits_only_the_usual_case_is_compiled():
    nodes = "s = Squeeze(x) r = Relu(s) y = ReduceSum<keepdims = 0>(r)"
    agrees(model("(float[a, b, c, d] x) => (float y)", nodes), [random(2, 2, 2, 2)], [random(1, 2, 1, 1)])
    many = model("(float[a, b, c, d, e, f] x) => (float y)", nodes)
    with pytest.warns(UserWarning, match="some inputs will be refused"):
        agrees(many, [random(2, 2, 2, 2, 2, 2)])

    chain = " ".join(f"v{k + 1} = Neg(v{k})" for k in range(600))
    graph = model("(float[n, 4] x) => (float[?, 4] y)", f"v0 = Squeeze(x) {chain} y = Reshape(v600, rows)")
    with pytest.warns(UserWarning, match="some inputs will be refused"):
        run = interpreter(graph)
    assert_same(run([random(2, 4)]), [random(2, 4)])
    with pytest.raises(InputError, match="whether an open dim is 1"):
        run([random(1, 4)])


def test_many_squeezes_that_meet_at_one_node():
    inputs = ", ".join(f"float[n, 4] x{k}" for k in range(14))
    nodes = " ".join(f"s{k} = Squeeze(x{k})" for k in range(14))
    graph = model(f"({inputs}) => (y)", f"{nodes} y = Concat<axis = -1>({', '.join(f's{k}' for k in range(14))})")
    agrees(graph, *([random(n, 4, seed=k) for k in range(14)] for n in (1, 3)))


@pytest.mark.parametrize(
    "nodes",
    [
        """z = If(c) <then_branch = a () => (p) { p = Squeeze(x) }, else_branch = b () => (q) { q = Neg(x) }>
        y = Relu(z)""",
        "s = Squeeze(x) f = Flatten(s) u = Unsqueeze(f, zero) y = DFT(u)",
    ],
)
def test_the_usual_case_is_compiled_if_only_the_others_are_in_the_way(nodes):
    with pytest.warns(UserWarning, match="some inputs will be refused"):
        agrees(model("(bool c, float[n, 2] x) => (y)", nodes), [np.array(True), random(4, 2)])


def test_a_loop_before_a_question_runs_once():
    body = """<domain: "local", opset_import: ["": 17]> f (m, go, a) => (b) {
        l = Loop(m, go, a) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) { d = Identity(c) w = Neg(v) }>
        b = Squeeze(l)
    }"""
    graph = model("(int64 m, float[n, 4] x) => (y)", "y = local.f(m, yes, x)", body, local=1)
    assert "while" not in [node.op.name for node in import_model(graph).graph.nodes]


TOTAL = """
    dims = Shape(x)
    count = Gather(dims, first)
    total, each = Loop(count, yes, nothing) <body = b (int64 i, bool go, float[] sum)
        => (bool on, float[] more, float[] row) {
        on = Identity(go)
        row = Gather(x, i)
        more = Add(sum, row)
    }>"""


def test_a_loop_state_that_starts_as_a_scalar():
    graph = model("(float[t, 2, 3] x) => (float[2, 3] y, float[t, 2, 3] each)", f"{TOTAL} y = Relu(total)")
    with pytest.warns(UserWarning, match="whether the loop runs"):
        cross_check(graph, [random(1, 2, 3)], [random(4, 2, 3)])
        run = interpreter(graph)
    with pytest.raises(InputError, match="whether the loop runs"):
        run([random(0, 2, 3)])

    graph = model("(float[t, 3] x, float[3] bias) => (y)", f"{TOTAL} y = Add(total, bias)")
    agrees(graph, *([random(t, 3), random(3)] for t in (0, 1, 4)))


def test_a_first_step_that_is_apart_is_not_taken_for_the_whole_loop():
    loop = """y = Loop({}, yes, nothing) <body = b (int64 i, bool go, float[] sum) => (bool on, float[] more) {{
        on = Less(i, single)
        row = Gather(x, i)
        more = Add(sum, row)
    }}>"""
    agrees(model("(float[2, 3] x) => (float[3] y)", loop.format('""')), [random(2, 3)])
    with pytest.warns(UserWarning, match="whether the loop runs"):
        agrees(model("(float[1, 3] x, int64 n) => (y)", loop.format("n")), [random(1, 3), np.array(1)])


def test_a_single_step_apart_with_rows_whose_size_the_data_decides():
    graph = model(
        "(float[3] x, int64 n) => (y)",
        """sum, y = Loop(n, yes, nothing) <body = b (int64 i, bool go, float[] s) => (bool on, float[] more, found) {
            on = Identity(go)
            more = Add(s, x)
            found = NonZero(more)
        }>""",
    )
    agrees(graph, *([random(3), np.array(n)] for n in (1, 3)))


def test_bounds_of_open_length():
    graph = model(
        "(float[4, 5] x, int64[k] a, int64[k] b, int64[k] axes) => (y, z)",
        "y = Slice(x, a, b) z = Slice(x, a, b, axes)",
    )
    agrees(graph, [random(4, 5), ints(1, 2), ints(3, 4), ints(1, 0)], [random(4, 5), ints(1), ints(3), ints(-1)])


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Reshape(x, target)", ints(2, -1, 3)),
        ("Expand(x, target)", ints(2, 3, 1)),
        ("ConstantOfShape(target)", ints(1, 2, 3)),
    ],
)
def test_a_shape_of_open_length(node, shape):
    graph = model("(float[n] x, int64[rank] target) => (float[a, b, c] y)", f"z = {node} y = Softmax(z)")
    cross_check(graph, [random(12), shape])
    with pytest.raises(InputError, match="another rank than the model declares"):
        interpreter(graph)([random(12), ints(12)])


def test_a_shape_of_open_length_needs_a_declared_rank_or_none():
    agrees(
        model("(float[n] x, int64[k] target) => (y)", "z = Reshape(x, target) e = Softmax(z) y = Reshape(e, last)"),
        [random(12), ints(12)],
        [random(12), ints(2, 3, 2)],
    )
    with pytest.raises(UnsupportedError, match="the length of the shape must be known"):
        import_model(model("(float[n] x, int64[k] target) => (y)", "y = Reshape(x, target)"))


@pytest.mark.filterwarnings("ignore:the output")
def test_the_backend_compiles_again_rather_than_trust_a_declared_rank():
    prepared = relay_onnx.backend.prepare(model("(float[n] x, int64[k] to) => (float[a, b] y)", "y = Reshape(x, to)"))
    assert prepared.run([random(6), ints(1, 2, 3)])[0].shape == (1, 2, 3)

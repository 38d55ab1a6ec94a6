"""Outputs that a model feeds back to its inputs."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relay_onnx
from relay_onnx import InputError
from relay_onnx.building import compile_module
from relay_onnx.core import ops
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.schedule.segments import node_of
from tests.support.checking import assert_same, oracle, parse, random
from tests.support.decoding import BUILT, ByHand, assert_follows, in_turn, spelled_out, tokens, vectors
from tests.support.deployed import LOG

RUNNING_SUM = parse("""
    g (float[rows, 3] total, float[rows, 3] x, int64 count) => (float[rows, 3] next_total, y, int64 next_count)
    <int64 one = {1}> { next_total = Add(total, x) y = Neg(next_total) next_count = Add(count, one) }""")
SUMS = {"total": "next_total", "count": "next_count"}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoder") / "decoder.so"
    relay_onnx.compile(BUILT.model(), state="auto").export(path)
    return relay_onnx.load(path)


@pytest.fixture(scope="module")
def log():
    return relay_onnx.compile(LOG, state="auto")


def test_paired_ports_leave_the_model(decoder):
    assert [port.name for port in (*decoder.inputs, *decoder.outputs)] == ["input_ids", "attention_mask", "logits"]
    assert decoder.new_state().to_dict() == {}


def test_a_decoder_follows_onnxruntime_while_its_cache_grows(decoder):
    assert_follows(decoder, ByHand(BUILT.model()), in_turn(tokens, 3, 1, 1, 60, 1, 200, 1, 1))


def test_a_padded_batch(decoder):
    steps = in_turn(tokens, 5, 1, 1, batch=2)
    for inputs in steps:
        inputs["attention_mask"][1, :2] = 0
    reference = ByHand(BUILT.model(), batch=2)
    state = decoder.new_state()
    assert_same([decoder.run(steps[0], state)[0][:, :3]], [reference.run(steps[0])[0][:, :3]], 1e-4, 1e-4)
    assert_follows(decoder, reference, steps[1:], state)


def extensions_in_place(compilation):
    nodes = (node_of(step) for step, _ in compilation.schedule.walk())
    return [node.params["may_take"] for node in nodes if node.op is ops.EXTEND]


def test_attention_that_is_spelled_out_is_one_kernel_over_a_cache_in_place():
    compilation = compile_module(relay_onnx.from_onnx(spelled_out())[0], "llvm", {}, state="auto")
    assert extensions_in_place(compilation) == [True, True]
    names = {function.name_hint.rpartition("_")[0] for function in compilation.functions.by_name}
    assert "cached_attention" in names and not names & {"softmax", "concat", "broadcast"}
    inputs = in_turn(vectors, 2, 1, 300, 1, 17, 1, batch=2)
    assert_follows(relay_onnx.Model(compilation.artifact), ByHand(spelled_out(), 2, 8), inputs)


def test_a_cache_whose_dims_all_go_by_other_names_grows_in_place():
    model = parse(
        """g (float[n, t, 64] qkv, float[a, b, p, c] past_k, float[d, e, q, f] past_v, int32[n] last, int32 total)
        => (y, present_k, present_v) { y, present_k, present_v = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2>(qkv, "", "", past_k, past_v, last, total) }""",
        com_microsoft=1,
    )
    assert extensions_in_place(compile_module(relay_onnx.from_onnx(model)[0], "llvm", {}, state="auto")) == [True, True]


@pytest.mark.parametrize(
    "nodes",
    [
        "present = Concat<axis = 0>(past, x) y = Reshape(past, sizes)",
        "both = Concat<axis = 0>(past, x) present = Reshape(both, flat) y = Neg(x)",
        "row = Reshape(past, flat) more = Reshape(x, flat) present = Concat<axis = 1>(row, more) y = Neg(x)",
    ],
)
def test_a_reshape_of_a_state_is_more_than_a_renaming(nodes):
    model = parse(f"""g (float[a, b] past, float[c, b] x, int64[2] sizes) => (present, y) <int64[2] flat = {{1, -1}}>
        {{ {nodes} }}""")
    past, x, sizes = random(2, 3), random(4, 3), np.array([3, 2])
    compiled = relay_onnx.compile(model, state="auto")
    state = compiled.new_state({"past": past})
    (y,) = compiled.run({"x": x, "sizes": sizes}, state)
    assert_same([state.to_dict()["past"], y], oracle(model, [past, x, sizes]))


def test_a_copy_goes_its_own_way(decoder):
    reference = ByHand(BUILT.model())
    state = assert_follows(decoder, reference, in_turn(tokens, 7))
    caches = reference.caches
    for new, branch in enumerate([state.copy(), copy.deepcopy(state), decoder.new_state(caches), state], 1):
        reference.caches = caches
        assert_follows(decoder, reference, [tokens(7, new)], branch)


def test_many_states_from_many_threads(decoder):
    prefix = decoder.new_state()
    decoder.run(tokens(0, 4), prefix)

    def generate(new):
        state = prefix.copy()
        return [decoder.run(tokens(4 + step * new, new), state)[0] for step in range(20)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(generate, range(1, 9)))
    assert_same(together, list(map(generate, range(1, 9))), 0, 0)


def test_a_context_past_the_limit_leaves_the_state_whole(decoder):
    reference = ByHand(BUILT.model())
    state = assert_follows(decoder, reference, in_turn(tokens, BUILT.context - 1))
    for bad, words in [(tokens(BUILT.context - 1, 2), "outside the 600"), (tokens(BUILT.context - 1, 1, 2), "batch")]:
        with pytest.raises(InputError, match=words):
            decoder.run(bad, state)
    assert_follows(decoder, reference, [tokens(BUILT.context - 1, 1)], state)


def test_a_run_that_fails_after_it_has_appended(log):
    state = log.new_state({"past": random(2, 3)})
    with pytest.raises(InputError, match="out of range"):
        log.run({"x": random(2, 2), "index": 5}, state)
    assert_same([state.to_dict()["past"]], [random(2, 3)], 0, 0)
    assert_same(log.run({"x": random(2, 1), "index": -1}, state), [random(2, 1)[:, 0]], 0, 0)


@pytest.mark.parametrize("grows", [False, True])
def test_a_run_that_fails_after_it_has_overwritten(grows):
    first = "longer = Concat<axis = 0>(past, x)" if grows else "longer = Identity(past)"
    model = parse(f"""g (float[{"n" if grows else 5}, 2] past, int64[2, 1] rows, float[2, 2] x) => (present, y)
        <int64[1, 1] top = {{0}}, float[1, 2] sevens = {{7, 7}}> {{
        {first}
        once = ScatterND(longer, rows, x)
        present = ScatterND<reduction = "add">(once, top, sevens)
        index = Cast<to = 7>(x)
        y = Gather(present, index) }}""")
    compiled = relay_onnx.compile(model, state="auto")
    state = compiled.new_state({"past": random(5, 2)})
    with pytest.raises(InputError, match="out of range"):
        compiled.run({"rows": [[0], [3]], "x": [[1, 2], [3, 99]]}, state)
    assert_same([state.to_dict()["past"]], [random(5, 2)], 0, 0)
    compiled.run({"rows": [[0], [3]], "x": [[1, 2], [3, 4]]}, state)
    expected = np.concatenate([random(5, 2), np.float32([[1, 2], [3, 4]])[: 2 * grows]])
    expected[[0, 3]] = [[8, 9], [3, 4]]
    assert_same([state.to_dict()["past"]], [expected], 0, 0)


def test_rewinding_a_cache_is_undone_if_the_run_fails():
    model = parse("""g (float[n] past, float[2] x, int64 index) => (present, y)
        <int64[1] zero = {0}, int64[1] kept = {-3}> {
        head = Slice(past, zero, kept) present = Concat<axis = 0>(head, x) y = Gather(present, index) }""")
    compilation = compile_module(relay_onnx.from_onnx(model)[0], "llvm", {}, state="auto")
    assert extensions_in_place(compilation) == [True]
    compiled = relay_onnx.Model(compilation.artifact)
    state = compiled.new_state({"past": [1, 2, 3, 4]})
    with pytest.raises(InputError, match="out of range"):
        compiled.run({"x": [8, 9], "index": 3}, state)
    assert state.to_dict()["past"].tolist() == [1, 2, 3, 4]
    compiled.run({"x": [8, 9], "index": 2}, state)
    assert state.to_dict()["past"].tolist() == [1, 8, 9]


def test_a_state_is_not_copied_over_itself():
    model = parse("""g (float[n] past) => (present) <int64[1] zero = {0}, int64[1] kept = {-1}>
        { head = Slice(past, zero, kept) present = Concat<axis = 0>(head, past) }""")
    assert extensions_in_place(compile_module(relay_onnx.from_onnx(model)[0], "llvm", {}, state="auto")) == [False]


def test_state_that_is_passed_on_swapped_or_shown():
    model = parse("""g (float[2] a, float[2] b, float[2] c, float[2] x) => (next_a, next_b, next_c, shown, y) {
        next_a = Identity(b) next_b = Identity(x) next_c = Identity(c) shown = Identity(c) y = Identity(a) }""")
    compiled = relay_onnx.compile(model, state={name: f"next_{name}" for name in "abc"})
    state = compiled.new_state({"c": [5, 6]})
    for step in range(1, 6):
        shown, y = compiled.run({"x": [step, step]}, state)
        assert (shown.tolist(), y.tolist()) == ([5, 6], [max(step - 2, 0)] * 2)
        shown[:] = y[:] = -1


def test_a_model_whose_only_output_is_its_state():
    compiled = relay_onnx.compile(
        parse("g (int64 past) => (present) <int64 one = {1}> { present = Add(past, one) }"), state="auto"
    )
    state = compiled.new_state()
    assert [compiled.run({}, state) for _ in range(3)] == [[], [], []]
    assert state.to_dict()["past"] == 3


@pytest.mark.parametrize("engine", ["own", "tvm", "in memory"])
def test_each_engine_carries_a_state(engine, monkeypatch, tmp_path):
    if engine == "in memory" and installed_dialect() == "relay":
        pytest.skip("only Relax runs without a C compiler")

    def built(model, state):
        compiled = relay_onnx.compile(model, state=state, kernels="tvm" if engine == "tvm" else "own")
        if engine == "in memory":
            monkeypatch.setenv("CC", "no-such-compiler")
            return compiled
        compiled.export(tmp_path / "model.so")
        return relay_onnx.load(tmp_path / "model.so")

    sums = built(RUNNING_SUM, SUMS)
    state = sums.new_state({"count": 0})
    for step in (1, 2, 3):
        assert_same(sums.run({"x": random(4, 3)}, state), [-step * random(4, 3)])
    assert list(state.to_dict()) == list(SUMS) and state.to_dict()["count"] == 3

    log = built(LOG, "auto")
    state = log.new_state({"past": random(2, 3)})
    branch = state.copy()
    log.run({"x": random(2, 2), "index": 0}, state)
    assert_same(
        [state.to_dict()["past"], branch.to_dict()["past"]], [np.hstack([random(2, 3), random(2, 2)]), random(2, 3)]
    )


def test_a_recurrent_state_takes_its_unnamed_batch_from_the_input():
    model = parse("""g (float[1, ?, 2] x, float[1, ?, 3] h, float[1, 3, 2] w, float[1, 3, 3] r) => (y, last)
        { y, last = RNN<hidden_size = 3>(x, w, r, "", "", h) }""")
    compiled = relay_onnx.compile(model, state={"h": "last"})
    state = compiled.new_state()
    x, w = random(1, 5, 2), random(1, 3, 2)
    compiled.run({"x": x, "w": w, "r": random(1, 3, 3)}, state)
    assert_same([state.to_dict()["h"]], [np.tanh(x @ w[0].T)], atol=1e-5)


def test_a_state_outlives_its_model():
    compiled = relay_onnx.compile(LOG, state="auto")
    state = compiled.new_state({"past": random(2, 3)})
    del compiled
    assert_same([state.copy().to_dict()["past"]], [random(2, 3)])


def test_what_is_no_state_of_the_model_is_refused(log, decoder):
    inputs = {"x": random(2, 1), "index": 0}
    other = decoder.new_state()
    refusals = {
        "another model": lambda: log.run(inputs, other),
        "make one with new_state": lambda: log.run(inputs),
        "not be a dict": lambda: log.run(inputs, {}),
        "no tensor 'present'; it has 'past'": lambda: log.new_state({"present": random(2, 1)}),
        r"shape \[2, length\], but has \[3, 1\]": lambda: log.new_state({"past": random(3, 1)}),
        "must be float32": lambda: log.new_state({"past": np.zeros((2, 1))}),
        "dict keyed by name": lambda: log.new_state([random(2, 1)]),
        "cannot be pickled": lambda: pickle.dumps(other),
        "has no state": relay_onnx.compile(LOG).new_state,
    }
    for words, attempt in refusals.items():
        with pytest.raises(InputError, match=words):
            attempt()
    assert_follows(decoder, ByHand(BUILT.model()), in_turn(tokens, 2), other)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("auto", "finds no input past"),
        (["total"], 'is "auto" or a dict'),
        ({"totl": "y"}, "'totl', which is not an input"),
        ({"total": "total"}, "'total', which is not an output"),
        ({"total": "next_count"}, r"int64\[\], cannot be fed back"),
        ({"total": "y", "x": "y"}, "one output back to two inputs"),
    ],
)
def test_pairs_that_cannot_be_are_refused(state, words):
    with pytest.raises(InputError, match=words):
        relay_onnx.compile(RUNNING_SUM, state=state)

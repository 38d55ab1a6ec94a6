"""A session does what onnxruntime's does."""

import collections
import os
import queue

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx import ort
from relay_onnx.ort import digests, element_types, providers
from relay_onnx.ort.capi import _pybind_state as state
from relay_onnx.testing.oracle import onnxruntime
from tests.support.checking import assert_same, parse, random
from tests.support.deployed import dense, dense_case

MODEL = parse("""
    g (float[n, 3] x, int64[?] i, float k, float[3] w) => (float[a, b] y, int64[?] picked, float[] z)
    <float[3] w = {1, 2, 3}, int64[4] table = {5, 6, 7, 8}> {
        y = Mul(x, w)
        picked = Gather(table, i)
        z = Add(x, k)
    }""")
MODEL.producer_name = "a producer"
MODEL.doc_string = "what it does"
onnx.helper.set_model_props(MODEL, {"characters": "é\n字"})
FEED = {"x": random(2, 3), "i": np.array([3, 0]), "k": np.array(2, "float32")}


def both(model, configure=lambda module, options: None):
    """Our session and onnxruntime's."""
    sessions = []
    for module in (ort, onnxruntime):
        options = module.SessionOptions()
        options.log_severity_level = 4
        configure(module, options)
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        sessions.append(module.InferenceSession(source, options, ["CPUExecutionProvider"]))
    return sessions


def ports(session):
    groups = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    return [[(port.name, port.type, port.shape) for port in group] for group in groups]


def agree(sessions, feed, names=None):
    assert_same(*(session.run(names, feed) for session in sessions))


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELAY_ONNX_CACHE", str(tmp_path_factory.mktemp("cache")))
        return both(MODEL)


def test_it_describes_the_model_alike(sessions):
    ours, real = sessions
    assert ports(ours) == ports(real)
    assert vars(ours.get_modelmeta()) == {
        name: getattr(real.get_modelmeta(), name) for name in dir(real.get_modelmeta()) if name[0] != "_"
    }
    assert (ours.get_providers(), ours.get_provider_options()) == (real.get_providers(), real.get_provider_options())
    for name in ("_providers", "_provider_options", "_model_path", "_model_bytes"):
        assert getattr(ours, name) == getattr(real, name)
    ours.get_inputs()[0].shape[0] = 7
    assert ports(ours) == ports(real)


@pytest.mark.parametrize("names", [None, [], ["z", "y"], ("picked",), ["y", "y"], {"z": 0}.keys()])
def test_outputs_are_chosen_by_name(sessions, names):
    agree(sessions, FEED, names)


@pytest.mark.parametrize(
    "change",
    [
        {"x": [[1, 2, 3]], "i": [1]},
        {"x": [np.ones(3)], "i": [1.5]},
        {"i": []},
        {"x": random(3, 4).T},
        {"unknown": None, "w": None},
        {"w": random(3)},
        {"k": random(2, 1)},
    ],
    ids=["lists", "lists to cast", "empty list", "strided", "None", "initializer", "scalar with dims"],
)
def test_feeds_that_onnxruntime_takes(sessions, change):
    agree(sessions, FEED | change)
    agree(sessions, collections.UserDict(FEED))


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, FEED | {"x": np.ones((1, 3))}, "'x' must be float32, but is float64"),
        (None, FEED | {"x": random(3)}, r"'x' must have the shape \['n', 3\], but has \[3\]"),
        (None, FEED | {"w": random(4)}, r"'w' must have the shape \[3\]"),
        (None, FEED | {"table": np.arange(4)}, "no input named 'table'"),
        (None, FEED | {"i": np.array([4])}, "index is out of range"),
        (None, {"x": FEED["x"]}, r"\['i', 'k'\] are missing"),
        (["q"], FEED, "no output named 'q'"),
        ("y", FEED, "as a list"),
    ],
)
def test_wrong_runs_raise_errors_of_the_same_names(sessions, builds, names, feed, cause):
    with pytest.raises(Exception, match=cause) as ours:
        sessions[0].run(names, feed)
    with pytest.raises(Exception) as real:
        sessions[1].run(names, feed)
    assert ours.type.__name__ == real.type.__name__
    assert not builds


def test_wrong_models(tmp_path):
    unknown = parse("g (float[] x) => (y) { y = com.example.Mystery(x) }", com_example=1)
    mismatched = parse("g (float[2] x, float[3] z) => (y) { y = Add(x, z) }")
    for model, errors, cause in [
        (tmp_path / "absent.onnx", (state.NoSuchFile, relay_onnx.ModelError), "absent.onnx"),
        (b"junkjunk", (state.InvalidProtobuf, relay_onnx.ModelError), "not an ONNX model"),
        (unknown.SerializeToString(), (state.NotImplemented, relay_onnx.UnsupportedError), "Mystery"),
        (mismatched.SerializeToString(), (state.InvalidGraph, relay_onnx.ModelError), "Add"),
        (MODEL, (TypeError,), "path or bytes"),
    ]:
        with pytest.raises(errors[0], match=cause) as raised:
            ort.InferenceSession(model)
        assert isinstance(raised.value, errors[-1])


def test_old_models_list_initializers_that_cannot_be_fed():
    model = parse("g (float[3] x, float[3] w) => (float[3] y) <float[3] w = {1, 2, 3}> { y = Mul(x, w) }", 9)
    model.ir_version = 3
    ours, real = both(model)
    assert ports(ours) == ports(real)
    with pytest.raises(state.InvalidArgument, match="no input named 'w'"):
        ours.run(None, {"x": random(3), "w": random(3)})


def test_what_the_model_leaves_open_compiles_on_first_use(tmp_path, builds):
    path = tmp_path / "model.onnx"
    model = parse("g (float[] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    model.doc_string = " " * digests.LARGE_BYTES
    feeds = [{"x": random(*shape), "axes": [axis]} for shape, axis in [((2, 3), 0), ((4, 5), 0), ((2, 3, 4), 1)]]
    for built in (2, 0):
        builds.clear()
        onnx.save(model, path)
        sessions = both(path)
        path.unlink()
        assert not builds
        assert ports(sessions[0]) == ports(sessions[1])
        for feed in feeds * 2:
            agree(sessions, feed)
        assert len(builds) == built


@pytest.mark.filterwarnings("error")
def test_unusual_ranks_get_a_library_of_their_own(builds):
    sessions = both(parse("g (float[n, m] x) => (int64[?] y) { s = Squeeze(x) t = Transpose(s) y = Shape(t) }"))
    for shape in [(2, 3), (4, 5), (1, 3), (1, 1)]:
        agree(sessions, {"x": random(*shape)})
    builds.clear()
    sessions = both(parse("g (float[n, m] x) => (float[] y) { s = Squeeze(x) y = Transpose(s) }"))
    for shape in [(2, 3), (4, 5), (6, 7)]:
        agree(sessions, {"x": random(*shape)})
    assert len(builds) == 1
    agree(sessions, {"x": random(1, 3)})


def test_sequences_and_optionals():
    sessions = both(
        parse("""g (seq(float[n]) s, optional(float[2]) o) => (seq(float[n]) t, bool has)
                 { t = Identity(s) has = OptionalHasElement(o) }""")
    )
    assert ports(sessions[0]) == ports(sessions[1])
    for optional in ({}, {"o": None}, {"o": random(2)}):
        agree(sessions, {"s": [random(2), random(3)]} | optional)


def test_strings_and_maps():
    model = parse(
        """g (string[n] words, float[n, 2] p, map(string, float[]) row)
            => (string[n] same, seq(map(string, float[])) named, seq(map(int64, float[])) numbered, float[1, 2] v) {
            same = Identity(words)
            named = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "é"]>(p)
            numbered = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(p)
            v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(row)
        }""",
        ai_onnx_ml=1,
    )
    sessions = both(model)
    assert ports(sessions[0]) == ports(sessions[1])
    for words in (["x", "字"], np.array(["x", "字"]), np.array(["x", "字"], object)):
        feed = {"words": words, "p": random(2, 2), "row": {"b": 2.0}}
        agree(sessions, feed)
        agree(sessions, feed | {"unknown": None})


def test_options_that_change_the_model():
    model = parse("g (float[n, m] x) => (float[?, ?] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    kept = []

    def configure(module, options):
        options.add_free_dimension_override_by_name("n", 3)
        options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 2)
        kept.append(module.OrtValue.ortvalue_from_numpy(weights))
        options.add_initializer("w", kept[-1])

    for weights in (random(2), random(2, seed=1)):
        ours, real = both(model, configure)
        assert ports(ours) == ports(real)
        assert_same(ours.run(None, {"x": random(3, 2)}), [random(3, 2) * weights])
    weights = random(3)
    with pytest.raises(state.InvalidArgument, match=r"'w' is float32\[2\], and the options give float32\[3\]"):
        both(model, configure)


def test_options_have_the_fields_and_defaults_of_onnxruntime():
    def fields(options):
        values = {name: getattr(options, name) for name in dir(options) if name[0] != "_"}
        return {name: getattr(value, "value", value) for name, value in values.items() if not callable(value)}

    for name in ("SessionOptions", "RunOptions"):
        assert fields(getattr(ort, name)()).items() >= fields(getattr(onnxruntime, name)()).items()
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        for member, value in getattr(onnxruntime, name).__members__.items():
            assert getattr(ort, name)[member] == int(value)
    with pytest.raises(AttributeError):
        ort.SessionOptions().threads = 1


@pytest.mark.skipif(not os.path.isdir("/proc/self/task") or len(os.sched_getaffinity(0)) < 2, reason="it needs 2 cores")
def test_thread_counts_are_honoured():
    def threads_started(count):
        options = ort.SessionOptions()
        options.intra_op_num_threads = count
        before = set(os.listdir("/proc/self/task"))
        session = ort.InferenceSession(dense().SerializeToString(), options)
        session.run(None, dense_case(2000)[0])
        return len(set(os.listdir("/proc/self/task")) - before)

    threads_started(1)  # compiling starts some too
    assert [threads_started(1), threads_started(2)] == [0, 1]


def test_the_model_that_is_saved_as_optimised_can_be_loaded(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = ort.InferenceSession(MODEL.SerializeToString(), options)
    agree([session, *both(options.optimized_model_filepath)[1:]], FEED)
    options.optimized_model_filepath = str(tmp_path / "absent" / "optimised.onnx")
    with pytest.raises(relay_onnx.LibraryError, match="does not exist"):
        ort.InferenceSession(MODEL.SerializeToString(), options)


def test_what_is_lacking_says_so():
    for field, value in (("enable_profiling", True), ("optimized_model_filepath", "optimised.ort")):
        options = ort.SessionOptions()
        setattr(options, field, value)
        with pytest.raises(state.NotImplemented, match=field):
            ort.InferenceSession(MODEL.SerializeToString(), options)
    with pytest.raises(state.NotImplemented, match="register_op"):
        ort.SessionOptions().register_custom_ops_library("operators.so")
    with pytest.raises(state.NotImplemented, match="'cuda'"):
        ort.OrtValue.ortvalue_from_numpy(random(2), "cuda", 0)
    with pytest.raises(AttributeError, match="stands in for onnxruntime, has no 'SparseTensor'"):
        _ = ort.SparseTensor


def test_providers(sessions, monkeypatch):
    ours = sessions[0]
    monkeypatch.setattr(providers, "_why_no_cuda", lambda: "there is no GPU")
    assert (ort.get_available_providers(), ort.get_device()) == (["CPUExecutionProvider"], "CPU")
    ours.set_providers([("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})])
    ours.set_providers(["CPUExecutionProvider"], [{}])
    for name, cause in (("CUDAExecutionProvider", "there is no GPU"), ("DmlExecutionProvider", "'DmlExecution")):
        with pytest.warns(UserWarning, match=cause):
            ours.set_providers([name])
        assert ours.get_providers() == ["CPUExecutionProvider"]
    for wrong in (([3],), (["CPUExecutionProvider"], [{}, {}])):
        with pytest.raises(ValueError, match="provider"):
            ours.set_providers(*wrong)


def test_run_options_and_running_in_the_background(sessions):
    ours, real = sessions
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    answers = queue.Queue()
    ours.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine", options)
    outputs, user_data, error = answers.get(timeout=60)
    assert_same(outputs, real.run(["y"], FEED))
    assert (user_data, error) == ("mine", "")
    options.terminate = True
    with pytest.raises(state.Fail, match="terminate"):
        ours.run(None, FEED, options)
    ours.run_async(None, FEED, lambda *answer: answers.put(answer), None, options)
    assert "terminate" in answers.get(timeout=60)[2]


def test_binding_and_values(sessions):
    def exercise(module, session):
        x = random(2, 3)
        y = np.zeros((2, 3), "float32")
        value = module.OrtValue.ortvalue_from_numpy(np.array([1, 2]))
        picked = module.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.INT64)
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_ortvalue_input("i", value)
        binding.bind_cpu_input("k", FEED["k"])
        with pytest.raises(RuntimeError, match="output"):
            session.run_with_iobinding(binding)
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        binding.bind_ortvalue_output("picked", picked)
        x += 1
        value.update_inplace(np.array([3, 0]))
        session.run_with_iobinding(binding)
        arrays = [*binding.copy_outputs_to_cpu(), y.copy(), picked.numpy().copy()]
        facts = [
            (v.shape(), v.data_type(), v.device_name(), v.is_tensor(), v.element_type(), v.has_value())
            for v in binding.get_outputs()
        ]
        binding.bind_output("y", "cpu", 0, np.float32, (1, 3), y.ctypes.data)
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        values = {name: module.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
        arrays += [*session.run(None, values), session.run_with_ort_values(["y"], values)[0].numpy()]
        return arrays, facts

    ours, real = map(exercise, (ort, onnxruntime), sessions)
    assert_same(ours[0], real[0])
    assert ours[1] == real[1]


def test_element_types_are_onnxs():
    for number in [*range(1, 14), *range(16, 21)]:
        dtype = element_types.as_dtype(number)
        assert dtype == onnx.helper.tensor_dtype_to_np_dtype(number)
        assert (
            ort.OrtValue(np.empty(0, dtype)).data_type() == f"tensor({onnx.TensorProto.DataType.Name(number).lower()})"
        )

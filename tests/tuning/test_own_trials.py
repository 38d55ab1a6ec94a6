"""Real builds and real outputs, with timings that the test makes up."""

from dataclasses import replace

import pytest

pytest.importorskip("tvm.tirx")

from tvm import relax

import relay_onnx
from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu import planar, stencil
from relay_onnx.building import BuildOptions, listing, records_for
from relay_onnx.records import Record
from relay_onnx.tuning import own as trials
from relay_onnx.tuning import race, run
from tests.support.checking import assert_same, oracle, parse, random
from tests.support.tuning import interrupting_after, lines

POOLS = parse("""g(float[1,8,4,n] x) => (float[?,?,?,?] y) {
    a = MaxPool<kernel_shape=[1,2]>(x) y = AveragePool<kernel_shape=[2,2]>(a) }""")
X = random(1, 8, 4, 30)


@pytest.fixture
def pretend(monkeypatch):
    """Gives each kernel the same time, or its `shares`, and each choice the speedup that a function says."""
    monkeypatch.setattr(trials, "_BREADTHS", ((0.05, 1),))
    monkeypatch.setattr(planar, "suits_pool", lambda *_: False)  # that kernel has no choices
    choose = Knobs.choose

    def among_few(knobs, name, usual, rest):
        return choose(knobs, name, 2, (6, 3)) if name == "pixels" else choose(knobs, name, usual, [*rest][:2])

    monkeypatch.setattr(Knobs, "choose", among_few)
    build, taken = trials._Tuner.build, {}

    def remembering(tuner, wanted):
        program, choices = build(tuner, wanted)
        taken[program] = {kernel: knobs.taken for kernel, knobs in choices.made.items()}
        return program, choices

    def use(speedup, whole=1.1, share=lambda kernel: 0.5):
        def pretended(default, candidate, seconds, machine):
            result = race.race(default, candidate, 0, machine)
            assert result.mismatch or set(taken[candidate]) <= set(result.speedups)
            speedups = {kernel: speedup(choice) for kernel, choice in taken[candidate].items()}
            seconds = {kernel: share(kernel) for kernel in speedups}
            return replace(result, seconds=seconds | {race.WHOLE: 1}, speedups=speedups | {race.WHOLE: whole})

        monkeypatch.setattr(trials._Tuner, "build", remembering)
        for module in (trials, run):
            monkeypatch.setattr(module, "race", pretended)

    return use


def chosen(path):
    return {kernel.split()[0]: choice for kernel, choice in records_for("llvm").read(path).chosen().items()}


def test_a_fast_candidate_with_wrong_numbers_is_singled_out_and_never_used(pretend, monkeypatch, tmp_path):
    right = stencil.STENCIL

    def faulty(x, **params):
        return right(x + 1 if (params["op"], params["pixels"]) == ("max", 6) else x, **params)

    monkeypatch.setattr(stencil, "STENCIL", faulty)
    pretend(lambda choice: 2 if choice == {"pixels": 6} else 0.9)
    report = relay_onnx.tune(POOLS, path := tmp_path / "records", budget=1000, inputs={"x": X})
    assert (report.kernels, report.improved, report.speedup) == (2, 1, 1.1)
    assert chosen(path) == {"avg_pool": {"pixels": 6}}
    (rejected,) = [line for line in lines(path) if "rejected" in line]
    assert rejected["kernel"].startswith("max_pool float32[1,8,4,?]") and "off by" in rejected["rejected"]
    assert_same(relay_onnx.compile(POOLS, tuning_records=path).run({"x": X}), oracle(POOLS, [X]))
    with pytest.warns(match="tuned with other shapes"):
        relay_onnx.compile(POOLS, shape={"n": 9}, tuning_records=path)


def test_cheap_kernels_are_left_alone_and_nothing_is_kept_unless_the_model_is_faster(pretend, tmp_path):
    pretend(lambda choice: 1.5 if choice == {"pixels": 3} else 1, 0.99, lambda kernel: 0.9 if "max" in kernel else 0.01)
    report = relay_onnx.tune(POOLS, path := tmp_path / "records", budget=1000, shape={"n": 30})
    assert (report.kernels, report.improved, report.speedup, chosen(path)) == (1, 0, None, {})
    assert {line["kernel"].split()[0] for line in lines(path)} == {"max_pool"}
    assert (lines(path)[-1]["choice"], lines(path)[-1]["rejected"]) == ({"pixels": 3}, "the model was no faster")


def test_a_record_that_cannot_apply_is_rejected_and_not_measured_for_ever(pretend, tmp_path):
    pretend(lambda choice: 1)
    relay_onnx.tune(POOLS, path := tmp_path / "records", budget=1000, shape={"n": 30})
    kernel = lines(path)[0]["kernel"]
    records_for("llvm").append(path, [Record(kernel, {}, 2), *[Record(kernel, {"pixels": 99}, 3)] * 3])
    assert relay_onnx.tune(POOLS, path, budget=1000, shape={"n": 30}).improved == 0
    assert [line["choice"] for line in lines(path) if "rejected" in line] == [{"pixels": 99}, {}]


def test_a_module_without_its_weights_is_refused(dense, tmp_path):
    with pytest.raises(relay_onnx.InputError, match="freeze_params=True"):
        relay_onnx.tune(relay_onnx.from_onnx(dense, freeze_params=False)[0], tmp_path / "records")


def test_a_model_with_random_outputs_is_refused(tmp_path):
    with pytest.raises(relay_onnx.UnsupportedError, match="differ from run to run"):
        relay_onnx.tune(parse("g(float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"), tmp_path / "records")


def test_what_a_pass_has_added_gets_schedules_from_metaschedule(pretend, dense, tmp_path):
    module = relax.transform.LegalizeOps()(relay_onnx.from_onnx(dense)[0])
    pretend(lambda choice: 3)
    with pytest.raises(KeyboardInterrupt):
        relay_onnx.tune(module, path := tmp_path / "records", budget=1000, progress=interrupting_after(3))
    records = records_for("llvm").read(path)
    assert any("Split" in str(choice["trace"]) for choice in records.chosen().values())
    assert listing(module, "asm", BuildOptions("llvm", path)) != listing(module, "asm", BuildOptions())
    x = random(13, 40)
    assert_same(relay_onnx.build(module, tuning_records=path).run({"x": x}), oracle(dense, [x]), atol=1e-5)

    records.append(path, [Record(kernel, {"trace": [[["Nonsense"]], []]}, 9) for kernel in records.chosen()] * 3)
    with pytest.warns(match="does not fit its kernel"):
        assert_same(relay_onnx.build(module, tuning_records=path).run({"x": x}), oracle(dense, [x]), atol=1e-5)

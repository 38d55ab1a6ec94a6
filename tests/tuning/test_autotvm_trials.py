"""Real builds and real outputs, with timings that the test makes up."""

from dataclasses import replace

import onnx
import pytest

pytest.importorskip("tvm.relay")

from tvm import autotvm

import relay_onnx
from relay_onnx.tuning import autotvm as trials
from relay_onnx.tuning import race, run
from tests.support.checking import assert_same, oracle, parse, random


def test_autotvm_tunes_the_convolution_of_a_model_that_needs_the_vm(tmp_path, monkeypatch):
    def pretended(default, candidate, seconds, machine):
        result = race.race(default, candidate, 0, machine)
        return replace(result, speedups=dict.fromkeys(result.speedups, 1.5))

    for module in (trials, run):
        monkeypatch.setattr(module, "race", pretended)
    monkeypatch.setattr(autotvm.tuner.GATuner, "has_next", lambda tuner: tuner.trial_pt < 1)
    model = parse("g(float[1,8,6,6] x, float[n] v) => (float[1,12,4,4] y, float[n] z) { y = Conv(x, w) z = Neg(v) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(12, 8, 3, 3), "w"))
    inputs = {"x": random(1, 8, 6, 6), "v": random(3)}
    report = relay_onnx.tune(model, path := tmp_path / "records", budget=1000, inputs=inputs, kernels="tvm")
    assert (report.trials, report.kernels, report.improved, report.speedup) == (1, 1, 1, 1.5)
    outputs = relay_onnx.compile(model, tuning_records=path).run(inputs)
    assert_same(outputs, oracle(model, list(inputs.values())), atol=1e-5)

import collections
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.cli import comparing, culprit
from relay_onnx.importer import registry
from relay_onnx.testing.contexts import TARGETS
from tests.support.caches import scattered_model
from tests.support.checking import parse
from tests.support.deployed import WEIGHTS, dense

CHAIN = """g (float[n, 4] x) => (float[n, 4] y) {
    doubled = Add(x, x)
    shape = Shape(doubled)
    wave = Sin(doubled)
    [the_culprit] soft = Softsign(wave)
    same = Reshape(soft, shape)
    y = Mul(same, x)
}"""


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(comparing, "_MOST_TIMED_RUNS", 2)


@pytest.fixture
def wrong_softsign(monkeypatch):
    registry.load_builtins()
    copied = {key: list(converters) for key, converters in registry._converters.items()}
    monkeypatch.setattr(registry, "_converters", collections.defaultdict(list, copied))
    relay_onnx.register_op("Softsign")(lambda op, x: op.Tanh(x))


def test_a_library_matches_its_model_and_no_other(cli, model, library):
    said = cli("check", model, "--library", library, "--shape", "n=3")
    assert "y  float32[3, 96]  ok  relative error" in said and said.count(" ms\n") == 2
    onnx.save(dense(weights=WEIGHTS * np.float32(1.01)), "newer.onnx")
    assert "MISMATCH" in cli("check", "newer.onnx", "--library", library, status=1)
    cli("check", "newer.onnx", "--library", library, "--tolerance", "0.1")


def test_several_targets_and_json(cli):
    Path("sum.txt").write_text(onnx.printer.to_text(parse("g (int64[2] a, float[2] b) => (int64[2] c, float[2] d) "
                                                          "{ c = Neg(a) d = Neg(b) }")))  # fmt: skip
    np.save("b.npy", np.float64([1, 2]))
    options = ["sum.txt", "--dtype", "a=int32", "--constant", "b=b.npy"]
    report = json.loads(cli("check", *options, "--targets", f"llvm,{TARGETS['baseline']}", "--json"))
    assert report["status"] == "match" and [row["target"] for row in report["targets"]] == ["llvm", TARGETS["baseline"]]
    for row in report["targets"]:
        assert [(output["name"], output["max_error"]) for output in row["outputs"]] == [("c", 0), ("d", 0)]
        assert row["reference"] == "onnxruntime" and row["milliseconds"] > 0 and row["reference_milliseconds"] > 0
    assert "error: metal: the target 'metal' is not supported" in cli("check", *options, "--targets", "metal", status=2)


def test_per_node_names_a_wrong_converter_and_saves_it_alone(cli, wrong_softsign):
    onnx.save(parse(CHAIN), "chain.onnx")
    said = cli("check", "chain.onnx", "--shape", "n=2", "--per-node", "--save", "case", status=1)
    assert "The first node to depart is 'the_culprit' (Softsign)." in said
    assert [node.op_type for node in onnx.load("case/model.onnx").graph.node] == ["Softsign"]
    rows = cli(*said.split("relay-onnx ")[-1].split(), "--targets", "llvm", status=1).splitlines()
    assert rows[0].split()[:2] == ["target", "result"] and rows[1].split()[:2] == ["llvm", "mismatch"]


def test_per_node_finds_a_fault_that_shows_only_when_values_are_not_outputs(cli, wrong_softsign, monkeypatch):
    monkeypatch.setattr(culprit._Bisection, "first_to_depart", lambda self: None)
    onnx.save(parse(CHAIN), "chain.onnx")
    report = json.loads(cli("check", "chain.onnx", "--shape", "n=2", "--per-node", "--json", status=1))
    assert report["targets"][0]["first_wrong_node"]["node"] == "the_culprit"


def test_per_node_clears_a_right_model(cli):
    onnx.save(parse(CHAIN), "chain.onnx")
    assert "So does every node." in cli("check", "chain.onnx", "--shape", "n=2", "--per-node")


def test_a_model_in_a_cache_of_links(cli, tmp_path):
    assert "So does every node." in cli("check", scattered_model(tmp_path), "--per-node")


def test_values_near_zero_raise_no_alarm(cli):
    tail = "g (float[64] x) => (float[64] y) <float far = {17}> { low = Sub(x, far) y = Sigmoid(low) }"
    onnx.save(parse(tail), "tail.onnx")
    assert "So does every node." in cli("check", "tail.onnx", "--per-node")
    assert "MISMATCH" in cli("check", "tail.onnx", "--tolerance", "1e-4", status=1)
    assert "within the absolute" in cli("check", "tail.onnx", "--tolerance", "1e-4", "--absolute-tolerance", "1e-6")


def test_a_fault_on_a_tiny_scale_is_still_a_fault(cli, wrong_softsign):
    tiny = "g (float[64] x) => (float[64] y) <float unit = {1e-9}> { soft = Softsign(x) y = Mul(soft, unit) }"
    onnx.save(parse(tiny), "tiny.onnx")
    assert "MISMATCH" in cli("check", "tiny.onnx", status=1)
    cli("check", "tiny.onnx", "--atol", "1e-8")


def test_per_node_passes_over_an_ill_conditioned_node(cli, wrong_softsign):
    text = """g (float[4096] x) => (float[4096] y, float[4096] z) <float large = {10000.1}, float third = {0.3333}> {
        part = Mul(x, third)
        lifted = Add(part, large)
        y = Sub(lifted, large)
        [the_culprit] z = Softsign(y)
    }"""
    onnx.save(parse(text), "cancelling.onnx")
    relay_onnx.register_op("Add")(lambda op, a, b: op.Sum(op.Sum(b, op.Mul(a, 0.7)), op.Mul(a, 0.3)))
    report = json.loads(cli("check", "cancelling.onnx", "--per-node", "--json", status=1))["targets"][0]
    assert [output["matches"] for output in report["outputs"]] == [True, False]
    assert "the reference" in report["outputs"][0]["allowance"]
    assert report["first_wrong_node"]["node"] == "the_culprit"

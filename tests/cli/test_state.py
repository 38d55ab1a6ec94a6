"""--state, in each command that takes it."""

import json

import numpy as np
import onnx
import pytest

from tests.support.checking import parse
from tests.support.deployed import LOG

SUMS = parse("""g (float[n] x, float[n] a, float[n] b) => (next_a, y, next_b)
    { next_a = Add(a, x) y = Neg(next_a) next_b = Sub(b, x) }""")


@pytest.fixture(autouse=True)
def models(cli):
    onnx.save(LOG, "log.onnx")
    onnx.save(SUMS, "sums.onnx")


def test_a_library_is_described_and_run_step_by_step(cli):
    cli("compile", "log.onnx", "--state", "auto")
    facts = json.loads(cli("inspect", "log.so", "--json"))
    assert [[port["name"] for port in facts[group]] for group in ("inputs", "outputs")] == [["x", "index"], ["y"]]
    assert facts["state"][0]["shape"] == [2, "length"] and "\nState\n" in cli("inspect", "log.so")
    for step in (1, 2, 3):
        printed = cli("run", "log.so", "-i", f"x=[[{step}],[0]]", "index=0", "--state-file", "log.npz")
        assert printed == "y: float32[2] = 1.0 0.0\n"
    assert np.load("log.npz")["past"].tolist() == [[1, 2, 3], [0, 0, 0]]
    assert "out of range" in cli("run", "log.so", "-i", "index=9", "--state-file", "log.npz", status=2)
    assert np.load("log.npz")["past"].shape == (2, 3)


@pytest.mark.parametrize("pairs", [["--state", "a=next_a", "--state", "b = next_b"], ["--state", "b=next_b, a=next_a"]])
def test_check_compares_the_state_too(cli, pairs):
    report = json.loads(cli("check", "sums.onnx", *pairs, "-i", "x=[1,2]", "a=[3,4]", "--json"))
    assert [output["name"] for output in report["targets"][0]["outputs"]] == ["next_a", "y", "next_b"]


def test_bench_runs_from_the_same_state_each_time(cli):
    assert "onnxruntime" in cli(
        "bench", "log.onnx", "--state", "auto", "--profile", "--compare", "onnxruntime", "-i", "index=0"
    )


def test_mistakes_are_named(cli):
    assert "cannot read --state 'a'" in cli("compile", "sums.onnx", "--state", "a", status=2)
    assert "finds no input past" in cli("run", "sums.onnx", "--state", "auto", status=2)
    assert "compiled with --state" in cli("run", "sums.onnx", "--state-file", "sums.npz", status=2)

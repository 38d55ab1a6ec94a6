"""The GPU bundle's script, with libraries for the CPU."""

import json
import lzma
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest

from relay_onnx.runtime.library import Library
from tests.cuda import bundle
from tests.matrix import render, results
from tests.matrix.table import summarise
from tests.support.checking import parse, random
from tests.support.recording import CrossCheck, covering

NEGATION = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString()
RIGHT = CrossCheck("right", NEGATION, ["Neg"], {}, [([random(3)], [-random(3)])], "specification", 0, 0)
WRONG = replace(RIGHT, name="wrong", operators=["Abs"], datasets=[([random(3)], [random(3)])])


def test_the_script_needs_nothing_outside_its_folder(tmp_path):
    bundle.add_runtime(tmp_path)
    for number, check in enumerate([WRONG, RIGHT]):
        bundle.add_case(tmp_path, number, check, "llvm")
    dense = parse("g (float[1, 80] x) => (float[1, 192] y) { y = Gemm<transB = 1>(x, w) }")
    dense.graph.initializer.append(onnx.numpy_helper.from_array(random(192, 80), "w"))
    bundle.add_timed(tmp_path, "dense", "batch-3", dense, {"x": random(1, 80)}, "llvm", batch=3)
    weights = bytes(Library(tmp_path / "timed/dense-batch-3.so").weights())
    assert len(lzma.compress(weights)) < len(weights) / 4
    assert onnx.numpy_helper.to_array(dense.graph.initializer[0]).std() == pytest.approx(1, abs=0.1)

    command = [sys.executable, "-I", "-S", tmp_path / "run.py", "--out", tmp_path / "out", "--runs", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "1 of 2 cases pass on the CPU" in done.stdout) == (1, True), done.stderr
    outcomes = {(result.column, result.case, result.outcome) for result in results.read(tmp_path / "out")}
    assert outcomes == {("relax/llvm", "right", "pass"), ("relax/llvm", "wrong", "wrong")}
    (timing,) = json.loads((tmp_path / "out/timings.json").read_text())["models"]
    assert timing["model"] == "dense" and timing["relative_error"] < 1e-5


def test_a_few_checks_cover_every_operator():
    both = replace(RIGHT, name="both", operators=["Abs", "Neg"])
    other = replace(RIGHT, name="other", operators=["Neg", "Relu"])
    assert covering([RIGHT, WRONG, both, other]) == [both, other]


def test_the_matrix_keeps_the_tiers_apart():
    def page(*columns, gpu=""):
        passes = [results.Result(f"relax/{column}", "own", "test", ["Neg"], "pass", gpu=gpu) for column in columns]
        return render.markdown(summarise(passes, {"Neg": "converter"}))

    without = page(results.COMPILED, results.EMULATED)
    assert "CUDA has not yet run on hardware." in without and "| not run | 1 | 1 | not run |" in without
    assert "CUDA has run on Card 1." in page(results.ON_GPU, gpu="Card 1")

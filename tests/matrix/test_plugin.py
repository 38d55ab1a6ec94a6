import os
import subprocess
import sys
from pathlib import Path

from relay_onnx.runtime.installed import installed_dialect
from tests.matrix.results import read

TESTS = """
import pytest
import relay_onnx
from tests.support import checking

X = checking.random(2)
checking.runner = lambda model, target: checking.interpreter(model)

def check(operator, **options):
    model = checking.parse(f"g (float[2] x) => (float[2] y) {{ y = {operator}(x) }}", my=1)
    checking.cross_check(model, [X], **options)

def test_pass():
    check("Neg")

def test_wrong():
    check("Abs", expected=[[X + 1]])

def test_refused():
    check("my.Own")

def test_expected_failure():
    with pytest.raises(AssertionError):
        check("Abs", expected=[[X + 1]])
"""


def test_results_come_back_from_a_worker(tmp_path):
    (tmp_path / "test_sample.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-n1", "-p", "tests.matrix.plugin", f"--results={tmp_path}", tmp_path]
    environment = os.environ | {"RELAY_TEST_TARGETS": "baseline", "RELAY_TEST_INTERPRET": ""}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)

    assert "2 failed, 2 passed" in run.stdout
    column = f"{installed_dialect()}/baseline"
    assert [(r.column, r.case.split("::")[1], r.operators, r.outcome, r.oracle) for r in read(tmp_path)] == [
        (column, "test_pass", ["Neg"], "pass", "onnxruntime"),
        (column, "test_refused", ["my.Own"], "refused", ""),
        (column, "test_wrong", ["Abs"], "wrong", ""),
    ]

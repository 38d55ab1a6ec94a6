"""`install` and `relay-onnx exec`, each in a process of its own."""

import subprocess
import sys

import onnx
import pytest

from relay_onnx import ort
from relay_onnx.cli import main
from tests.support.checking import parse
from tests.support.deployed import python

MODEL = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")

ORACLE_IS_REAL = """
import numpy as np
from relay_onnx.testing.oracle import OnnxRuntime
oracle = OnnxRuntime("model.onnx")
assert type(oracle.session).__module__.startswith("onnxruntime.")
assert oracle.run({"x": np.ones(2, "float32")})[0].tolist() == [-1, -1]
import onnxruntime
assert onnxruntime.__name__ == "relay_onnx.ort"
"""


@pytest.fixture(autouse=True)
def _model(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")


def test_programs_import_it_in_their_usual_ways(tmp_path):
    ort.InferenceSession(tmp_path / "model.onnx")
    code = """
import importlib.util, sys
import relay_onnx.ort as ort
ort.install()
ort.install()

import onnxruntime
import onnxruntime.capi._pybind_state as C
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile
assert onnxruntime is ort and importlib.util.find_spec("onnxruntime")
assert (C.get_available_providers, C.InvalidArgument) == (ort.get_available_providers, InvalidArgument)

class Named(InferenceSession):
    def __init__(self, path):
        super().__init__(path, providers=onnxruntime.get_available_providers()[-1:])
        self.path = path
assert Named("model.onnx").run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]

from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import InferenceSession as Theirs, QuantType
assert Theirs is InferenceSession and QuantType is quantization.QuantType
assert not any("pybind11_state.cpython" in (getattr(x, "__file__", None) or "") for x in list(sys.modules.values()))
"""
    python(code + ORACLE_IS_REAL, cwd=tmp_path)


def test_it_warns_if_the_real_one_came_first(tmp_path):
    code = """
import warnings
import onnxruntime as real
import relay_onnx.ort
with warnings.catch_warnings(record=True) as warned:
    relay_onnx.ort.install()
assert "already imported" in str(warned[0].message)
"""
    python(code + ORACLE_IS_REAL + "assert isinstance(oracle.session, real.InferenceSession)", cwd=tmp_path)


def execute(folder, *words):
    command = [sys.executable, "-m", "relay_onnx", "exec", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)


def test_exec_runs_a_program_as_python_does(tmp_path):
    (tmp_path / "my app").mkdir()
    (tmp_path / "my app" / "neighbour.py").touch()
    (tmp_path / "my app" / "script.py").write_text("""
import subprocess, sys
import neighbour
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
print(__name__, sys.argv[1:], Fail.__module__, flush=True)
subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.__name__)"])
sys.exit(7)
""")
    result = execute(tmp_path, "my app/script.py", "--help", "-m", "--", "a b")
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == "__main__ ['--help', '-m', '--', 'a b'] relay_onnx.ort.errors\nrelay_onnx.ort\n"


def test_exec_runs_modules_and_commands(tmp_path):
    (tmp_path / "checking.py").write_text(ORACLE_IS_REAL + "raise KeyError('its own')")
    result = execute(tmp_path, "-m", "checking")
    assert result.returncode == 1
    assert result.stderr.endswith("KeyError: 'its own'\n")
    result = execute(tmp_path, sys.executable, "-c", "import onnxruntime; print(onnxruntime.__name__)")
    assert result.stdout == "relay_onnx.ort\n"


@pytest.mark.parametrize(
    ("words", "cause"), [([], "name the program"), (["absent.py"], "neither a file nor a command")]
)
def test_exec_needs_a_program(capsys, words, cause):
    assert main(["exec", *words]) == 2
    assert cause in capsys.readouterr().err

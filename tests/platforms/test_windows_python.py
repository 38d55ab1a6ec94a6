"""The package itself in Windows' Python, under Wine."""

import shutil
import sys

import onnx
import pytest

from benchmarks.models import CACHE
from tests.platforms.elsewhere import HERE, run
from tests.support.deployed import dense, tool

SCRIPT = """
import gc, numpy, relay_onnx, sys

assert sys.platform == "win32"
feeds = {"x": numpy.ones((300, 64), "f4"), "bias": numpy.ones((300, 1), "f4")}
assert "Function" in str(type(relay_onnx.from_onnx("dense.onnx")[0]["main"]))
model = relay_onnx.compile("dense.onnx")
model.export("exported.dll")
loaded = relay_onnx.load("exported.dll", verify=True)
numpy.testing.assert_array_equal(loaded.run(feeds), model.run(feeds))
del loaded
gc.collect()
model.export("exported.dll")
"""

SESSION = """
import numpy, os, sys
os.environ["RELAY_ONNX_CACHE"] = "cache"
import relay_onnx.ort as ort

feeds = {"x": numpy.zeros((3, 64), "f4"), "bias": numpy.ones((3, 1), "f4")}
assert ort.InferenceSession("dense.onnx").run(None, feeds)[0].sum() == 3 * 96
print("compiled" if "tvm" in sys.modules else "cached")
"""


def windows_python(scratch):
    """conda-forge's, with our wheel's dependencies, which Linux's pip fetches faster than Wine would."""
    folder = CACHE / "windows-python"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", scratch, HERE.parents[1])
    (wheel,) = scratch.glob("*.whl")
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        run(tool("micromamba"), "create", "-qy", "--platform=win-64", "-c", "conda-forge", "-p", folder, "python=3.11")
        for_windows = ["--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:", "--no-compile"]
        run(
            *pip,
            "install",
            *for_windows,
            "--upgrade",
            "--target",
            folder / "Lib/site-packages",
            f"{wheel}[cross]",
            "pip",
        )
        (folder / "ready").touch()
    python = [tool("wine"), folder / "python.exe"]
    run(*python, "-m", "pip", "install", "--no-index", "--no-deps", "--force-reinstall", wheel.name, cwd=scratch)
    return python


@pytest.mark.slow
def test_compiling_exporting_loading_and_checking(tmp_path):
    python = windows_python(tmp_path)
    onnx.save(dense(), tmp_path / "dense.onnx")
    (tmp_path / "script.py").write_text(SCRIPT)
    run(*python, "script.py", cwd=tmp_path)

    def command(*arguments):
        return run(*python, "-m", "relay_onnx", *arguments, cwd=tmp_path)

    assert "Wrote dense.dll" in command("compile", "dense.onnx")
    assert "windows-gnu" in command("inspect", "dense.dll")
    assert "float32[3, 96]" in command("run", "dense.dll", "--shape", "n=3")
    command("check", "dense.onnx", "--library", "dense.dll", "--shape", "n=300")
    assert "gemm" in command("bench", "dense.onnx", "--shape", "n=30", "--profile")

    (tmp_path / "session.py").write_text(SESSION)
    starts = [run(*python, "-W", "error::UserWarning", "session.py", cwd=tmp_path) for _ in range(2)]
    assert [said.split()[-1] for said in starts] == ["compiled", "cached"]

"""The package itself in Windows' Python, under Wine."""

import shutil
import sys

import pytest

from benchmarks.models import CACHE
from tests.platforms.elsewhere import HERE, run
from tests.support.deployed import tool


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
            f"{wheel}[cross]",  # pip would judge what Windows needs by this system
            "pip",
        )
        (folder / "ready").touch()
    python = [tool("wine"), folder / "python.exe"]
    install = ["install", "--isolated", "--no-index", "--no-deps", "--force-reinstall"]
    run(*python, "-m", "pip", *install, wheel.name, cwd=scratch)
    return python


@pytest.mark.slow
def test_compiling_exporting_loading_and_checking(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("TVM_TRACEBACK_LIMIT", "0")  # Wine is slow to look up TVM's symbols
    python = windows_python(tmp_path)
    assert "windows-gnu" in run(*python, shutil.copy(HERE / "in_python.py", tmp_path), cwd=tmp_path)

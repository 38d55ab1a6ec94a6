"""Linking with the user's own compiler options, and with no room to do it in."""

import shutil
import subprocess
import sys
import textwrap

import onnx
import pytest

import relay_onnx
from relay_onnx.runtime.installed import installed_dialect
from tests.support.deployed import assert_runs_dense, dense, python


@pytest.mark.parametrize(
    "options", ["-fvisibility=hidden", "-fvisibility=hidden -flto -ffunction-sections -Wl,--gc-sections -s"]
)
def test_a_compiler_with_options_of_its_own(compiled, tmp_path, monkeypatch, options):
    monkeypatch.setenv("CC", f"cc {options}")
    compiled.export(tmp_path / "dense.so")
    assert_runs_dense(relay_onnx.load(tmp_path / "dense.so"), 300)


def test_a_link_that_hides_everything_is_an_error(compiled, tmp_path):
    (tmp_path / "symbols").write_text("{ local: *; };")
    compiled.export(tmp_path / "dense.so", cc=f"cc -Wl,--version-script={tmp_path / 'symbols'}")
    with pytest.raises(relay_onnx.LibraryError, match="hidden"):
        relay_onnx.load(tmp_path / "dense.so")


ATTEMPT = """
    import os, resource, sys, tempfile
    import numpy as np
    import relay_onnx

    def attempt(action):
        try:
            action()
            print("done")
        except relay_onnx.LibraryError as error:
            print(error)

    def export():
        model.export(sys.argv[2])

    def run():
        model.run({"x": np.ones((500, 64), "f4"), "bias": np.ones((500, 1), "f4")})
"""


def test_a_full_temporary_folder_is_an_error(tmp_path):
    """The folder is a small file system, which only this test's own process sees."""
    small = tmp_path / "small"
    small.mkdir()
    private = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && TMPDIR="$0" exec "$@"', small]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not make a mount namespace")
    onnx.save(dense(), tmp_path / "dense.onnx")
    code = f"""{ATTEMPT}
    filler = open(os.path.join(tempfile.gettempdir(), "filler"), "wb", buffering=0)
    filler.write(bytes(1 << 20))
    model = relay_onnx.compile(sys.argv[1])
    attempt(run)
    for room in (0, 32, 64, 96, 1024):
        filler.truncate(1024 - room << 10)
        attempt(export)
    attempt(run)
    """
    command = [*private, sys.executable, "-c", textwrap.dedent(code), tmp_path / "dense.onnx", tmp_path / "dense.so"]
    first_run, *exports, last_run = subprocess.check_output(command, text=True, timeout=240).splitlines()
    full = (
        f"cannot write temporary files in {small}: No space left on device; make room, or set TMPDIR to another folder"
    )
    assert set(exports) == {full, "done"} and exports[-1] == last_run == "done"
    assert first_run == ("done" if installed_dialect() == "relax" else full)  # Relay cannot run ours from memory


def test_a_limit_on_the_size_of_files_is_an_error(tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    code = f"""{ATTEMPT}
    model = relay_onnx.compile(sys.argv[1])
    for limit in (1000, 30_000, 1 << 30):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        attempt(export)
    """
    *refused, last = python(code, tmp_path / "dense.onnx", tmp_path / "dense.so").splitlines()
    assert all(line.startswith("cannot write temporary files") for line in refused) and last == "done"
    assert_runs_dense(relay_onnx.load(tmp_path / "dense.so"))
